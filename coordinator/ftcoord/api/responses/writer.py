"""A reply as a response and its events."""

import secrets
import time
from collections.abc import Iterator, Mapping
from itertools import count

from ftcoord.api.answer import Answer, Output
from ftcoord.api.blocks import Prose, Writer
from ftcoord.api.bodies import Json
from ftcoord.api.responses.tools import Offered, input_of_arguments
from ftcoord.api.statuses import message_of, status_of
from ftcoord.engine.events import Text, ToolCall
from ftcoord.engine.request import Finish
from ftcoord.errors import RequestError

_ERROR_CODES = {400: "invalid_prompt", 429: "rate_limit_exceeded"}


def _new_id(prefix: str) -> str:
    return f"{prefix}_{secrets.token_hex(12)}"


class Progress:
    """The response itself, and the events that carry all of it."""

    def __init__(self, echoed: Json, model: str) -> None:
        self._numbers = count()
        self.response: Json = {
            "id": _new_id("resp"),
            "object": "response",
            "created_at": int(time.time()),
            "model": model,
            "status": "in_progress",
            "error": None,
            "incomplete_details": None,
            "output": [],
            "usage": None,
            "store": False,
            **echoed,
        }

    def event(self, name: str, **fields: object) -> Json:
        return {"type": f"response.{name}", "sequence_number": next(self._numbers), **fields}

    def report(self, status: str, **changes: object) -> Json:
        self.response.update(changes, status=status)
        return self.event(status, response=self.response)

    def start(self) -> Iterator[Json]:
        yield self.event("created", response=self.response)
        yield self.report("in_progress")

    def failure(self, error: RequestError) -> Json:
        status = status_of(error)
        code = status.openai_code or _ERROR_CODES.get(status.http, "server_error")
        return self.report("failed", error={"code": code, "message": message_of(error)})


class ResponseWriter(Writer):
    def __init__(self, answer: Answer, progress: Progress, tools: Mapping[str, Offered]) -> None:
        super().__init__(answer)
        self.whole = progress.response
        self._progress = progress
        self._tools = tools
        self._items: list[Json] = self.whole["output"]

    def start(self) -> Iterator[Json]:
        return self._progress.start()

    def open_block(self, kind: Prose) -> Iterator[Json]:
        if kind is Text:
            yield self._add(id=_new_id("msg"), type="message", role="assistant", content=[])
        else:
            yield self._add(id=_new_id("rs"), type="reasoning", summary=[], content=[])
        yield self._about_item("content_part.added", content_index=0, part=_part(kind, ""))

    def delta(self, kind: Prose, text: str) -> Json:
        return self._about_text(kind, "delta", delta=text)

    def close_block(self, kind: Prose, text: str, cut_short: bool) -> Iterator[Json]:
        part = _part(kind, text)
        yield self._about_text(kind, "done", text=text)
        yield self._about_item("content_part.done", content_index=0, part=part)
        yield self._done("incomplete" if cut_short else "completed", content=[part])

    def call(self, call: ToolCall) -> Iterator[Json]:
        item = {"type": "function_call", "call_id": call.id, "name": call.name}
        if offered := self._tools.get(call.name):  # a model can call what was never offered
            item |= {"type": offered.kind, "name": offered.tool.name}
            item |= {"namespace": offered.namespace} if offered.namespace else {}
        if item["type"] == "function_call":
            prefix, key, value = "fc", "arguments", call.arguments
        else:
            prefix, key, value = "ctc", "input", input_of_arguments(call.arguments)
        yield self._add(id=_new_id(prefix), **item, **{key: ""})
        yield self._about_item(f"{item['type']}_{key}.delta", delta=value)
        yield self._about_item(f"{item['type']}_{key}.done", **{"name": item["name"], key: value})
        yield self._done("completed", **{key: value})

    def finish(self, output: Output) -> Iterator[Json]:
        answer, prompt_tokens = self.answer, len(self.answer.request.prompt)
        cache = {"cached_tokens": answer.cached_tokens, "cache_write_tokens": 0}
        usage = {
            "input_tokens": prompt_tokens,
            "input_tokens_details": cache,
            "output_tokens": answer.new_tokens,
            "output_tokens_details": {"reasoning_tokens": answer.reasoning_tokens},
            "total_tokens": prompt_tokens + answer.new_tokens,
        }
        if output.finish is Finish.LENGTH:
            details = {"reason": "max_output_tokens"}
            yield self._progress.report("incomplete", usage=usage, incomplete_details=details)
        else:
            yield self._progress.report("completed", usage=usage, completed_at=int(time.time()))

    def heartbeat(self) -> Json:
        return self._progress.report("in_progress")

    def failure(self, error: RequestError) -> Json:
        return self._progress.failure(error)

    def _add(self, **item: object) -> Json:
        self._items.append(item | {"status": "in_progress"})
        return self._item_event("added")

    def _done(self, status: str, **changes: object) -> Json:
        self._items[-1].update(changes, status=status)
        return self._item_event("done")

    def _item_event(self, name: str) -> Json:
        index, item = len(self._items) - 1, self._items[-1]
        return self._progress.event(f"output_item.{name}", output_index=index, item=item)

    def _about_item(self, event: str, **fields: object) -> Json:
        index, item = len(self._items) - 1, self._items[-1]
        return self._progress.event(event, output_index=index, item_id=item["id"]) | fields

    def _about_text(self, kind: Prose, name: str, **fields: object) -> Json:
        if kind is Text:
            return self._about_item(f"output_text.{name}", content_index=0, logprobs=[], **fields)
        return self._about_item(f"reasoning_text.{name}", content_index=0, **fields)


def _part(kind: Prose, text: str) -> Json:
    if kind is Text:
        return {"type": "output_text", "text": text, "annotations": [], "logprobs": []}
    return {"type": "reasoning_text", "text": text}
