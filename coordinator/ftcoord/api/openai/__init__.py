"""OpenAI's models, completions and chat completions."""

from ftcoord.api.openai.endpoints import routes
from ftcoord.api.openai.errors import error_body

__all__ = ["error_body", "routes"]
