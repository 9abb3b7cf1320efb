"""Finds a folder's chat template, among the places where transformers has kept one."""

from collections.abc import Mapping

from ftcoord.checkpoints.repository import Repository
from ftcoord.checkpoints.settings import Settings
from ftcoord.checkpoints.text import read_text
from ftcoord.checkpoints.tokenizers.chat import ChatTemplate

TEMPLATE_FILES = {
    "default": "chat_template.jinja",
    "tool_use": "additional_chat_templates/tool_use.jinja",
}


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


def _variants(settings: Settings) -> dict[str, str]:
    listed = settings.values.get("chat_template") or {}
    if isinstance(listed, str):
        return {"default": listed}
    if isinstance(listed, list):
        return {variant["name"]: variant["template"] for variant in listed}
    return dict(listed)
