"""Finds a folder's chat template, among the places where transformers has kept one."""

import json
from collections.abc import Mapping
from pathlib import Path

from jinja2 import TemplateSyntaxError

from ftcluster.errors import UserError
from ftcluster.text import read_text
from ftcoord.checkpoints.repository import Repository
from ftcoord.checkpoints.settings import Settings
from ftcoord.checkpoints.tokenizers.base import Tokenizer
from ftcoord.checkpoints.tokenizers.chat import ChatTemplate
from ftcoord.errors import InvalidArgument

TEMPLATE_FILES = {
    "default": "chat_template.jinja",
    "tool_use": "additional_chat_templates/tool_use.jinja",
}
_QUESTION = "Is this in the prompt?"


def find_template(
    repository: Repository, config: Settings, roles: Mapping[str, str]
) -> ChatTemplate | None:
    """Files replace all that the config has. The last resort is a multimodal processor's file."""
    paths = {variant: repository.folder / name for variant, name in TEMPLATE_FILES.items()}
    variants = {variant: read_text(path) for variant, path in paths.items() if path.exists()}
    if "default" not in variants:
        listed = _variants(config) or _variants(repository.settings("chat_template.json"))
        variants = listed | variants
    return ChatTemplate(variants, roles) if "default" in variants else None


def replace_template(tokenizer: Tokenizer | None, path: Path) -> None:
    """Use the operator's template: a file of Jinja, or one of transformers' JSON files."""
    if tokenizer is None:
        raise UserError(
            "`chat_template` needs a tokenizer, and the model has none: set `tokenizer`"
        )
    try:
        source = read_text(path)
        if path.suffix.lower() == ".json":
            source = _variants(Settings(json.loads(source), str(path)))["default"]
        tokenizer.use_template(source)
        sample = tokenizer.render_chat([{"role": "user", "content": _QUESTION}])
    except OSError as error:
        problem = f"cannot be read ({error.strerror})"
    except TemplateSyntaxError as error:
        problem = f"is not a Jinja template (line {error.lineno}: {error.message})"
    except (ValueError, KeyError, TypeError, AttributeError):
        problem = "is not a JSON object with a template under the key chat_template"
    except InvalidArgument as error:
        problem = f"fails on a simple question ({error})"
    else:
        if _QUESTION in sample:
            return
        problem = "leaves the messages out of the prompt"
    raise UserError(f"`chat_template` names {path}, which {problem}")


def _variants(settings: Settings) -> dict[str, str]:
    listed = settings.values.get("chat_template") or {}
    if isinstance(listed, str):
        return {"default": listed}
    if isinstance(listed, list):
        return {variant["name"]: variant["template"] for variant in listed}
    return dict(listed)
