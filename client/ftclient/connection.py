"""What the two clients share: where the cluster is, the secrets, and the errors."""

import os
from pathlib import Path

import grpc

from ftclient.lookout import Lookout
from ftcluster.errors import UserError
from ftcluster.network import Address, open_channel
from ftcluster.security import Tls, bearer

DEFAULT_ADDRESS = "127.0.0.1:8001"

Metadata = tuple[tuple[str, str], ...]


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
        listed = address or os.environ.get("FT_ADDRESS") or DEFAULT_ADDRESS
        self.addresses = Address.parse_list(listed)
        self.tls = Tls(ca=Path(tls_ca)) if tls_ca else None
        self.metadata = bearer(api_key or os.environ.get("FT_API_KEY"))
        self.timeout_s = timeout_s
        # Each connects when it is first used.
        self.channels = {each: open_channel(each, self.tls) for each in self.addresses}
        self.lookout = Lookout(self.channels)

    def error(self, code: grpc.StatusCode, details: str) -> Error:
        # Only its text tells gRPC's own UNAVAILABLE from the cluster's.
        if details.startswith(("failed to connect", "errors resolving")):
            addresses = " or ".join(map(str, self.addresses))
            cause = details.rpartition("last error: ")[2]
            details = (
                f"cannot reach {addresses}: check that ftcoord runs there, and that both "
                f"or neither use TLS ({cause})"
            )
        return Error(details or code.name, code)

    def close(self) -> None:
        self.lookout.close()
        for channel in self.channels.values():
            channel.close()


def as_operator(cluster_token: str | None) -> Metadata:
    return bearer(cluster_token or os.environ.get("FT_CLUSTER_TOKEN"))
