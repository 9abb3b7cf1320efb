"""How long an output may grow: within the context, and within the memory of one call's answer."""

from ftcoord.api import limits
from ftcoord.api.chat import Chat
from ftcoord.api.params import RequestParams
from ftcoord.api.statuses import ContextExceeded, InvalidField
from ftcoord.engine.request import Request


def max_new_tokens(params: RequestParams, prompt_tokens: int, max_context: int) -> int | None:
    """None means up to the context."""
    room, most = max_context - prompt_tokens, params.max_new_tokens
    # Chat clients send -1 or a large number to mean "as many as it takes".
    if isinstance(params.prompt, Chat) and most is not None and (most == -1 or most > room):
        most = None
    if most is None:
        most = _implied(params, prompt_tokens, room)
    elif most < (0 if params.prompt_logprobs else 1):
        raise InvalidField("max_new_tokens", f"must be at least 1, not {most}")
    elif most > room:
        problem = f"is {most} and the prompt has {prompt_tokens} tokens"
        raise ContextExceeded("max_new_tokens", problem, max_context)
    longest = room if most is None else most
    if not 0 <= params.min_new_tokens <= longest:
        problem = f"must be from 0 to the longest output, {longest}, not {params.min_new_tokens}"
        raise InvalidField("min_new_tokens", problem)
    if longest > (affordable := _affordable(params, 0)):
        raise InvalidField("max_new_tokens", f"must be set to at most {affordable}: {_RULE}")
    return most


def answer_entries(request: Request, max_context: int) -> int:
    """The most tokens and log-probabilities that its answer can hold."""
    tokens = request.max_new_tokens
    if tokens is None:
        tokens = max_context - len(request.prompt)
    scored = len(request.prompt) if request.prompt_logprobs else 0
    return (max(request.n, request.beam_width) * tokens + scored) * (1 + request.top_logprobs)


def check_answer(request: Request, entries: int) -> None:
    """`entries` counts those of the call's requests, up to this one."""
    if entries > limits.MAX_ANSWER_ENTRIES:
        field = "top_logprobs" if request.top_logprobs else "max_new_tokens"
        raise InvalidField(field, f"asks for too much: {_RULE}")


_RULE = (
    f"one call's answer is limited to {limits.MAX_ANSWER_ENTRIES} entries, "
    "which are its outputs times their tokens times (1 + log-probabilities)"
)


def _implied(params: RequestParams, prompt_tokens: int, room: int) -> int | None:
    if params.fallback_max_new_tokens is not None:
        return min(max(params.fallback_max_new_tokens, params.min_new_tokens), room)
    affordable = _affordable(params, prompt_tokens if params.prompt_logprobs else 0)
    return affordable if limits.MIN_IMPLIED_TOKENS <= affordable < room else None


def _affordable(params: RequestParams, scored_tokens: int) -> int:
    """The longest output at which the answer stays within its limit."""
    tokens = limits.MAX_ANSWER_ENTRIES // (params.prompts_in_call * (1 + params.top_logprobs))
    return (tokens - scored_tokens) // max(params.n, params.beam_width)
