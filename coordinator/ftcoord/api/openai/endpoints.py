"""The routes, and the exchange that runs a body's requests and sends their choices."""

import secrets
import time
from collections.abc import AsyncIterable, Iterable, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from typing import NamedTuple

from starlette.requests import Request
from starlette.responses import JSONResponse, Response
from starlette.routing import Route
from starlette.types import Receive, Scope, Send

from ftcoord.api import limits, sse
from ftcoord.api.answer import Answer, Output
from ftcoord.api.bodies import Json
from ftcoord.api.intake import Intake
from ftcoord.api.openai.choices import ChatChoice, Choice, CompletionChoice
from ftcoord.api.openai.errors import error_body
from ftcoord.api.openai.parameters import ChatBody, CompletionBody, OpenAiBody
from ftcoord.api.statuses import InvalidField
from ftcoord.api.tasks import off_loop, run_all
from ftcoord.engine.request import Update
from ftcoord.errors import RequestError
from ftcoord.service import Service


def routes(service: Service) -> list[Route]:
    endpoints = _Endpoints(service)
    return [
        Route("/v1/models", endpoints.models),
        Route("/v1/models/{name:path}", endpoints.model),
        Route("/v1/completions", endpoints.completions, methods=["POST"]),
        Route("/v1/chat/completions", endpoints.chat, methods=["POST"]),
    ]


class _Prompt(NamedTuple):
    answer: Answer
    choices: Sequence[Choice]  # one for each of its outputs


class _Endpoints:
    def __init__(self, service: Service) -> None:
        self._service = service
        self._intake = Intake(service)
        self._started = int(time.time())

    async def models(self, _: Request) -> Response:
        names = dict.fromkeys((self._service.config.name, *self._service.config.aliases))
        return JSONResponse({"object": "list", "data": list(map(self._describe, names))})

    async def model(self, request: Request) -> Response:
        name = request.path_params["name"]
        if not name:
            return await self.models(request)
        self._intake.check_model(name)
        return JSONResponse(self._describe(name))

    def _describe(self, name: str) -> Json:
        model = {"id": name, "object": "model", "created": self._started, "owned_by": "ftcluster"}
        return model | ({"max_model_len": self._service.max_context} if self._service.ready else {})

    async def completions(self, request: Request) -> "_Exchange":
        body, each_params = await CompletionBody.read(request, CompletionBody.params)
        prompts = []
        answers = map(Answer, await self._intake.prepare_all(each_params))
        for number, (params, answer) in enumerate(zip(each_params, answers, strict=True)):
            tokenizer = self._service.checkpoint.tokenizer
            echo = params.prompt if body.echo and isinstance(params.prompt, str) else ""
            if body.echo and tokenizer and not echo:
                echo = await self._intake.detokenize(answer.request.prompt)
            indices = range(number * body.n, (number + 1) * body.n)
            choices = [CompletionChoice(i, tokenizer, body, answer, echo) for i in indices]
            prompts.append(_Prompt(answer, choices))
        if body.echo:
            _check_echoes(body, sum(len(answer.request.prompt) for answer, _ in prompts))
        return _Exchange(self._service, body, self._head("cmpl", "text_completion", body), prompts)

    async def chat(self, request: Request) -> "_Exchange":
        body, params = await ChatBody.read(request, ChatBody.params)
        answer = await self._intake.open(params)
        choices = [ChatChoice(i, self._service.checkpoint.tokenizer, body) for i in range(body.n)]
        kind = "chat.completion.chunk" if body.stream else "chat.completion"
        head = self._head("chatcmpl", kind, body)
        return _Exchange(self._service, body, head, [_Prompt(answer, choices)])

    def _head(self, prefix: str, kind: str, body: OpenAiBody) -> Json:
        return {
            "id": f"{prefix}-{secrets.token_hex(12)}",
            "object": kind,
            "created": int(time.time()),
            "model": body.model or self._service.config.name,
        }


def _check_echoes(body: CompletionBody, prompt_tokens: int) -> None:
    """Each choice repeats its prompt, so a little work could fill the memory with copies."""
    most = 1 + limits.MAX_ECHOED // (prompt_tokens * max(1, body.logprobs or 0))
    if body.n > most:
        raise InvalidField("n", f"must be at most {most} to echo so much")


@dataclass
class _Exchange:
    """An ASGI response. Its requests run only while it is being sent, so none can be left over."""

    service: Service
    body: OpenAiBody
    head: Json  # what the response and each of its chunks start with
    prompts: Sequence[_Prompt]

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        with ExitStack() as stack:
            running = [
                (prompt, stack.enter_context(self.service.submit(prompt.answer.request)))
                for prompt in self.prompts
            ]
            if self.body.stream:
                return await self._stream(running, sse.EventStream(send))
            outputs = await run_all(prompt.answer.whole(updates) for prompt, updates in running)
        size = sum(a.size(a.new_tokens + len(a.prompt_logprobs) * len(c)) for a, c in self.prompts)
        content = await off_loop(size, self._whole, outputs)
        del outputs  # only `content` is counted against the call while its client reads
        return await Response(content, media_type="application/json")(scope, receive, send)

    def _whole(self, outputs: Sequence[Sequence[Output]]) -> bytes:
        # Encoded a choice at a time, because one long call would hold the interpreter.
        choices = ",".join(
            sse.encode(prompt.choices[output.index].write(output))
            for prompt, its_outputs in zip(self.prompts, outputs, strict=True)
            for output in its_outputs
        )
        frame = sse.encode(self.head | {"usage": self._usage()})
        return f'{frame[:-1]},"choices":[{choices}]}}'.encode()

    async def _stream(
        self, running: Iterable[tuple[_Prompt, AsyncIterable[Update]]], events: sse.EventStream
    ) -> None:
        with_usage = self.body.stream_options.include_usage
        frame = sse.encode(self.head | ({"usage": None} if with_usage else {}))[:-1]

        def chunk(choice: Choice, output: Output) -> str | None:
            written = choice.write(output)
            return f'{frame},"choices":[{sse.encode(written)}]}}' if written else None

        async def relay(prompt: _Prompt, updates: AsyncIterable[Update]) -> None:
            answer = prompt.answer
            async for update in updates:
                choice, output = prompt.choices[update.index], answer.add(update)
                tokens = len(output.sampled) + (
                    0 if choice.started else len(answer.prompt_logprobs)
                )
                if data := await off_loop(answer.size(tokens), chunk, choice, output):
                    await events.send(sse.event(data))

        try:
            await run_all(relay(prompt, updates) for prompt, updates in running)
            if with_usage:
                usage = self.head | {"choices": [], "usage": self._usage()}
                await events.send(sse.event(sse.encode(usage)))
        except RequestError as error:
            if not events.started:
                raise
            await events.send(sse.event(sse.encode(error_body(error))))
        await events.send(sse.event("[DONE]"), last=True)

    def _usage(self) -> Json:
        answers = [prompt.answer for prompt in self.prompts]
        prompt_tokens = sum(len(answer.request.prompt) for answer in answers)
        new_tokens = sum(answer.new_tokens for answer in answers)
        return {
            "prompt_tokens": prompt_tokens,
            "completion_tokens": new_tokens,
            "total_tokens": prompt_tokens + new_tokens,
            "prompt_tokens_details": {"cached_tokens": sum(a.cached_tokens for a in answers)},
        }
