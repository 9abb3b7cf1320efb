"""The two ports that clients use, and the list of what each serves."""

import asyncio

import grpc
from grpc_health.v1 import health, health_pb2, health_pb2_grpc
from starlette.requests import Request
from starlette.responses import JSONResponse, Response
from starlette.routing import Route

from ftcluster import linux, network
from ftcluster.errors import UserError
from ftcluster.network import Address
from ftcluster.security import Gate, Rule, cluster_rule
from ftcluster.v1 import admin_pb2_grpc, inference_pb2_grpc
from ftcoord.api import (
    dashboard,
    grpc_services,
    messages,
    metrics,
    openai,
    responses,
    tokenization,
    triton,
)
from ftcoord.api.capacity import WANTED_FILES, Capacity
from ftcoord.api.cors import Cors
from ftcoord.api.grpc_edge import GrpcEdge
from ftcoord.api.http import Edge
from ftcoord.api.http_server import HttpServer
from ftcoord.api.limits import MAX_BODY_BYTES
from ftcoord.api.reflection import add_reflection
from ftcoord.api.statuses import message_of, status_of
from ftcoord.calls import Pool, Pools
from ftcoord.config import Config
from ftcoord.errors import RequestError
from ftcoord.service import Service

_Health = health_pb2.HealthCheckResponse
_HANDSHAKE_S = 5  # gRPC cannot be made to drop a silent connection for a new one, so this is short


def add_grpc_services(server: grpc.aio.Server, service: Service) -> list[str]:
    """Register each API's services, and return their names for health and reflection."""
    inference_pb2_grpc.add_InferenceServicer_to_server(grpc_services.Inference(service), server)
    admin_pb2_grpc.add_AdminServicer_to_server(grpc_services.Admin(service), server)
    return ["ftcluster.v1.Inference", "ftcluster.v1.Admin", triton.add_service(server, service)]


def http_routes(service: Service) -> list[Route]:
    apis = (openai, responses, messages, tokenization, triton, metrics, dashboard)
    return [route for api in apis for route in api.routes(service)]


def error_response(error: RequestError, path: str) -> Response:
    """An error, in the shape of the API that the path belongs to."""
    status = status_of(error).http
    if status == 401 and path == "/":
        return dashboard.page(status)
    if f"{path}/".startswith("/v2/"):
        return JSONResponse({"error": message_of(error)}, status)
    if f"{path}/".startswith("/v1/messages/"):
        return JSONResponse(messages.error_body(error), status)
    return JSONResponse(openai.error_body(error), status)


def client_gate(config: Config) -> Gate:
    """One gate guards both ports. A client's key must not be enough to drain a worker."""
    refusal = "missing or wrong API key: send one of api_keys as a bearer token, or set FT_API_KEY"
    drain = cluster_rule(config.cluster_token)
    if not config.cluster_token and (config.api_keys or not config.listen.is_loopback):
        drain = Rule((), "draining needs a cluster token: set cluster_token on the coordinator")
    return Gate(Rule(config.api_keys or None, refusal), {"/ftcluster.v1.Admin/Drain": drain})


class ApiServer:
    """Serves from `start` to `stop`. Its health checks say "not ready" until told otherwise."""

    grpc_address: Address
    http_address: Address | None = None

    def __init__(self, service: Service) -> None:
        self._service = service
        self.capacity = Capacity.of(service.config, linux.raise_file_limit(WANTED_FILES))
        self._gate = client_gate(service.config)
        self._ready = False
        self._http: HttpServer | None = None

    async def start(self) -> None:
        await self._start_grpc()
        if address := self._service.config.http:
            try:
                self._start_http(address)
            except UserError:
                await self._grpc.stop(None)
                raise

    async def _start_grpc(self) -> None:
        config, capacity = self._service.config, self.capacity
        pools = Pools(Pool(capacity.grpc_calls), Pool(capacity.probes))
        edge = GrpcEdge(self._gate, pools, self._service)
        options = [
            *network.server_options(MAX_BODY_BYTES),
            ("grpc.max_allowed_incoming_connections", capacity.grpc_connections),
            ("grpc.server_handshake_timeout_ms", _HANDSHAKE_S * 1000),
            ("grpc.max_connection_idle_ms", round(config.client_timeout_s * 1000)),
        ]
        self._grpc = grpc.aio.server(interceptors=[edge], options=options)
        self._names = add_grpc_services(self._grpc, self._service)
        self._health = health.aio.HealthServicer()
        health_pb2_grpc.add_HealthServicer_to_server(self._health, self._grpc)
        add_reflection(self._grpc, [*self._names, health.SERVICE_NAME])
        await self._health.set("liveness", _Health.SERVING)
        await self.set_health(ready=False, has_workers=False)

        self.grpc_address = network.bind(self._grpc, config.listen, config.tls)
        edge.port = self.grpc_address.port
        await self._grpc.start()

    def _start_http(self, address: Address) -> None:
        service, capacity = self._service, self.capacity
        routes = [
            Route("/health", self._readiness),
            Route("/health/live", self._liveness),
            *http_routes(service),
        ]
        pools = Pools(Pool(capacity.http_calls), Pool(capacity.probes))
        edge = Edge(routes, error_response, self._gate, pools, service)
        app = Cors(edge, service) if service.config.cors_origins else edge
        self._http = HttpServer(app, service, capacity.http_connections)
        self.http_address = self._http.start(address)

    async def set_health(self, *, ready: bool, has_workers: bool) -> None:
        self._ready = ready
        verdicts = dict.fromkeys(("", *self._names), ready) | {"workers": has_workers}
        for name, passes in verdicts.items():
            await self._health.set(name, _Health.SERVING if passes else _Health.NOT_SERVING)

    async def stop(self, grace_s: float) -> None:
        """Take no more calls, and give those in progress `grace_s` to finish."""
        self._ready = False
        await self._health.enter_graceful_shutdown()
        await asyncio.gather(
            self._grpc.stop(grace_s), *([self._http.stop(grace_s)] if self._http else [])
        )

    async def _readiness(self, _: Request) -> JSONResponse:
        return JSONResponse({"ready": self._ready}, 200 if self._ready else 503)

    async def _liveness(self, _: Request) -> JSONResponse:
        return JSONResponse({"live": True})
