"""OpenAI's models, completions and chat completions."""

from ftcoord.api.openai.endpoints import routes

__all__ = ["routes"]
