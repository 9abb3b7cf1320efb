"""Pipelines that change under their requests: KV that moves, and ranks that are lost."""

from collections.abc import Iterator
from pathlib import Path

from benchmarks.gpu_check.device import device_of, second_card
from benchmarks.gpu_check.fleet import Answer, Fleet, prompt_of
from benchmarks.gpu_check.models import WIDE
from benchmarks.gpu_check.reference import compared, load_reference
from benchmarks.gpu_check.table import Line, Verdict, checked
from ftcluster.spec import BLOCK_TOKENS
from tests.support.checkpoints import tiny_checkpoint
from tests.support.cluster import request

_LONG = 30_000  # tokens: no stream gets this far before its worker is killed
_BLOCKS = 40
_TOLERANCE = 0.5


def move_kv(fleet: Fleet, folder: Path) -> Iterator[Line]:
    """A cache hit computes nothing again, so a right answer shows that the blocks arrived whole."""
    model, prompt = _checkpoint(folder), prompt_of(_BLOCKS * BLOCK_TOKENS + 1)
    reference = load_reference(model, device_of(fleet.gpu))

    def ask_again(event: str) -> Iterator[Line]:
        again = fleet.inference.Generate(request(prompt, max_new_tokens=24))
        cached, whole = again.usage.cached_tokens, len(prompt) - 1
        result = f"{cached} of {whole} tokens are cached"
        yield checked(f"KV after {event}", result, cached == whole)
        answer = Answer(prompt, again.outputs[0].logprobs)
        yield compared(f"An answer from the KV after {event}", reference, [answer], _TOLERANCE)

    fleet.serve(model, stages=2, cards=[fleet.gpu] * 3, dtype="float16")
    fleet.answer(prompt)
    fleet.wait_until(lambda status: status.kv_blocks_mirrored == status.kv_blocks_full >= _BLOCKS)
    answer = _through_a_kill(fleet, fleet.stages()[-1].name, prompt_of(21))
    yield compared("A stream through a kill", reference, [answer], _TOLERANCE)
    yield from ask_again("a kill")  # from the spare's mirror, in host memory

    fleet.drain(leaving := fleet.stages()[0].name)
    fleet.wait_ready(stages=1)
    fleet.kill(leaving)
    yield from ask_again("a drain")  # from the cache of the worker that left


def split_over_ranks(fleet: Fleet, folder: Path) -> Iterator[Line]:
    """Two workers share the first card, so one is a spare, and only it can replace the other."""
    own, other = fleet.gpu, second_card(fleet.gpu)
    if own is not None and other == own:
        yield Line("NCCL", "needs two cards", Verdict.SKIPPED)
        return
    model, library = _checkpoint(folder), "Gloo" if own is None else "NCCL"
    reference = load_reference(model, device_of(own))
    fleet.serve(model, cards=[own, own, other], tensor_parallel=2, dtype="float16")
    yield compared(f"Two ranks on {library}", reference, fleet.answers(), _TOLERANCE)

    victim = next(rank.name for rank in fleet.stages() if fleet.cards[rank.name] == own)
    answer = _through_a_kill(fleet, victim, prompt_of(21))
    yield compared("A stream through a rank's kill", reference, [answer], _TOLERANCE)


def _checkpoint(folder: Path) -> Path:
    return tiny_checkpoint("llama", folder / "model", max_position_embeddings=_LONG + 1000, **WIDE)


def _through_a_kill(fleet: Fleet, victim: str, prompt: list[int]) -> Answer:
    """An answer that goes on for some tokens after the next pipeline stands."""
    before = fleet.status()
    stream = fleet.stream(prompt, max_new_tokens=_LONG)
    sampled = list(next(stream).outputs[0].logprobs)
    fleet.kill(victim)
    after = fleet.wait_until(lambda status: status.failovers > before.failovers and status.ready)
    while len(sampled) < after.tokens_generated - before.tokens_generated + 24:
        sampled += next(stream).outputs[0].logprobs
    stream.cancel()
    return Answer(prompt, sampled)
