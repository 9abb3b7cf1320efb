"""FasterTransformer's four Triton models, on gRPC and HTTP."""

from ftcoord.api.triton.rpc import add_service
from ftcoord.api.triton.web import routes

__all__ = ["add_service", "routes"]
