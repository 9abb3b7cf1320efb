"""A request as a client gave it, in no protocol's terms, and the checks that it must pass."""

from collections.abc import Mapping, Sequence, Sized
from dataclasses import dataclass, field

from ftcluster.sampling import OFFSETS, RANGES, Range
from ftcoord.api import limits
from ftcoord.api.chat import Chat
from ftcoord.api.constraints import Constraint
from ftcoord.api.statuses import InvalidField


@dataclass(frozen=True)
class RequestParams:
    """The fields mean what they do in inference.proto. What is absent, the model decides."""

    prompt: str | Sequence[int] | Chat
    model: str = ""
    request_id: str = ""
    max_new_tokens: int | None = None

    sampling: Mapping[str, float] = field(default_factory=dict)  # those of RANGES that were given
    logit_bias: Sequence[tuple[int, float]] = ()
    bad_words: Sequence[Sequence[int]] = ()

    end_ids: Sequence[int] = ()
    ignore_eos: bool = False
    stop: Sequence[str] = ()
    stop_ids: Sequence[Sequence[int]] = ()
    min_new_tokens: int = 0

    constraint: Constraint | None = None  # on the answer, after any reasoning

    top_logprobs: int = 0
    prompt_logprobs: bool = False
    n: int = 1
    beam_width: int = 1
    length_penalty: float = 1.0

    wants_text: bool = True
    prompts_in_call: int = 1  # that share these settings
    # The protocol's own defaults, for where the model has none.
    fallback_temperature: float = 0.0
    fallback_max_new_tokens: int | None = None
    names: Mapping[str, str] = field(default_factory=dict)  # the protocol's, for errors

    @property
    def size(self) -> int:
        """A measure of the work that checking and tokenizing it takes."""
        prompt = self.prompt.size if isinstance(self.prompt, Chat) else len(self.prompt)
        return prompt + sum(self.entries.values())

    @property
    def entries(self) -> dict[str, int]:
        """How many ids or strings each list holds."""
        return {
            "logit_bias": len(self.logit_bias),
            "bad_words": sum(map(len, self.bad_words)),
            "end_ids": len(self.end_ids),
            "stop": len(self.stop),
            "stop_ids": sum(map(len, self.stop_ids)),
        }


def check(params: RequestParams, vocab_size: int, max_running: int) -> None:
    """Refuse any setting that could hurt a kernel or the engine. The prompt is checked apart."""
    check_text("request_id", params.request_id, limits.MAX_REQUEST_ID_CHARACTERS)
    _check_sampling(params, vocab_size)
    _check_stopping(params, vocab_size)
    most_top = min(limits.MAX_TOP_LOGPROBS, vocab_size)
    _check_range("top_logprobs", params.top_logprobs, Range(0, most_top))
    _check_range("n", params.n, Range(1, min(limits.MAX_OUTPUTS, max_running)))
    widest = min(limits.MAX_BEAM_WIDTH, max_running, max(1, vocab_size // 2))
    _check_range("beam_width", params.beam_width, Range(1, widest))
    steepest = limits.MAX_LENGTH_PENALTY
    _check_range("length_penalty", params.length_penalty, Range(-steepest, steepest))
    if params.beam_width > 1:
        _check_search(params)
    _check_entries(params)


def _check_sampling(params: RequestParams, vocab_size: int) -> None:
    for name, value in params.sampling.items():
        _check_range(name, value, RANGES[name])

    check_count("logit_bias", params.logit_bias, limits.MAX_LOGIT_BIAS)
    biased = [token for token, _ in params.logit_bias]
    check_ids("logit_bias", biased, vocab_size)
    if len(set(biased)) < len(biased):
        raise InvalidField("logit_bias", "names an id twice")
    for _, bias in params.logit_bias:
        _check_range("logit_bias", bias, OFFSETS)
    _check_words("bad_words", params.bad_words, vocab_size)


def _check_stopping(params: RequestParams, vocab_size: int) -> None:
    check_count("end_ids", params.end_ids, limits.MAX_END_IDS)
    check_ids("end_ids", params.end_ids, vocab_size)
    check_count("stop", params.stop, limits.MAX_STOP_STRINGS)
    for text in params.stop:
        if not text:
            raise InvalidField("stop", "holds an empty string")
        check_text("stop", text, limits.MAX_STOP_CHARACTERS)
    _check_words("stop_ids", params.stop_ids, vocab_size)


def _check_search(params: RequestParams) -> None:
    if params.n > params.beam_width:
        raise InvalidField("n", f"must be at most beam_width ({params.beam_width}), not {params.n}")
    for name, neutral in (("temperature", 0), ("top_k", 0), ("top_p", 1), ("min_p", 0)):
        if params.sampling.get(name, neutral) != neutral:
            raise InvalidField(name, "cannot be used with beam search, which does not sample")


def _check_entries(params: RequestParams) -> None:
    """Each sequence takes its own copy of the lists to a worker, and reads it for every token."""
    entries, sequences = params.entries, params.prompts_in_call * max(params.n, params.beam_width)
    total, most = sum(entries.values()), limits.MAX_LIST_ENTRIES // sequences
    if total > most:
        problem = (
            f"brings the bias, bad words and stops to {total} entries; "
            f"the limit is {most} for {sequences} sequences"
        )
        raise InvalidField(max(entries, key=entries.__getitem__), problem)


def _check_words(name: str, words: Sequence[Sequence[int]], vocab_size: int) -> None:
    check_count(name, words, limits.MAX_WORDS)
    for word in words:
        if not 0 < len(word) <= limits.MAX_WORD_IDS:
            problem = f"holds a word of {len(word)} ids; each needs 1 to {limits.MAX_WORD_IDS}"
            raise InvalidField(name, problem)
        check_ids(name, word, vocab_size)


def _check_range(name: str, value: float, allowed: Range) -> None:
    if value not in allowed:
        raise InvalidField(name, f"must be {allowed}, not {value}")


def check_count(name: str, items: Sized, limit: int) -> None:
    if len(items) > limit:
        raise InvalidField(name, f"has {len(items)} entries; the limit is {limit}")


def check_ids(name: str, ids: Sequence[int], vocab_size: int) -> None:
    for extreme in (min(ids, default=0), max(ids, default=0)):
        if not 0 <= extreme < vocab_size:
            problem = f"holds the id {extreme}; the vocabulary's ids are 0 to {vocab_size - 1}"
            raise InvalidField(name, problem)


def check_text(name: str, text: str, limit: int) -> None:
    if len(text) > limit:
        raise InvalidField(name, f"has {len(text)} characters; the limit is {limit}")
    try:
        text.encode()
    except UnicodeEncodeError:
        raise InvalidField(name, "holds half of a surrogate pair, which is not text") from None
