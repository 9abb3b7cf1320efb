"""From RequestParams to the engine's Request: checked, tokenized, and given its defaults."""

import json
import secrets
from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from typing import Any

from ftcluster.sampling import Sampling
from ftcluster.steps import Span
from ftcoord.api import limits
from ftcoord.api.answer import Answer
from ftcoord.api.chat import Chat
from ftcoord.api.params import RequestParams, check, check_count, check_ids, check_text
from ftcoord.api.replies import THINK, ReplyParser
from ftcoord.api.statuses import InvalidField
from ftcoord.api.tasks import in_turn
from ftcoord.checkpoints import Checkpoint, Tokenizer
from ftcoord.engine.request import Request
from ftcoord.errors import NotFound
from ftcoord.service import Service


class Intake:
    def __init__(self, service: Service) -> None:
        self._service = service

    def check_model(self, name: str) -> None:
        config = self._service.config
        if name and name != config.name and name not in config.aliases:
            raise NotFound(f"this cluster serves the model {config.name!r}, not {name[:200]!r}")

    async def prepare(self, params: RequestParams) -> Request:
        self.check_model(params.model)
        try:
            return await in_turn(params.size, self._model().request, params)
        except InvalidField as error:
            raise InvalidField(params.names.get(error.field, error.field), error.problem) from None

    async def prepare_all(self, each_params: Sequence[RequestParams]) -> list[Request]:
        """The requests of one call, whose answers share one limit."""
        return [await self.prepare(params) for params in each_params]

    async def open(self, params: RequestParams) -> Answer:
        """Prepare a request, and an Answer that will take a chat's reply apart."""
        request = await self.prepare(params)
        if not isinstance(params.prompt, Chat):
            return Answer(request)
        tools = {function["name"] for function in params.prompt.functions}
        ending = self._model().tokenizer("messages").decode(request.prompt[-8:])
        thinking = ending.rstrip().endswith(THINK)
        return Answer(request, [ReplyParser(tools, thinking) for _ in range(request.n)])

    async def tokenize(self, text: str | Chat, add_special_tokens: bool = True) -> Sequence[int]:
        model = self._model()
        if isinstance(text, Chat):
            return await in_turn(text.size, model.encode_chat, text)
        return await in_turn(len(text), model.encode, "text", text, add_special_tokens)

    async def detokenize(self, ids: Sequence[int], skip_special_tokens: bool = True) -> str:
        return await in_turn(len(ids), self._model().decode, ids, skip_special_tokens)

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

    def request(self, params: RequestParams) -> Request:
        check(params, self._vocab_size, self._max_running)
        if params.stop:
            self.tokenizer("stop")
        end_ids = frozenset(params.end_ids).union(
            () if params.ignore_eos else self._checkpoint.end_ids
        )
        self._check_choice_remains(params, end_ids)
        prompt = self._prompt(params)
        tokenizer = self._checkpoint.tokenizer if params.wants_text or params.stop else None
        return Request(
            id=params.request_id or secrets.token_hex(12),
            prompt=prompt,
            max_new_tokens=self._max_new_tokens(params, len(prompt)),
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

    def tokenizer(self, field: str) -> Tokenizer:
        if self._checkpoint.tokenizer is None:
            problem = "needs a tokenizer, and the model has none: use token ids, or set `tokenizer`"
            raise InvalidField(field, problem)
        return self._checkpoint.tokenizer

    def encode(self, field: str, text: str, add_special_tokens: bool = True) -> Sequence[int]:
        check_text(field, text, self._max_characters)
        return self.tokenizer(field).encode(text, add_special_tokens=add_special_tokens)

    def decode(self, ids: Sequence[int], skip_special_tokens: bool) -> str:
        check_count("ids", ids, self._max_characters)
        check_ids("ids", ids, self._vocab_size)
        return self.tokenizer("ids").decode(ids, skip_special_tokens)

    def encode_chat(self, chat: Chat) -> Sequence[int]:
        tokenizer = self.tokenizer("messages")
        if not tokenizer.can_chat:
            problem = "needs a chat template, and the model has none: send a plain prompt"
            raise InvalidField("messages", problem)
        if not chat.messages:
            raise InvalidField("messages", "is empty")
        check_count("messages", chat.messages, limits.MAX_MESSAGES)
        check_count("tools", chat.functions, limits.MAX_TOOLS)
        messages = [m.for_template(f"messages[{i}]") for i, m in enumerate(chat.messages)]
        tools = [{"type": "function", "function": function} for function in chat.functions]
        if not all(function["name"] for function in chat.functions):
            raise InvalidField("tools", "holds a function with no name")
        self._check_json("messages", messages)
        self._check_json("tools", tools)
        self._check_json("chat_template_kwargs", chat.template_kwargs)

        encode = partial(
            tokenizer.encode_chat, messages, template_kwargs=dict(chat.template_kwargs)
        )
        ids = encode(tools=tools or None)
        if tools and ids == encode(tools=None):
            raise InvalidField("tools", "cannot be used: the model's chat template ignores them")
        return ids

    def _check_json(self, field: str, value: object) -> None:
        try:
            text = json.dumps(value, ensure_ascii=False)
        except RecursionError:
            raise InvalidField(field, "is nested too deeply") from None
        check_text(field, text, self._max_characters)

    def _prompt(self, params: RequestParams) -> Sequence[int]:
        if isinstance(params.prompt, Chat):
            field, ids = "messages", self.encode_chat(params.prompt)
        elif isinstance(params.prompt, str):
            field, ids = "prompt", self.encode("prompt", params.prompt) if params.prompt else ()
        else:
            field, ids = "prompt", params.prompt
        if not ids:
            raise InvalidField(field, "is empty")
        if len(ids) + (params.max_new_tokens != 0) > self._max_context:
            raise InvalidField(field, f"has {len(ids)} tokens, but {self._context_rule}")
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

    def _max_new_tokens(self, params: RequestParams, prompt_tokens: int) -> int | None:
        room, most = self._max_context - prompt_tokens, params.max_new_tokens
        if most is None:
            if params.fallback_max_new_tokens is not None:
                most = min(max(params.fallback_max_new_tokens, params.min_new_tokens), room)
        elif most < (0 if params.prompt_logprobs else 1):
            raise InvalidField("max_new_tokens", f"must be at least 1, not {most}")
        elif most > room:
            problem = f"is {most} and the prompt has {prompt_tokens} tokens"
            raise InvalidField("max_new_tokens", f"{problem}, but {self._context_rule}")
        longest = room if most is None else most
        if not 0 <= params.min_new_tokens <= longest:
            problem = (
                f"must be from 0 to the longest output, {longest}, not {params.min_new_tokens}"
            )
            raise InvalidField("min_new_tokens", problem)
        return most

    @property
    def _context_rule(self) -> str:
        # Client libraries look for "maximum context length" to know that they should truncate.
        return f"the maximum context length is {self._max_context} tokens, output included"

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
            "seed": secrets.randbits(64),
            **self._checkpoint.defaults,
            **params.sampling,
        }
        settings["logit_bias"] = tuple(sorted(params.logit_bias))
        settings["bad_words"] = tuple(map(tuple, params.bad_words))
        sampling = Sampling(**settings)
        if params.beam_width > 1 or sampling.temperature == 0:
            return replace(sampling, temperature=0.0, top_k=0, top_p=1.0, min_p=0.0)
        return sampling
