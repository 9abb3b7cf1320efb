"""The two ports that clients use, and the list of what each serves."""

import asyncio
import logging
import socket
import ssl
from collections.abc import Iterator
from contextlib import contextmanager

import grpc
import uvicorn
from grpc_health.v1 import health, health_pb2, health_pb2_grpc
from grpc_reflection.v1alpha import reflection
from starlette.requests import Request
from starlette.responses import JSONResponse
from starlette.routing import Route

from ftcluster import network
from ftcluster.errors import UserError
from ftcluster.network import Address
from ftcluster.security import AsyncGuard, Gate, Rule, cluster_rule
from ftcluster.v1 import admin_pb2_grpc, inference_pb2_grpc
from ftcoord.api import dashboard, grpc_services, metrics, openai, triton
from ftcoord.api.http import Edge
from ftcoord.api.limits import MAX_BODY_BYTES
from ftcoord.config import Config
from ftcoord.service import Service

_Health = health_pb2.HealthCheckResponse


def add_grpc_services(server: grpc.aio.Server, service: Service) -> list[str]:
    """Register each API's services, and return their names for health and reflection."""
    inference_pb2_grpc.add_InferenceServicer_to_server(grpc_services.Inference(service), server)
    admin_pb2_grpc.add_AdminServicer_to_server(grpc_services.Admin(service), server)
    return ["ftcluster.v1.Inference", "ftcluster.v1.Admin", triton.add_service(server, service)]


def http_routes(service: Service) -> list[Route]:
    return [route for api in (openai, triton, metrics, dashboard) for route in api.routes(service)]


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
        self._ready = False
        self._http: _HttpServer | None = None

    async def start(self) -> None:
        config = self._service.config
        gate = client_gate(config)
        self._grpc = grpc.aio.server(
            interceptors=[AsyncGuard(gate)], options=network.server_options(MAX_BODY_BYTES)
        )
        self._names = add_grpc_services(self._grpc, self._service)
        self._health = health.aio.HealthServicer()
        health_pb2_grpc.add_HealthServicer_to_server(self._health, self._grpc)
        listed = [*self._names, health.SERVICE_NAME, reflection.SERVICE_NAME]
        reflection.enable_server_reflection(listed, self._grpc)
        await self._health.set("liveness", _Health.SERVING)
        await self.set_ready(False)

        self.grpc_address = network.bind(self._grpc, config.listen, config.tls)
        await self._grpc.start()
        if config.http is None:
            return
        routes = [
            Route("/health", self._readiness),
            Route("/health/live", self._liveness),
            *http_routes(self._service),
        ]
        try:
            self._http = _HttpServer(Edge(routes, gate), config)
            self.http_address = self._http.start(config.http)
        except UserError:
            await self._grpc.stop(None)
            raise

    async def set_ready(self, ready: bool) -> None:
        self._ready = ready
        for name in ("", *self._names):
            await self._health.set(name, _Health.SERVING if ready else _Health.NOT_SERVING)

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


class _HttpServer(uvicorn.Server):
    """uvicorn as a guest on the daemon's loop, which keeps its own signals and logging."""

    def __init__(self, app: Edge, config: Config) -> None:
        logging.getLogger("uvicorn").setLevel(logging.WARNING)
        settings = uvicorn.Config(
            app,
            interface="asgi3",
            lifespan="off",
            ws="none",
            log_config=None,
            access_log=False,
            proxy_headers=False,
            server_header=False,
            # Longer than clients and proxies keep an idle connection, so that they close it first.
            timeout_keep_alive=90,
            ssl_certfile=config.tls.cert if config.tls else None,
            ssl_keyfile=config.tls.key if config.tls else None,
        )
        try:
            settings.load()
        except ssl.SSLError as error:
            raise UserError(f"cannot use the TLS certificate and key for HTTP: {error}") from None
        super().__init__(settings)

    @contextmanager
    def capture_signals(self) -> Iterator[None]:
        yield

    def start(self, address: Address) -> Address:
        listener = network.listening_socket(address)
        # Accepted sockets inherit this. Without it, Nagle's algorithm would hold back tokens.
        listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        self._serving = asyncio.create_task(self.serve([listener]))
        return address._replace(port=listener.getsockname()[1])

    async def stop(self, grace_s: float) -> None:
        self.should_exit = True
        await asyncio.wait([self._serving], timeout=grace_s)
        for connection in list(self.server_state.connections):
            connection.transport.abort()  # the edge then cancels its work
        await self._serving
