"""The dashboard: one page that holds no data, and the status that it polls."""

import base64
import hashlib
import time
from collections.abc import Mapping
from importlib import resources
from string import Template

from google.protobuf.json_format import MessageToDict
from starlette.requests import Request
from starlette.responses import HTMLResponse, JSONResponse, Response
from starlette.routing import Route

from ftcoord.service import Service


def _read(*names: str) -> str:
    return "\n".join((resources.files(__name__) / name).read_text("utf-8") for name in names)


def _hash(source: str) -> str:
    return f"'sha256-{base64.b64encode(hashlib.sha256(source.encode()).digest()).decode()}'"


# One response holds it all, because a browser sends no key for a script or a style sheet.
_STYLE = _read("style.css", "status.css", "chat.css")
_SCRIPT = _read(
    "page.js", "history.js", "pipeline.js", "markdown.js", "answer.js", "chat.js", "status.js"
)
_PAGE = Template(_read("page.html")).substitute(style=_STYLE, script=_SCRIPT)

# The browser itself then refuses any outside resource, and any text parsed as markup.
_POLICY = (
    f"default-src 'none'; script-src {_hash(_SCRIPT)}; style-src {_hash(_STYLE)}; img-src data:; "
    "connect-src 'self'; form-action 'none'; base-uri 'none'; frame-ancestors 'none'; "
    "require-trusted-types-for 'script'"
)


def page(status: int = 200, headers: Mapping[str, str] | None = None) -> Response:
    """It is also the body of the gate's refusal: with no key, it asks for one."""
    return HTMLResponse(_PAGE, status, {"content-security-policy": _POLICY, **(headers or {})})


def routes(service: Service) -> list[Route]:
    async def index(_: Request) -> Response:
        return page()

    async def status(_: Request) -> Response:
        fields = MessageToDict(
            service.status(),
            always_print_fields_with_no_presence=True,
            preserving_proto_field_name=True,
        )
        tokenizer = service.checkpoint.tokenizer if service.cluster else None
        fields["has_chat_template"] = bool(tokenizer and tokenizer.can_chat)
        fields["clock_s"] = time.monotonic()  # so that a late answer does not bend a rate
        return JSONResponse(fields, headers={"cache-control": "no-store"})

    return [Route("/", index), Route("/dashboard/status", status)]
