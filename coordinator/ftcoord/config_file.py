"""Builds a `Config` from cluster.yaml, the environment and `--set`, each beating the one before.

YAML gives only the structure here. Every scalar stays text until its key says what it is, so
"2" means 2, and a revision such as 1.10 or a token such as 0123 stays as it was written.

So this walks PyYAML's nodes. Its `safe_load` reads those two as 1.1 and 83, and quotes a faulty
line, secret and all. Its `BaseLoader` keeps the text, but lets a repeated key win in silence, and
neither leaves the line numbers that the errors here name.
"""

import difflib
import os
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import yaml
from pydantic import ValidationError
from pydantic_core import ErrorDetails

from ftcluster.errors import UserError
from ftcoord.config import Config, ConflictError, ManualStage, RayConfig, Section, TlsFiles

Key = tuple[str | int, ...]  # the way to a value, such as ("stages", 0, "layers")

_SECRETS = {"cluster_token": "FT_CLUSTER_TOKEN", "api_keys": "FT_API_KEY"}
_SECTIONS: dict[str | int, type[Section]] = {
    "stages": ManualStage,
    "ray": RayConfig,
    "tls": TlsFiles,
}
_NOTHING = ("", "~", "null", "none")
_MAX_DEPTH = 4  # stages, a stage, its workers, a name


def load_config(
    path: Path | None, settings: Sequence[str] = (), model: str | None = None
) -> Config:
    """`settings` are the values of `--set`. With no file, the default is one local worker."""
    unchecked = _Unchecked()
    if path is not None:
        unchecked.read_file(path)
    for key, variable in _SECRETS.items():
        if secret := os.environ.get(variable):
            unchecked.put((key,), secret, variable)
    if model is not None:
        unchecked.put(("model",), model, "--model")
    for setting in settings:
        unchecked.read_setting(setting)
    if path is None and not unchecked.values.get("ray"):
        unchecked.values.setdefault("local_workers", 1)
    return unchecked.validate(str(path or "the command line"))


class _Unchecked:
    """Values that are not checked yet, and where each came from."""

    def __init__(self) -> None:
        self.values: dict[str, Any] = {}
        self._origins: dict[Key, str] = {}
        self._folders: dict[str | int, Path] = {}  # by key: what a relative path counts from

    def read_file(self, path: Path) -> None:
        try:
            content = path.read_bytes()  # as bytes, so that PyYAML heeds a byte-order mark
        except OSError as error:
            raise UserError(f"cannot read {path}: {error.strerror}") from None
        values = self._parse(content, (), str(path))
        if not isinstance(values, dict):
            raise UserError(f"{path} holds no keys: write one a line, starting with `model: NAME`")
        self.values = values
        self._folders = {key[-1]: path.absolute().parent for key in self._origins}

    def read_setting(self, setting: str) -> None:
        name, equals, text = setting.partition("=")
        key = tuple(name.strip().split("."))
        if not equals:
            raise UserError("--set takes KEY=VALUE, as in --set stages=2")
        if key[0] in _SECRETS:
            raise UserError(f"--set {key[0]}: others can read a flag; set {_SECRETS[key[0]]}")
        # Only lists and mappings are YAML, so `[::1]:8000` or a `#` in a path needs no quotes.
        value: object = None if text.lower() in _NOTHING else text
        if re.fullmatch(r"\s*(\[.*]|{.*})\s*", text, re.DOTALL):
            value = self._parse(text, key, "--set")
        self.put(key, value, "--set")

    def put(self, key: tuple[str, ...], value: object, origin: str) -> None:
        section = self.values
        for depth, name in enumerate(key[:-1], start=1):
            if not isinstance(section.get(name), dict):
                section[name] = {}
                self._origins[key[:depth]] = origin
            section = section[name]
        section[key[-1]] = value
        self._origins = {k: v for k, v in self._origins.items() if k[: len(key)] != key}
        self._origins[key] = origin
        for replaced in (key[-1], *(value if isinstance(value, dict) else ())):
            self._folders.pop(replaced, None)

    def validate(self, source: str) -> Config:
        # A key with no value takes its default, but for `http` it means off.
        values = {
            key: value
            for key, value in self.values.items()
            if value is not None or key == "http" or key not in Config.model_fields
        }
        try:
            return Config.model_validate(values, context=self._folders)
        except ValidationError as invalid:
            # A misspelt key comes first, because it explains a missing one.
            error = min(invalid.errors(), key=lambda e: e["type"] != "extra_forbidden")
        key, problem = _explain(error)
        while key and key not in self._origins:  # a missing key is blamed on its section
            key = key[:-1]
        raise UserError(f"{self._origins.get(key, source)}: {problem}")

    def _parse(self, text: bytes | str, root_key: Key, source: str) -> object:
        def at(mark: Any) -> str:
            return source if root_key else f"{source}, line {mark.line + 1}"

        def convert(node: yaml.Node, key: Key) -> object:
            if len(key) > _MAX_DEPTH:
                raise UserError(f"{at(node.start_mark)}: {key[0]} is nested too deeply")
            if not node.tag.startswith("tag:yaml.org"):
                raise UserError(f"{at(node.start_mark)}: put quotes around text that starts with !")
            if isinstance(node, yaml.ScalarNode):
                return None if not node.style and node.value.lower() in _NOTHING else node.value
            if isinstance(node, yaml.SequenceNode):
                self._origins |= {(*key, i): at(n.start_mark) for i, n in enumerate(node.value)}
                return [convert(item, (*key, i)) for i, item in enumerate(node.value)]
            if key and key[0] in _SECRETS:
                raise UserError(f"{at(node.start_mark)}: put quotes around {key[0]}")
            section = {}
            for key_node, value_node in node.value:
                name, place = key_node.value, at(key_node.start_mark)
                if not (isinstance(name, str) and re.fullmatch(r"[\w .-]+", name)):
                    raise UserError(f"{place}: a key must be a name, then a colon and a space")
                if name in section:
                    raise UserError(f"{place}: {name} is repeated: keep one of the two")
                self._origins[(*key, name)] = place
                section[name] = convert(value_node, (*key, name))
            return section

        # The C loader accepts tabs as YAML does, and its problems never quote the text.
        try:
            root = yaml.compose(text, yaml.CBaseLoader)
        except yaml.MarkedYAMLError as error:
            raise UserError(
                f"{at(error.problem_mark)}: not valid YAML ({error.problem}): here and just above, "
                "look for a tab, a non-breaking space, a ``` left from a copy, an open quote, "
                "or text that needs quotes"
            ) from None
        except yaml.YAMLError:
            raise UserError(f"{source} is not plain text: save it as UTF-8") from None
        return root and convert(root, root_key)


def _explain(error: ErrorDetails) -> tuple[Key, str]:
    """The key at fault, and what to tell the user."""
    key, cause = error["loc"], error.get("ctx", {}).get("error")
    if isinstance(cause, ConflictError):
        key = (cause.key,)
    name = "".join(f"[{part}]" if isinstance(part, int) else f".{part}" for part in key)[1:]
    section = _SECTIONS.get(key[0], Config)
    match error["type"]:
        case "extra_forbidden":
            valid = (section if len(key) > 1 else Config).model_fields
            nearest = difflib.get_close_matches(str(key[-1]).lower(), valid, n=1, cutoff=0)[0]
            return key, f"unknown key {name!r}; the nearest valid key is {nearest!r}"
        case "missing":
            return key, f"{name} is required"
        case "model_type":
            return key, f"{name} must have the keys {', '.join(section.model_fields)}"
        case "tuple_type":
            return key, f"{name} must be a list"
        case "path_type":
            return key, f"{name} must be a path"
        case "value_error":
            return key, f"{name}: {cause}"
    problem = error["msg"].partition(", unable")[0].partition(" ")[2]
    shown = isinstance(error["input"], str) and key[0] not in _SECRETS
    return key, f"{name} {problem}" + (f", not {error['input']!r}" if shown else "")
