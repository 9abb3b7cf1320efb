"""Anthropic's Messages API."""

from starlette.requests import Request
from starlette.responses import JSONResponse, Response
from starlette.routing import Route

from ftcoord.api.blocks import Exchange
from ftcoord.api.intake import Intake
from ftcoord.api.messages.body import CountBody, MessagesBody
from ftcoord.api.messages.writer import MessageWriter, error_body
from ftcoord.service import Service

__all__ = ["error_body", "routes"]


def routes(service: Service) -> list[Route]:
    intake = Intake(service)

    async def create(request: Request) -> Exchange:
        body, params = await MessagesBody.read(request, MessagesBody.params)
        model = body.model or service.config.name
        writer = MessageWriter(await intake.open(params), model, body.thinking.is_shown)
        return Exchange(service, writer, body.stream)

    async def count_tokens(request: Request) -> Response:
        body, chat = await CountBody.read(request, CountBody.chat)
        intake.check_model(body.model)
        return JSONResponse({"input_tokens": len(await intake.tokenize(chat))})

    return [
        Route("/v1/messages", create, methods=["POST"]),
        Route("/v1/messages/count_tokens", count_tokens, methods=["POST"]),
    ]
