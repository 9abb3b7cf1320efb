"""Connections between workers: plain TCP or TLS to one port, under the cluster token.

A `Dialer` opens a `Connection` of some kind, and the peer's `Port` hands it to that kind's handler.
They are not gRPC streams, because those copy a payload twice on each side and pass each message
through two more threads: a small step took seven times as long, and a large one twice as long.
"""

from ftworker.links.connection import Connection, Message
from ftworker.links.dialer import Dialer
from ftworker.links.port import Port

__all__ = ["Connection", "Dialer", "Message", "Port"]
