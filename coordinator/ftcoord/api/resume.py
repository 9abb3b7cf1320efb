"""Going on with an answer that began at another coordinator. See Resume in inference.proto.

An output's text, held-back characters and calls are a function of its tokens. So those are taken
in again, and what they yield is dropped, since the client has it.
"""

from array import array
from collections.abc import Sequence
from dataclasses import replace
from hashlib import blake2b

from ftcluster.steps import SampledToken
from ftcluster.v1 import inference_pb2 as pb
from ftcoord.api.answer import Answer
from ftcoord.api.params import check_count, check_ids
from ftcoord.api.statuses import InvalidField
from ftcoord.api.tasks import in_turn
from ftcoord.checkpoints import Checkpoint
from ftcoord.engine.output import Output
from ftcoord.engine.request import Request, Resumed, Update
from ftcoord.errors import FailedPrecondition

_SLICE = 1024  # tokens. Between two slices other calls get a turn, and this one can be cancelled.


def fingerprint(checkpoint: Checkpoint, request: Request) -> str:
    """Covers all that a coordinator adds to a request: its model, defaults and template."""
    settings = checkpoint.fingerprint, request.sampling, sorted(request.end_ids)
    digest = blake2b(repr(settings).encode(), digest_size=12)
    digest.update(array("i", request.prompt))
    return digest.hexdigest()


def check_fingerprint(given: pb.Resume, actual: str) -> None:
    if given.fingerprint and given.fingerprint != actual:
        raise FailedPrecondition(
            "resume.fingerprint does not match: the answer began with another request or seed, or "
            "at a coordinator with other weights, another tokenizer or another chat template"
        )


async def resume(
    request: Request, given: pb.Resume, checkpoint: Checkpoint, max_context: int
) -> Answer:
    """The answer as it stood, with a request for the rest of it."""
    room = max_context - len(request.prompt)
    limit = room if request.max_new_tokens is None else request.max_new_tokens
    answer = Answer(request)
    unfinished = {index: Resumed((), Output(request)) for index in range(request.n)}
    check_count("resume.outputs", given.outputs, request.n)
    seen = set()
    for place, output in enumerate(given.outputs):
        field = f"resume.outputs[{place}]"
        if output.index >= request.n or output.index in seen:
            problem = f"must be from 0 to {request.n - 1}, and given once, not {output.index}"
            raise InvalidField(f"{field}.index", problem)
        seen.add(output.index)
        ids, name = output.token_ids, f"{field}.token_ids"
        check_count(name, ids, max_context)
        await in_turn(len(ids), check_ids, name, ids, checkpoint.spec.vocab_size)
        if output.finish_reason:
            answer.new_tokens += len(ids)
            del unfinished[output.index]
        else:
            unfinished[output.index] = await _replay(answer, output, limit, field)
    has_begun = answer.new_tokens > 0 or len(unfinished) < request.n
    unscored = request.prompt_logprobs and not has_begun
    answer.request = replace(request, resumed=unfinished, prompt_logprobs=unscored)
    return answer


async def _replay(answer: Answer, given: pb.Output, limit: int, field: str) -> Resumed:
    tokens = array("i", given.token_ids)
    if tokens and answer.request.beam_width > 1:
        raise InvalidField(field, "has no finish_reason, but a beam arrives only whole")
    if tokens and len(tokens) >= limit:
        problem = f"has {len(tokens)} tokens and no finish_reason, but may have only {limit} in all"
        raise InvalidField(field, problem)
    output, update = Output(answer.request), Update(given.index)
    for start in range(0, len(tokens), _SLICE):
        some = tokens[start : start + _SLICE]
        await in_turn(len(some), _take_in, output, some, limit, update, field)
    answer.add(update)
    return Resumed(tokens, output)


def _take_in(output: Output, tokens: Sequence[int], limit: int, update: Update, field: str) -> None:
    for token in tokens:
        output.add(SampledToken(token, 0.0), limit, update)
        if update.finish:
            problem = f"has no finish_reason, but ends with its token number {len(update.sampled)}"
            raise InvalidField(field, problem)
