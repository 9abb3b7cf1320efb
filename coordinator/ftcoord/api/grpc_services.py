"""The gRPC adapters: the services of inference.proto and admin.proto."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import grpc

from ftcluster.sampling import RANGES
from ftcluster.steps import SampledToken
from ftcluster.v1 import admin_pb2, admin_pb2_grpc, inference_pb2_grpc
from ftcluster.v1 import inference_pb2 as pb
from ftcoord.api import limits
from ftcoord.api.answer import Answer, Output
from ftcoord.api.chat import Chat, Message, ToolCall
from ftcoord.api.constraints import Constraint
from ftcoord.api.intake import Intake
from ftcoord.api.json_text import parse_json
from ftcoord.api.params import RequestParams, check_count
from ftcoord.api.resume import check_fingerprint, fingerprint, resume
from ftcoord.api.statuses import InvalidField
from ftcoord.api.tasks import off_loop
from ftcoord.engine.request import Finish
from ftcoord.service import Service

Context = grpc.aio.ServicerContext[Any, Any]

_FINISH_REASONS = {
    None: pb.FINISH_REASON_UNSPECIFIED,
    Finish.END_ID: pb.FINISH_REASON_END_ID,
    Finish.STOP: pb.FINISH_REASON_STOP,
    Finish.LENGTH: pb.FINISH_REASON_LENGTH,
}


class Inference(inference_pb2_grpc.InferenceServicer):
    def __init__(self, service: Service) -> None:
        self._service = service
        self._intake = Intake(service)

    async def Generate(self, request: pb.GenerateRequest, context: Context) -> pb.GenerateResponse:
        answer, opening = await self._open(request)
        outputs = []
        if answer.request.indexes:
            with self._service.submit(answer.request) as generation:
                outputs = await answer.whole(generation)
        return await _respond(request, answer, outputs, answer.prompt_logprobs, opening)

    async def GenerateStream(self, request: pb.GenerateRequest, context: Context) -> None:  # type: ignore[override]
        # Written, not yielded: a cancelled generator would hold on to its work until collected.
        answer, opening = await self._open(request)
        if not answer.request.indexes:  # only its end was lost
            await context.write(await _respond(request, answer, [], [], opening))
            return
        with self._service.submit(answer.request) as generation:
            async for update in generation:
                outputs = [answer.add(update)]
                await context.write(
                    await _respond(request, answer, outputs, update.prompt_logprobs, opening)
                )
                opening = {}

    async def Tokenize(self, request: pb.TokenizeRequest, context: Context) -> pb.TokenizeResponse:
        self._intake.check_model(request.model)
        text: str | Chat = request.text
        if request.HasField("chat"):
            text = await off_loop(request.ByteSize(), _chat, request.chat)
        special = request.add_special_tokens or not request.HasField("add_special_tokens")
        return pb.TokenizeResponse(ids=await self._intake.tokenize(text, special))

    async def Detokenize(
        self, request: pb.DetokenizeRequest, context: Context
    ) -> pb.DetokenizeResponse:
        self._intake.check_model(request.model)
        text = await self._intake.detokenize(request.ids, skip_special_tokens=False)
        return pb.DetokenizeResponse(text=text)

    async def GetModel(self, request: pb.GetModelRequest, context: Context) -> pb.Model:
        checkpoint = self._service.checkpoint
        return pb.Model(
            name=self._service.config.name,
            aliases=self._service.config.aliases,
            vocab_size=checkpoint.spec.vocab_size,
            max_context=self._service.max_context,
            end_ids=sorted(checkpoint.end_ids),
            has_tokenizer=checkpoint.tokenizer is not None,
            has_chat_template=bool(checkpoint.tokenizer and checkpoint.tokenizer.can_chat),
        )

    async def _open(self, request: pb.GenerateRequest) -> tuple[Answer, dict[str, Any]]:
        """The answer so far, and the fields that only its first message has."""
        size = request.ByteSize()
        if request.HasField("resume"):
            self._service.accepting()  # before any work, since clients try often during a takeover
        prepared = await self._intake.prepare(await off_loop(size, _params, request))
        checkpoint, context = self._service.checkpoint, self._service.max_context
        actual = await off_loop(size, fingerprint, checkpoint, prepared)
        opening = {"seed": prepared.sampling.seed, "fingerprint": actual}
        if not request.HasField("resume"):
            return Answer(prepared), opening
        check_fingerprint(request.resume, actual)
        return await resume(prepared, request.resume, checkpoint, context), opening


class Admin(admin_pb2_grpc.AdminServicer):
    def __init__(self, service: Service) -> None:
        self._service = service

    async def GetStatus(
        self, request: admin_pb2.GetStatusRequest, context: Context
    ) -> admin_pb2.ClusterStatus:
        return self._service.status()

    async def Drain(
        self, request: admin_pb2.DrainRequest, context: Context
    ) -> admin_pb2.DrainResponse:
        await self._service.drain(request.worker)
        return admin_pb2.DrainResponse()


def _params(request: pb.GenerateRequest) -> RequestParams:
    prompt: str | Sequence[int] | Chat
    match kind := request.WhichOneof("input"):
        case "prompt":
            prompt = request.prompt
        case "prompt_ids":
            prompt = request.prompt_ids.ids
        case "chat":
            prompt = _chat(request.chat)
        case _:
            raise InvalidField("prompt", "is missing: set one of prompt, prompt_ids and chat")
    sampling, stopping = request.sampling, request.stopping
    check_count("logit_bias", sampling.logit_bias, limits.MAX_LOGIT_BIAS)
    return RequestParams(
        prompt,
        model=request.model,
        request_id=request.request_id,
        sampling=_given(sampling, *RANGES) | _resumed_seed(request),
        logit_bias=list(sampling.logit_bias.items()),
        bad_words=_words("bad_words", sampling.bad_words),
        end_ids=stopping.end_ids,
        ignore_eos=stopping.ignore_eos,
        stop=stopping.stop,
        stop_ids=_words("stop_ids", stopping.stop_ids),
        min_new_tokens=stopping.min_new_tokens,
        constraint=_constraint(request),
        top_logprobs=request.top_logprobs,
        prompt_logprobs=request.prompt_logprobs,
        names={"prompt": kind},
        **_given(request, "max_new_tokens", "n", "beam_width", "length_penalty"),
    )


def _resumed_seed(request: pb.GenerateRequest) -> dict[str, int]:
    if not request.HasField("resume"):
        return {}
    seed, sampling = request.resume.seed, request.sampling
    if sampling.HasField("seed") and sampling.seed != seed:
        raise InvalidField("resume.seed", f"is {seed}, but sampling.seed is {sampling.seed}")
    return {"seed": seed}


def _constraint(request: pb.GenerateRequest) -> Constraint | None:
    kind = request.WhichOneof("constraint")
    if kind is None:
        return None
    value = list(request.choices.texts) if kind == "choices" else getattr(request, kind)
    return Constraint(kind, value, field=kind)


def _given(message: Any, *names: str) -> dict[str, Any]:
    return {name: getattr(message, name) for name in names if message.HasField(name)}


def _words(field: str, words: Sequence[pb.TokenIds]) -> list[Sequence[int]]:
    check_count(field, words, limits.MAX_WORDS)
    return [word.ids for word in words]


def _chat(chat: pb.Chat) -> Chat:
    check_count("messages", chat.messages, limits.MAX_MESSAGES)
    check_count("tools", chat.tools, limits.MAX_TOOLS)
    return Chat(
        [_message(message) for message in chat.messages],
        [_function(tool, f"tools[{index}]") for index, tool in enumerate(chat.tools)],
        parse_json(chat.chat_template_kwargs or "{}", "chat_template_kwargs"),
        chat.ByteSize(),
        tool_choice=chat.tool_choice or "auto",
        tool_name=chat.tool_name,
    )


def _message(message: pb.Message) -> Message:
    check_count("tool_calls", message.tool_calls, limits.MAX_TOOLS)
    calls = [ToolCall(call.id, call.name, call.arguments) for call in message.tool_calls]
    return Message(
        message.role, message.content, message.reasoning, calls, message.tool_call_id, message.name
    )


def _function(tool: pb.Tool, where: str) -> dict[str, Any]:
    function: dict[str, Any] = {"name": tool.name, "strict": tool.strict}
    if tool.description:
        function["description"] = tool.description
    if tool.parameters:
        function["parameters"] = parse_json(tool.parameters, f"{where}.parameters")
    return function


async def _respond(
    request: pb.GenerateRequest,
    answer: Answer,
    outputs: Sequence[Output],
    prompt_logprobs: Sequence[SampledToken],
    opening: Mapping[str, Any],
) -> pb.GenerateResponse:
    logprobs = request.logprobs or request.top_logprobs > 0
    scored = len(prompt_logprobs) + (sum(len(o.sampled) for o in outputs) if logprobs else 0)
    return await off_loop(
        answer.size(scored), _response, answer, outputs, prompt_logprobs, logprobs, opening
    )


def _response(
    answer: Answer,
    outputs: Iterable[Output],
    prompt_logprobs: Iterable[SampledToken],
    logprobs: bool,
    opening: Mapping[str, Any],
) -> pb.GenerateResponse:
    response = pb.GenerateResponse(
        request_id=answer.request.id,
        prompt_logprobs=map(_logprob, prompt_logprobs),
        usage=pb.Usage(
            prompt_tokens=len(answer.request.prompt),
            new_tokens=answer.new_tokens,
            cached_tokens=answer.cached_tokens,
        ),
        **opening,
    )
    for output in outputs:
        reply = output.reply
        response.outputs.add(
            index=output.index,
            text=reply.text,
            token_ids=[sample.token for sample in output.sampled],
            logprobs=map(_logprob, output.sampled) if logprobs else None,
            score=output.score,
            finish_reason=_FINISH_REASONS[output.finish],
            matched_stop=output.matched_stop,
            reasoning=reply.reasoning,
            tool_calls=[pb.ToolCall(**vars(call)) for call in reply.tool_calls],
        )
    return response


def _logprob(sample: SampledToken) -> pb.TokenLogprob:
    top = [pb.TokenLogprob(id=token, logprob=logprob) for token, logprob in sample.top]
    return pb.TokenLogprob(id=sample.token, logprob=sample.logprob, top=top)
