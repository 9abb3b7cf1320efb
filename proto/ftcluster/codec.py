"""Steps and their results as protobuf messages. Decoding checks that the parts add up."""

import json
import struct
from array import array
from itertools import chain, islice, starmap

import numpy as np
from pydantic import TypeAdapter, ValidationError

from ftcluster import __version__
from ftcluster.sampling import Sampling
from ftcluster.shards import Role
from ftcluster.spec import blocks_for
from ftcluster.steps import Candidate, Row, SampledToken, SequenceStart, Step, StepResult
from ftcluster.v1 import cluster_pb2 as wire

# Raise `protocol` with any change to cluster.proto, weights.proto, the spec or the manifest.
VERSION = wire.Version(protocol=7, release=__version__)

_START_FIELDS = (
    "sequence",
    "prompt_length",
    "output_index",
    "min_new_tokens",
    "top",
    "branches",
    "grammar",
    "longest",
)
_SAMPLING = TypeAdapter(Sampling)
_ROW, _COPY = struct.Struct("=10q"), struct.Struct("=2i")
_ACTIVATION_TYPES = {"float32": np.float32, "float16": np.float16, "bfloat16": np.int16}
_ACTIVATION_NAMES = {held: name for name, held in _ACTIVATION_TYPES.items()}


class MalformedStep(ValueError):
    pass


def encode_role(role: Role) -> wire.Role:
    first, count = role.layers.start, len(role.layers)
    return wire.Role(first_layer=first, layer_count=count, rank=role.rank, ranks=role.ranks)


def decode_role(role: wire.Role) -> Role:
    return Role(range(role.first_layer, role.first_layer + role.layer_count), role.rank, role.ranks)


def encode_step(step: Step) -> wire.Step:
    """All but the activations' values, which travel beside the message as they are."""
    rows, activations = step.rows, step.activations
    return wire.Step(
        epoch=step.epoch,
        number=step.number,
        rows=b"".join([_ROW.pack(r.sequence, r.start, len(r.tokens), *r[4:]) for r in rows]),
        tokens=b"".join([row.tokens for row in rows]),
        blocks=b"".join([row.blocks for row in rows]),
        copies=_encode_copies(step.copies),
        state_copies=_encode_copies(step.state_copies),
        starts=map(_encode_start, step.starts),
        hidden_size=0 if activations is None else activations.shape[1],
        activation_type="" if activations is None else _ACTIVATION_NAMES[activations.dtype.type],
    )


def decode_step(message: wire.Step, payload: bytes | memoryview = b"") -> Step:
    try:
        heads = _ROW.iter_unpack(message.rows)
        copies = list(_COPY.iter_unpack(message.copies))
        state_copies = list(_COPY.iter_unpack(message.state_copies))
        tokens, blocks = array("i", message.tokens), array("i", message.blocks)
        starts = [_decode_start(start) for start in message.starts]
        activations = None
        if message.hidden_size:
            shape = len(tokens), message.hidden_size
            dtype = _ACTIVATION_TYPES[message.activation_type]
            activations = np.frombuffer(payload, dtype).reshape(shape)
    except KeyError:
        raise MalformedStep("the activations are of an unknown type") from None
    except ValidationError:
        raise MalformedStep("the sampling settings cannot be read") from None
    except (ValueError, struct.error) as error:
        raise MalformedStep(f"an array has the wrong size: {error}") from None

    rows, token, block = [], 0, 0
    for sequence, start, length, *rest in heads:
        if start < 0 or length < 1:
            raise MalformedStep("a row is empty or starts before position 0")
        token_end, block_end = token + length, block + blocks_for(start + length)
        rows.append(Row(sequence, start, tokens[token:token_end], blocks[block:block_end], *rest))
        token, block = token_end, block_end
    if (token, block) != (len(tokens), len(blocks)):
        raise MalformedStep("the rows do not add up to the tokens and blocks")
    return Step(message.epoch, message.number, rows, copies, starts, activations, state_copies)


def _encode_copies(copies: list[tuple[int, int]]) -> bytes:
    return array("i", chain.from_iterable(copies)).tobytes()


def _encode_start(start: SequenceStart) -> wire.SequenceStart:
    return wire.SequenceStart(
        history=start.history.tobytes(),
        end_ids=start.end_ids,
        sampling_json=json.dumps(vars(start.sampling)),
        **{name: getattr(start, name) for name in _START_FIELDS},
    )


def _decode_start(message: wire.SequenceStart) -> SequenceStart:
    return SequenceStart(
        history=array("i", message.history),
        end_ids=tuple(message.end_ids),
        sampling=_SAMPLING.validate_json(message.sampling_json),
        **{name: getattr(message, name) for name in _START_FIELDS},
    )


def encode_result(result: StepResult) -> wire.StepResult:
    heads: list[int] = []
    candidates: list[tuple[int, float]] = []
    scores: list[float] = []
    for sequence, sampled in result.sampled.items():
        for token, logprob, top, branches in sampled:
            heads += (sequence, len(top), len(branches))
            candidates += ((token, logprob), *top)
            for candidate, score in branches:
                candidates.append(candidate)
                scores.append(score)
    return wire.StepResult(
        epoch=result.epoch,
        number=result.number,
        sampled=heads,
        tokens=[token for token, _ in candidates],
        logprobs=[logprob for _, logprob in candidates],
        branch_scores=scores,
        errors=result.errors,
        drafts={sequence: tokens.tobytes() for sequence, tokens in result.drafts.items()},
    )


def decode_result(message: wire.StepResult) -> StepResult:
    # A slice is a list, which is several times quicker to go through than the field itself.
    pairs = zip(message.tokens[:], message.logprobs[:], strict=True)
    candidates = starmap(Candidate, pairs)
    scores, heads = iter(message.branch_scores[:]), iter(message.sampled[:])
    sampled: dict[int, list[SampledToken]] = {}
    for sequence, top_count, branch_count in zip(heads, heads, heads, strict=True):
        sample = SampledToken(*next(pairs))
        if top_count or branch_count:
            top = tuple(islice(candidates, top_count))
            branches = tuple(zip(islice(candidates, branch_count), scores, strict=False))
            sample = SampledToken(sample.token, sample.logprob, top, branches)
        sampled.setdefault(sequence, []).append(sample)
    drafts = {sequence: array("i", data) for sequence, data in message.drafts.items()}
    return StepResult(message.epoch, message.number, sampled, dict(message.errors), drafts)
