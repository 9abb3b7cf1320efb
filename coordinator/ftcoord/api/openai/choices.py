"""Outputs, written as the `choices` of OpenAI's responses and chunks."""

import codecs
import math
from collections.abc import Sequence

from ftcluster.steps import Candidate, SampledToken
from ftcoord.api.answer import Answer, Output
from ftcoord.api.bodies import Json
from ftcoord.api.openai.parameters import ChatBody, CompletionBody
from ftcoord.checkpoints import Tokenizer
from ftcoord.engine.request import Finish

_FINISH_REASONS = {None: None, Finish.END_ID: "stop", Finish.STOP: "stop", Finish.LENGTH: "length"}
_IMPOSSIBLE = -9999.0  # OpenAI's stand-in for a log-probability that JSON cannot hold


class Choice:
    """Writes one output: once if it is whole, or a stretch at a time in a stream."""

    def __init__(self, index: int, tokenizer: Tokenizer | None, with_ids: bool) -> None:
        self.started = False
        self._index = index
        self._tokenizer = tokenizer
        self._with_ids = with_ids or tokenizer is None

    def write(self, output: Output) -> Json | None:
        """The choice, or None if the client would learn nothing from it."""
        choice: Json = {"index": self._index, "finish_reason": _FINISH_REASONS[output.finish]}
        news = self._fill(choice, output)
        if self._with_ids:
            choice["token_ids"] = [sample.token for sample in output.sampled]
        worth_sending = news or self._with_ids or output.finish or not self.started
        self.started = True
        return choice if worth_sending else None

    def _fill(self, choice: Json, output: Output) -> bool:
        """Add what is particular to the endpoint, and tell whether any of it is news."""
        raise NotImplementedError

    def _bytes(self, token: int) -> bytes:
        return self._tokenizer.token_bytes(token) if self._tokenizer else b"token_id:%d" % token


def token_name(data: bytes) -> str:
    try:
        return data.decode()
    except UnicodeDecodeError:
        return "bytes:" + "".join(f"\\x{byte:02x}" for byte in data)


def _finite(logprob: float) -> float:
    return logprob if math.isfinite(logprob) else _IMPOSSIBLE


class CompletionChoice(Choice):
    def __init__(
        self,
        index: int,
        tokenizer: Tokenizer | None,
        body: CompletionBody,
        answer: Answer,
        echo: str,
    ) -> None:
        super().__init__(index, tokenizer, body.return_token_ids)
        self._body, self._answer, self._echo = body, answer, echo
        self._characters = codecs.getincrementaldecoder("utf-8")(errors="replace")
        self._offset = 0

    def _fill(self, choice: Json, output: Output) -> bool:
        echoing = self._body.echo and not self.started
        choice["text"] = self._echo + output.reply.text if echoing else output.reply.text
        choice["logprobs"] = None
        if self._body.logprobs is not None:
            first = self._answer.request.prompt[:1] if echoing else ()
            sampled = self._answer.prompt_logprobs + output.sampled if echoing else output.sampled
            choice["logprobs"] = self._logprobs(first, sampled)
        return bool(choice["text"] or choice["logprobs"])

    def _logprobs(self, unscored: Sequence[int], sampled: Sequence[SampledToken]) -> Json:
        """Nothing precedes the first token of a prompt, so it has no probability."""
        tokens = [*unscored, *(sample.token for sample in sampled)]
        blanks = [None] * len(unscored)
        return {
            "tokens": [token_name(self._bytes(token)) for token in tokens],
            "token_logprobs": [*blanks, *(_finite(sample.logprob) for sample in sampled)],
            "top_logprobs": [*blanks, *map(self._top, sampled)],
            "text_offset": list(map(self._advance, tokens)),
        }

    def _advance(self, token: int) -> int:
        """Where a token starts in the choice's text."""
        start, tokenizer = self._offset, self._tokenizer
        if tokenizer:
            data = tokenizer.token_bytes(token, opens_text=self._body.echo and not start)
            # A special token is in the text only where the prompt spelled it out.
            if not tokenizer.is_hidden(token) or self._echo.startswith(data.decode(), start):
                self._offset += len(self._characters.decode(data))
        return start

    def _top(self, sample: SampledToken) -> dict[str, float]:
        top: dict[str, float] = {}
        for token, logprob in (*sample.top, Candidate(sample.token, sample.logprob)):
            top.setdefault(token_name(self._bytes(token)), _finite(logprob))
        return top


class ChatChoice(Choice):
    def __init__(self, index: int, tokenizer: Tokenizer | None, body: ChatBody) -> None:
        super().__init__(index, tokenizer, body.return_token_ids)
        self._body = body
        self._calls = 0

    def _fill(self, choice: Json, output: Output) -> bool:
        reply, streamed = output.reply, self._body.stream
        message: Json = {} if self.started else {"role": "assistant", "content": ""}
        if reply.text:
            message["content"] = reply.text
        if reply.reasoning:
            message["reasoning_content"] = reply.reasoning
        for call in reply.tool_calls:
            function = {"name": call.name, "arguments": call.arguments}
            position = {"index": self._calls} if streamed else {}
            entry = {**position, "id": call.id, "type": "function", "function": function}
            message.setdefault("tool_calls", []).append(entry)
            self._calls += 1
        if self._calls and not (streamed or reply.text):
            message["content"] = None
        if self._calls and choice["finish_reason"] == "stop":
            choice["finish_reason"] = "tool_calls"
        choice["delta" if streamed else "message"] = message
        choice["logprobs"] = self._logprobs(output.sampled) if self._body.logprobs else None
        return bool(message or choice["logprobs"])

    def _logprobs(self, sampled: Sequence[SampledToken]) -> Json:
        content = [
            self._entry(sample.token, sample.logprob)
            | {"top_logprobs": [self._entry(*candidate) for candidate in sample.top]}
            for sample in sampled
        ]
        return {"content": content, "refusal": None}

    def _entry(self, token: int, logprob: float) -> Json:
        data = self._bytes(token)
        return {"token": token_name(data), "logprob": _finite(logprob), "bytes": list(data)}
