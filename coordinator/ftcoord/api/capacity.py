"""How many connections and calls the clients' ports take, given the files that can be open."""

from typing import NamedTuple

from ftcluster.errors import UserError
from ftcoord.config import Config

WANTED_FILES = 1 << 16

_LEAST_FILES = 256
_USUAL_CLIENTS = 4096


class Capacity(NamedTuple):
    http_connections: int
    grpc_connections: int
    grpc_calls: int

    @classmethod
    def of(cls, config: Config, files: int) -> "Capacity":
        """At least a quarter of the files are left to workers, weights and the process itself."""
        if files < _LEAST_FILES:
            raise UserError(
                f"this process may open only {files} files: raise `ulimit -n` to {WANTED_FILES}"
            )
        clients = max(_USUAL_CLIENTS, 2 * (config.max_running + config.max_queued))
        return cls(
            http_connections=min(files // 2, clients),
            grpc_connections=min(files // 4, clients),
            grpc_calls=clients,
        )

    # Calls never fill all the connections, so there is always one on which to send a refusal.
    @property
    def http_calls(self) -> int:
        return self.http_connections * 7 // 8

    @property
    def probes(self) -> int:
        return self.http_connections // 16
