"""What the two clients share: where the cluster is, the secrets, and the errors."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import grpc

from ftcluster.errors import UserError
from ftcluster.network import Address
from ftcluster.security import Tls, bearer

DEFAULT_ADDRESS = "127.0.0.1:8001"


class Error(UserError):
    """A call was refused or failed. The text says why, and `code` is its gRPC status."""

    def __init__(self, message: str, code: grpc.StatusCode) -> None:
        super().__init__(message)
        self.code = code


class Connection:
    def __init__(
        self,
        address: str | None,
        api_key: str | None,
        tls_ca: str | Path | None,
        timeout_s: float | None,
    ) -> None:
        self.address = Address.parse(address or os.environ.get("FT_ADDRESS") or DEFAULT_ADDRESS)
        self.tls = Tls(ca=Path(tls_ca)) if tls_ca else None
        metadata = bearer(api_key or os.environ.get("FT_API_KEY"))
        self.as_client: dict[str, Any] = {"metadata": metadata, "timeout": timeout_s}

    def as_operator(self, cluster_token: str | None) -> dict[str, Any]:
        token = cluster_token or os.environ.get("FT_CLUSTER_TOKEN")
        return self.as_client | {"metadata": bearer(token)}

    @contextmanager
    def errors(self) -> Iterator[None]:
        try:
            yield
        except grpc.RpcError as error:
            code, message = error.code(), error.details() or ""
            # Only its text tells gRPC's own UNAVAILABLE from the cluster's.
            if message.startswith(("failed to connect", "errors resolving")):
                cause = message.rpartition("last error: ")[2]
                message = (
                    f"cannot reach {self.address}: check that ftcoord runs there, and that both "
                    f"or neither use TLS ({cause})"
                )
            raise Error(message or code.name, code) from None
