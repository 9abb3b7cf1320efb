"""Who may call what. Every port of both daemons is guarded by a `Gate` from this file."""

import hmac
import ssl
from collections.abc import Awaitable, Callable, Iterable, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import grpc

from ftcluster.errors import UserError

# Orchestrators probe these with no secret. Nothing else is open.
OPEN_PATHS = frozenset(
    {
        "/grpc.health.v1.Health/Check",
        "/grpc.health.v1.Health/Watch",
        "/health",
        "/health/live",
        "/v2/health/live",
        "/v2/health/ready",
        "/inference.GRPCInferenceService/ServerLive",
        "/inference.GRPCInferenceService/ServerReady",
    }
)


@dataclass(frozen=True)
class Rule:
    secrets: tuple[str, ...] | None = field(repr=False)  # None admits all; () admits nobody
    refusal: str


def cluster_rule(token: str | None) -> Rule:
    refusal = "missing or wrong cluster token: set FT_CLUSTER_TOKEN to the cluster_token"
    return Rule((token,) if token else None, refusal)


@dataclass(frozen=True)
class Gate:
    """One rule for a whole port, so a new method is guarded by default, and its exceptions."""

    rule: Rule
    exceptions: Mapping[str, Rule] = field(default_factory=dict)

    def refusal(self, path: str, authorization: str | None) -> str | None:
        """Why a call to a gRPC method or an HTTP path is refused, or None if it may go on."""
        rule = self.exceptions.get(path, self.rule)
        if rule.secrets is None or path in OPEN_PATHS:
            return None
        scheme, _, offered = (authorization or "").partition(" ")
        known = any(hmac.compare_digest(offered.encode(), s.encode()) for s in rule.secrets)
        return None if known and scheme.lower() == "bearer" else rule.refusal

    def refusal_of_call(self, call: grpc.HandlerCallDetails) -> str | None:
        authorization = dict(call.invocation_metadata).get("authorization")
        return self.refusal(call.method, authorization if isinstance(authorization, str) else None)


class Guard(grpc.ServerInterceptor):
    """Applies a Gate to a threaded gRPC server."""

    def __init__(self, gate: Gate) -> None:
        self._gate = gate

    def intercept_service(
        self, continuation: Callable[[Any], Any], handler_call_details: grpc.HandlerCallDetails
    ) -> Any:
        refusal = self._gate.refusal_of_call(handler_call_details)
        if refusal is None:
            return continuation(handler_call_details)
        return grpc.stream_unary_rpc_method_handler(
            lambda _, context: context.abort(grpc.StatusCode.UNAUTHENTICATED, refusal)
        )


class AsyncGuard(grpc.aio.ServerInterceptor):
    """Applies a Gate to an asyncio gRPC server."""

    def __init__(self, gate: Gate) -> None:
        self._gate = gate

    async def intercept_service(
        self,
        continuation: Callable[[Any], Awaitable[Any]],
        handler_call_details: grpc.HandlerCallDetails,
    ) -> Any:
        refusal = self._gate.refusal_of_call(handler_call_details)
        if refusal is None:
            return await continuation(handler_call_details)

        async def refuse(_: object, context: grpc.aio.ServicerContext[Any, Any]) -> None:
            await context.abort(grpc.StatusCode.UNAUTHENTICATED, refusal)

        return grpc.stream_unary_rpc_method_handler(refuse)


def bearer(secret: str | None) -> tuple[tuple[str, str], ...]:
    """The call metadata that presents a secret."""
    if not secret:
        return ()
    check_secrets([secret])
    return (("authorization", f"Bearer {secret}"),)


def check_secrets(secrets: Iterable[str]) -> None:
    """Refuse what a header cannot carry, before a library quotes it in an error."""
    if not all(s and s.isascii() and s.isprintable() and " " not in s for s in secrets):
        raise UserError("a token or key must be printable ASCII, with no spaces or line ends")


@dataclass(frozen=True)
class Tls:
    """PEM files: what a server presents, and the authority that a caller trusts."""

    cert: Path | None = None
    key: Path | None = None
    ca: Path | None = None  # None: the public authorities

    def server_credentials(self) -> grpc.ServerCredentials:
        cert, key = self._identity()
        return grpc.ssl_server_credentials([(_read_pem(key), _read_pem(cert))])

    def channel_credentials(self) -> grpc.ChannelCredentials:
        return grpc.ssl_channel_credentials(_read_pem(self.ca) if self.ca else None)

    def server_context(self) -> ssl.SSLContext:
        """For a port that is not gRPC's own, and that gRPC clients may call too."""
        cert, key = self._identity()
        context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
        context.set_alpn_protocols(["h2"])
        try:
            context.load_cert_chain(cert, key, password="")  # or it would prompt for one
        except OSError:
            cause = "check that the TLS key belongs to the certificate, and has no passphrase"
            raise UserError(f"cannot use {cert} with {key}: {cause}") from None
        return context

    def client_context(self) -> ssl.SSLContext:
        context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
        context.verify_flags |= ssl.VERIFY_X509_PARTIAL_CHAIN  # `ca` need not be a root
        if self.ca:
            context.load_verify_locations(self.ca)
        else:
            context.load_default_certs()
        return context

    def _identity(self) -> tuple[Path, Path]:
        if self.cert is None or self.key is None:
            raise UserError("TLS needs both a certificate and its key")
        return self.cert, self.key


def _read_pem(path: Path) -> bytes:
    try:
        content = path.read_bytes()
    except OSError as error:
        raise UserError(f"cannot read {path}: {error.strerror}") from None
    if b"-----BEGIN" not in content:
        raise UserError(f"{path} is not a PEM file")
    return content
