"""OpenAI's Responses API. Nothing is stored, so each request brings its whole history."""

from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import Route

from ftcoord.api import sse
from ftcoord.api.blocks import Exchange, framed
from ftcoord.api.intake import Intake
from ftcoord.api.refusals import Refusals
from ftcoord.api.responses.body import ResponsesBody
from ftcoord.api.responses.writer import Progress, ResponseWriter
from ftcoord.api.statuses import ContextExceeded
from ftcoord.calls import current_call
from ftcoord.service import Service

_PATH = "/v1/responses"


def routes(service: Service) -> list[Route]:
    intake = Intake(service)

    async def create(request: Request) -> Exchange | Response:
        body, (params, echoed) = await ResponsesBody.read(
            request, lambda body: (body.params(), body.echoed())
        )
        progress = Progress(echoed, body.model or service.config.name)
        try:
            answer = await intake.open(params)
        except ContextExceeded as error:
            if not body.stream:
                raise
            # Codex shortens its history only on an event that says so, and not on a status.
            Refusals(service).note(error, current_call.get().peer, _PATH)
            events = framed(progress.start()) + framed([progress.failure(error)])
            return Response(sse.to_bytes(events), media_type="text/event-stream")
        return Exchange(service, ResponseWriter(answer, progress, body.tool_set()), body.stream)

    return [Route(_PATH, create, methods=["POST"])]
