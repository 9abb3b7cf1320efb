"""/tokenize and /detokenize, as vLLM has them."""

from collections.abc import Iterator
from contextlib import contextmanager

from starlette.requests import Request
from starlette.responses import JSONResponse, Response
from starlette.routing import Route

from ftcoord.api.bodies import Body, List
from ftcoord.api.chat import Chat
from ftcoord.api.intake import Intake
from ftcoord.api.openai.choices import token_name
from ftcoord.api.openai.conversation import Conversation
from ftcoord.api.statuses import InvalidField
from ftcoord.api.tasks import off_loop
from ftcoord.service import Service


class TokenizeBody(Conversation):
    prompt: str | None = None
    add_special_tokens: bool | None = None
    return_token_strs: bool = False

    def text(self) -> str | Chat:
        if (self.prompt is None) != ("messages" in self.model_fields_set):
            raise InvalidField("prompt", "or messages must be given, and not both")
        if self.prompt is not None:
            return self.prompt
        if self.add_special_tokens:
            raise InvalidField("add_special_tokens", "is for a prompt: a template adds its own")
        return self.chat()


class DetokenizeBody(Body):
    tokens: List[int]


@contextmanager
def _renaming(field: str, name: str) -> Iterator[None]:
    try:
        yield
    except InvalidField as error:
        if error.field == field:
            error.field = name
        raise


def routes(service: Service) -> list[Route]:
    intake = Intake(service)

    async def tokenize(request: Request) -> Response:
        body, text = await TokenizeBody.read(request, TokenizeBody.text)
        intake.check_model(body.model)
        with _renaming("text", "prompt"):
            ids = await intake.tokenize(text, body.add_special_tokens is not False)
        tokenizer, max_context = service.checkpoint.tokenizer, service.max_context

        def respond() -> Response:
            names = None
            if body.return_token_strs and tokenizer:
                names = [token_name(tokenizer.token_bytes(token)) for token in ids]
            tokens = {"count": len(ids), "tokens": list(ids), "token_strs": names}
            return JSONResponse(tokens | {"max_model_len": max_context})

        return await off_loop(len(ids), respond)

    async def detokenize(request: Request) -> Response:
        body, ids = await DetokenizeBody.read(request, lambda body: body.tokens)
        intake.check_model(body.model)
        with _renaming("ids", "tokens"):
            text = await intake.detokenize(ids, skip_special_tokens=False)
        return JSONResponse({"prompt": text})

    return [
        Route("/tokenize", tokenize, methods=["POST"]),
        Route("/detokenize", detokenize, methods=["POST"]),
    ]
