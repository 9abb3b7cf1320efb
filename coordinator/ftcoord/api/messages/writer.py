"""A reply as a message and its events, and an error, as the Messages API writes them."""

import json
import secrets
from collections.abc import Iterator

from ftcoord.api.answer import Answer, Output
from ftcoord.api.blocks import Prose, Writer
from ftcoord.api.bodies import Json
from ftcoord.api.statuses import ContextExceeded, message_of, status_of
from ftcoord.engine.events import Event, Reasoning, Text, ToolCall
from ftcoord.engine.request import Finish
from ftcoord.errors import RequestError

_ERROR_TYPES = {
    401: "authentication_error",
    404: "not_found_error",
    413: "request_too_large",
    429: "rate_limit_error",
    500: "api_error",
    503: "overloaded_error",
}
# Clients keep a thinking block only if it is signed. Nothing checks the signature when it returns.
_SIGNATURE = "unsigned"


def error_body(error: RequestError) -> Json:
    message = message_of(error)
    if isinstance(error, ContextExceeded):  # Anthropic's clients look for these words
        counts = f"{error.tokens} tokens > {error.max_context - 1} maximum"
        message = f"prompt is too long: {counts if error.tokens else message}"
    kind = _ERROR_TYPES.get(status_of(error).http, "invalid_request_error")
    return {"type": "error", "error": {"type": kind, "message": message}}


class MessageWriter(Writer):
    def __init__(self, answer: Answer, model: str, shows_thinking: bool) -> None:
        super().__init__(answer)
        self._shows_thinking = shows_thinking
        self._blocks: list[Json] = []
        self.whole = {
            "id": f"msg_{secrets.token_hex(12)}",
            "type": "message",
            "role": "assistant",
            "model": model,
            "content": self._blocks,
            "stop_reason": None,
            "stop_sequence": None,
        }

    def shows(self, event: Event) -> bool:
        return self._shows_thinking or not isinstance(event, Reasoning)

    def start(self) -> Iterator[Json]:
        yield {"type": "message_start", "message": self.whole | {"usage": self._usage()}}

    def open_block(self, kind: Prose) -> Iterator[Json]:
        if kind is Text:
            yield self._open_event({"type": "text", "text": ""})
        else:
            yield self._open_event({"type": "thinking", "thinking": "", "signature": ""})

    def delta(self, kind: Prose, text: str) -> Json:
        key = "text" if kind is Text else "thinking"
        return self._event("delta", delta={"type": f"{key}_delta", key: text})

    def close_block(self, kind: Prose, text: str, cut_short: bool) -> Iterator[Json]:
        if kind is Text:
            self._blocks[-1]["text"] = text
        else:
            self._blocks[-1].update(thinking=text, signature=_SIGNATURE)
            yield self._event("delta", delta={"type": "signature_delta", "signature": _SIGNATURE})
        yield self._event("stop")

    def call(self, call: ToolCall) -> Iterator[Json]:
        yield self._open_event({"type": "tool_use", "id": call.id, "name": call.name, "input": {}})
        self._blocks[-1]["input"] = json.loads(call.arguments)
        delta = {"type": "input_json_delta", "partial_json": call.arguments}
        yield self._event("delta", delta=delta)
        yield self._event("stop")

    def finish(self, output: Output) -> Iterator[Json]:
        ending: Json = {"stop_reason": "end_turn", "stop_sequence": None}
        if output.finish is Finish.LENGTH:
            ending["stop_reason"] = "max_tokens"
        elif output.called:
            ending["stop_reason"] = "tool_use"
        elif output.matched_stop is not None:
            ending = {"stop_reason": "stop_sequence", "stop_sequence": output.matched_stop}
        self.whole.update(ending, usage=self._usage())
        yield {"type": "message_delta", "delta": ending, "usage": self._usage()}
        yield {"type": "message_stop"}

    def heartbeat(self) -> Json:
        return {"type": "ping"}

    def failure(self, error: RequestError) -> Json:
        return error_body(error)

    def _open_event(self, block: Json) -> Json:
        self._blocks.append(block)
        return self._event("start", content_block=block)

    def _event(self, name: str, **fields: object) -> Json:
        return {"type": f"content_block_{name}", "index": len(self._blocks) - 1, **fields}

    def _usage(self) -> Json:
        answer = self.answer
        return {
            "input_tokens": len(answer.request.prompt) - answer.cached_tokens,
            "cache_read_input_tokens": answer.cached_tokens,
            "cache_creation_input_tokens": 0,
            "output_tokens": answer.new_tokens,
        }
