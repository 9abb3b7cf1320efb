"""From RequestParams to the engine's Request: checked, tokenized, and given its defaults."""

import json
import secrets
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from ftcluster.sampling import Sampling
from ftcluster.steps import Span
from ftcoord.api import limits
from ftcoord.api.answer import Answer
from ftcoord.api.chat import Chat
from ftcoord.api.chat.prompt import Prompt, prompt_of
from ftcoord.api.chat.reply import Reply
from ftcoord.api.grammars import GrammarCompiler
from ftcoord.api.lengths import answer_entries, check_answer, max_new_tokens
from ftcoord.api.params import RequestParams, check, check_count, check_ids, check_text
from ftcoord.api.statuses import ContextExceeded, InvalidField
from ftcoord.api.tasks import in_turn
from ftcoord.checkpoints import Checkpoint, Tokenizer
from ftcoord.engine.request import Request
from ftcoord.errors import NotFound
from ftcoord.service import Service


class Intake:
    def __init__(self, service: Service) -> None:
        self._service = service
        self._grammars = GrammarCompiler(service)

    def check_model(self, name: str) -> None:
        config = self._service.config
        if name and name != config.name and name not in config.aliases:
            raise NotFound(f"this cluster serves the model {config.name!r}, not {name[:200]!r}")

    async def prepare(self, params: RequestParams) -> Request:
        [request] = await self.prepare_all([params])
        return request

    async def prepare_all(self, each_params: Sequence[RequestParams]) -> list[Request]:
        """The requests of one call, whose answers share one limit."""
        requests, entries = [], 0
        for params in each_params:
            self.check_model(params.model)
            try:
                request = await self._request(params)
                requests.append(request)
                entries += answer_entries(request, self._service.max_context)
                check_answer(request, entries)
            except InvalidField as error:
                error.field = params.names.get(error.field, error.field)
                raise
        return requests

    async def open(self, params: RequestParams) -> Answer:
        return Answer(await self.prepare(params))

    async def tokenize(self, text: str | Chat, add_special_tokens: bool = True) -> Sequence[int]:
        model = self._model()
        if isinstance(text, Chat):
            return (await in_turn(text.size, model.chat_prompt, text)).ids
        return await in_turn(len(text), model.encode, "text", text, add_special_tokens)

    async def detokenize(self, ids: Sequence[int], skip_special_tokens: bool = True) -> str:
        return await in_turn(len(ids), self._model().decode, ids, skip_special_tokens)

    async def _request(self, params: RequestParams) -> Request:
        model = self._model()
        request, reply = await in_turn(params.size, model.request, params)
        if reply:
            return await reply.attach(request, model.tokenizer("messages"), self._grammars)
        if params.constraint:
            return replace(request, grammar=await self._grammars.compile(params.constraint))
        return request

    def _model(self) -> "_Model":
        service = self._service
        return _Model(service.checkpoint, service.max_context, service.config.max_running)


class _Model:
    """What a request needs of the service, copied so that a thread may use it."""

    def __init__(self, checkpoint: Checkpoint, max_context: int, max_running: int) -> None:
        self._checkpoint = checkpoint
        self._vocab_size = checkpoint.spec.vocab_size
        self._max_context = max_context
        self._max_running = max_running
        self._max_characters = limits.max_text_characters(max_context)

    def request(self, params: RequestParams) -> tuple[Request, Reply | None]:
        """A request that lacks only its grammar. A chat's gets that from its Reply."""
        check(params, self._vocab_size, self._max_running)
        if params.stop:
            self.tokenizer("stop")
        own_ends, reply = set(self._checkpoint.end_ids), None
        if isinstance(params.prompt, Chat):
            rendered = self.chat_prompt(params.prompt)
            prompt = self._checked(params, "messages", rendered.ids)
            reply = Reply(params.prompt, rendered, params.constraint)
            handovers = reply.end_ids(self.tokenizer("messages"))
            own_ends |= {token for token in handovers if token < self._vocab_size}
        elif isinstance(params.prompt, str):
            ids = self.encode("prompt", params.prompt) if params.prompt else ()
            prompt = self._checked(params, "prompt", ids)
        else:
            prompt = self._checked(params, "prompt", params.prompt)
        end_ids = frozenset(params.end_ids).union(() if params.ignore_eos else own_ends)
        self._check_choice_remains(params, end_ids)
        tokenizer = self._checkpoint.tokenizer if params.wants_text or params.stop else None
        request = Request(
            id=params.request_id or secrets.token_hex(12),
            prompt=prompt,
            max_new_tokens=max_new_tokens(params, len(prompt), self._max_context),
            sampling=self._sampling(params),
            end_ids=end_ids,
            stop=tuple(params.stop),
            stop_ids=tuple(map(tuple, params.stop_ids)),
            min_new_tokens=params.min_new_tokens,
            top_logprobs=params.top_logprobs,
            prompt_logprobs=params.prompt_logprobs,
            n=params.n,
            beam_width=params.beam_width,
            length_penalty=params.length_penalty,
            span=self._span(prompt),
            detokenizer=tokenizer.detokenizer if tokenizer else None,
        )
        return request, reply

    def tokenizer(self, field: str) -> Tokenizer:
        if self._checkpoint.tokenizer is None:
            problem = "needs a tokenizer, and the model has none: use token ids, or set `tokenizer`"
            raise InvalidField(field, problem)
        return self._checkpoint.tokenizer

    def encode(self, field: str, text: str, add_special_tokens: bool = True) -> Sequence[int]:
        self._check_text(field, text)
        return self.tokenizer(field).encode(text, add_special_tokens=add_special_tokens)

    def decode(self, ids: Sequence[int], skip_special_tokens: bool) -> str:
        check_count("ids", ids, self._max_characters)
        check_ids("ids", ids, self._vocab_size)
        return self.tokenizer("ids").decode(ids, skip_special_tokens)

    def chat_prompt(self, chat: Chat) -> Prompt:
        tokenizer = self.tokenizer("messages")
        if not tokenizer.can_chat:
            problem = "needs a chat template, and the model has none: send a plain prompt"
            raise InvalidField("messages", f"{problem}, or set `chat_template`")
        check_count("messages", chat.messages, limits.MAX_MESSAGES)
        check_count("tools", chat.functions, limits.MAX_TOOLS)
        return prompt_of(chat, tokenizer, self._check_json)

    def _check_json(self, field: str, value: object) -> None:
        try:
            text = json.dumps(value, ensure_ascii=False)
        except RecursionError:
            raise InvalidField(field, "is nested too deeply") from None
        self._check_text(field, text)

    def _check_text(self, field: str, text: str) -> None:
        if len(text) > self._max_characters:
            problem = f"has {len(text)} characters; the limit is {self._max_characters}"
            raise ContextExceeded(field, problem, self._max_context)
        check_text(field, text, self._max_characters)

    def _checked(self, params: RequestParams, field: str, ids: Sequence[int]) -> list[int]:
        if not ids:
            raise InvalidField(field, "is empty")
        least_output = 0 if params.max_new_tokens == 0 else 1
        if len(ids) + least_output > self._max_context:
            raise ContextExceeded(field, f"has {len(ids)} tokens", self._max_context, len(ids))
        # A tokenizer can know more ids than its model does.
        check_ids(field, ids, self._vocab_size)
        if params.prompt_logprobs and len(ids) * params.top_logprobs > limits.MAX_PROMPT_CANDIDATES:
            most = limits.MAX_PROMPT_CANDIDATES // len(ids)
            raise InvalidField("top_logprobs", f"must be at most {most} to score so long a prompt")
        return list(ids)

    def _span(self, prompt: Sequence[int]) -> Span:
        if (marks := self._checkpoint.spec.prefix_marks) is None:
            return Span()
        if (span := marks.span_of(prompt)) is None:
            ids = f"{marks.masks[0]} and {marks.begin}"
            problem = f"must hold the ids {ids}, which this model's tokenizer puts at its end"
            raise InvalidField("prompt", problem)
        return span

    def _check_choice_remains(self, params: RequestParams, end_ids: frozenset[int]) -> None:
        banned = {word[-1] for word in params.bad_words}
        if params.min_new_tokens:
            banned |= end_ids
        if self._vocab_size - len(banned) < params.beam_width:
            field = "bad_words" if params.bad_words else "min_new_tokens"
            raise InvalidField(field, "could leave too few tokens to choose from")
        # At each step, each beam offers one more continuation for every way that it could end.
        endings = len(end_ids) + len(params.stop_ids) + len(params.stop)
        most = min(limits.MAX_BEAM_ENDINGS, self._vocab_size - params.beam_width - 1)
        if params.beam_width > 1 and endings > most:
            problem = f"allows {most} end ids, stop strings and stop_ids in all, not {endings}"
            raise InvalidField("beam_width", problem)

    def _sampling(self, params: RequestParams) -> Sampling:
        settings: dict[str, Any] = {
            "temperature": params.fallback_temperature,
            **self._checkpoint.defaults,
            **params.sampling,
        }
        settings["logit_bias"] = tuple(sorted(params.logit_bias))
        settings["bad_words"] = tuple(map(tuple, params.bad_words))
        sampling = Sampling(**settings)
        if params.beam_width > 1 or sampling.temperature == 0:
            return replace(sampling, temperature=0.0, top_k=0, top_p=1.0, min_p=0.0)
        return sampling if "seed" in settings else replace(sampling, seed=secrets.randbits(64))
