"""The tokenizers of ChatGLM-6B, ChatGLM2 and ChatGLM3, written over SentencePiece.

The code that ships with these models no longer runs under transformers, and is never loaded.
"""

from __future__ import annotations

import json
import re
from abc import abstractmethod
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any, NamedTuple

from sentencepiece import SentencePieceProcessor

from ftcluster.errors import UserError
from ftcoord.checkpoints.families.chatglm import named_generation
from ftcoord.checkpoints.repository import Repository
from ftcoord.checkpoints.settings import Settings
from ftcoord.checkpoints.tokenizers.base import Tokenizer
from ftcoord.checkpoints.tokenizers.chat import Message, Tools
from ftcoord.errors import InvalidArgument


def load(repository: Repository, config: Settings) -> Tokenizer | None:
    """The repository's tokenizer, if it is one of these three."""
    if config.values.get("tokenizer_class") != "ChatGLMTokenizer":
        return None
    if "ice_text.model" in repository.names:
        [path] = repository.fetch(["ice_text.model"])
        return ChatGlm1(_read(path), config.get("num_image_tokens", int, 20_000))
    [path] = repository.fetch(["tokenizer.model"])
    is_second = named_generation(config, repository.settings("config.json")) == 2
    return ChatGlm2(_read(path)) if is_second else ChatGlm3(_read(path))


def _read(path: Path) -> SentencePieceProcessor:
    return SentencePieceProcessor(model_proto=path.read_bytes())


class Stretch(NamedTuple):
    """A part of a prompt that is encoded by itself. Only ChatGLM3 has more than the text."""

    role: str = ""
    metadata: str = ""  # a line, which names the tool in a call and is blank otherwise
    text: str = ""


class _SentencePiece(Tokenizer):
    """Token id = piece id + `offset`.

    The special tokens are the file's own, the pieces named in `marks`, and the `appended` ones,
    which follow the last piece.
    """

    def __init__(
        self,
        pieces: SentencePieceProcessor,
        *,
        ends: Iterable[str],
        marks: Iterable[str] = (),
        appended: Iterable[str] = (),
        offset: int = 0,
    ) -> None:
        self._pieces, self._offset = pieces, offset
        control = (n for n in range(len(pieces)) if pieces.is_control(n) or pieces.is_unknown(n))
        special = {offset + n: pieces.id_to_piece(n) for n in control}
        special |= dict(enumerate(appended, offset + len(pieces)))
        special |= {offset + pieces.piece_to_id(name): name for name in marks}
        self._ids: Mapping[str, int] = {name: token for token, name in special.items()}
        size = max(offset + len(pieces), max(special) + 1)
        super().__init__(size, special, [self._ids[name] for name in ends])

    @property
    def can_chat(self) -> bool:
        return True

    def use_template(self, source: str) -> None:
        raise UserError("ChatGLM's chat format is built in, so remove `chat_template`")

    def encode_chat(
        self,
        messages: list[Message],
        tools: Tools = None,
        variables: Mapping[str, Any] = {},
        continuing: bool = False,
    ) -> list[int]:
        return self._encode_chat(self._stretches(messages, tools, continuing))

    def render_chat(
        self,
        messages: list[Message],
        tools: Tools = None,
        variables: Mapping[str, Any] = {},
        continuing: bool = False,
    ) -> str:
        return "".join(map("".join, self._stretches(messages, tools, continuing)))

    @abstractmethod
    def _stretches(self, messages: list[Message], tools: Tools, continuing: bool) -> list[Stretch]:
        """The prompt of a chat."""

    def _encode_chat(self, stretches: list[Stretch]) -> list[int]:
        return self.encode(stretches[0].text)

    def _plain(self, text: str) -> list[int]:
        return [self._offset + piece for piece in self._pieces.encode(text)]

    def _text(self, ids: list[int]) -> str:
        return str(self._pieces.decode([t - self._offset for t in ids if t >= self._offset]))

    def _piece(self, token: int) -> str:
        return str(self._pieces.id_to_piece(token - self._offset))


class ChatGlm1(_SentencePiece):
    _LITERAL = re.compile(r"(<sop>|<eop>|<unk>|<pad>|\[MASK\])")
    _BLANK = re.compile(r"<\|blank_(\d\d?)\|>")

    def __init__(self, pieces: SentencePieceProcessor, image_tokens: int) -> None:
        marks = "<pad>", "[MASK]", "[gMASK]", "<sop>", "<eop>"
        super().__init__(pieces, ends=["<eop>"], marks=marks, offset=image_tokens)

    def _encode(self, text: str, add_special_tokens: bool) -> list[int]:
        ids = []
        parts = self._LITERAL.split(text)  # stretches of text, with a literal between each two
        for index, part in enumerate(parts):
            if index % 2:
                ids.append(self._ids[part])
                continue
            part = part.lstrip() if index > 0 else part
            part = part.rstrip() if index < len(parts) - 1 else part
            part = part.replace("\n", "<n>").replace("\t", "<|tab|>")
            ids += self._plain(re.sub(" {2,80}", lambda run: f"<|blank_{len(run[0])}|>", part))
        return [*ids, self._ids["[gMASK]"], self._ids["<sop>"]] if add_special_tokens else ids

    def _text(self, ids: list[int]) -> str:
        text = super()._text(ids).replace("<n>", "\n").replace("<|tab|>", "\t")
        return self._BLANK.sub(lambda blank: " " * int(blank[1]), text)

    def _stretches(self, messages: list[Message], tools: Tools, continuing: bool) -> list[Stretch]:
        turns = _turns(messages, tools)
        return [Stretch(text=turns[0] if len(turns) == 1 else _rounds(turns, first=0, gap="\n"))]


class ChatGlm2(_SentencePiece):
    _APPENDED: tuple[str, ...] = ("[MASK]", "[gMASK]", "[sMASK]", "sop", "eop")
    _ENDS: tuple[str, ...] = ("</s>",)

    def __init__(self, pieces: SentencePieceProcessor) -> None:
        super().__init__(pieces, ends=self._ENDS, appended=self._APPENDED)

    def _encode(self, text: str, add_special_tokens: bool) -> list[int]:
        opening = [self._ids["[gMASK]"], self._ids["sop"]] if add_special_tokens else []
        return opening + self._plain(text)

    def _stretches(self, messages: list[Message], tools: Tools, continuing: bool) -> list[Stretch]:
        return [Stretch(text=_rounds(_turns(messages, tools), first=1, gap="\n\n"))]


class ChatGlm3(ChatGlm2):
    _ROLES: Mapping[str, str] = {
        "system": "<|system|>",
        "user": "<|user|>",
        "assistant": "<|assistant|>",
        "tool": "<|observation|>",
    }
    _APPENDED = (*ChatGlm2._APPENDED, *_ROLES.values())
    _ENDS = ("</s>", "<|user|>", "<|observation|>")

    def _stretches(self, messages: list[Message], tools: Tools, continuing: bool) -> list[Stretch]:
        if tools and not (messages and messages[0].get("role") == "system"):
            messages = [{"role": "system", "content": "You can use these tools:"}, *messages]
        stretches = []
        for index, message in enumerate(messages):
            if (role := self._ROLES.get(message.get("role", ""))) is None:
                raise InvalidArgument(f"this model's roles are {', '.join(self._ROLES)}")
            content = _content(message)
            if tools and index == 0:
                functions = [tool.get("function", tool) for tool in tools]
                content += "\n" + json.dumps(functions, indent=4, ensure_ascii=False)
            calls = [call["function"] for call in message.get("tool_calls", ())]
            if content or not calls:
                stretches.append(Stretch(role, "\n", content))
            stretches += [Stretch(role, call["name"] + "\n", _as_python(call)) for call in calls]
        return stretches if continuing else [*stretches, Stretch(self._ROLES["assistant"])]

    def _encode_chat(self, stretches: list[Stretch]) -> list[int]:
        ids = self.encode("")
        for role, metadata, text in stretches:
            ids += [self._ids[role], *self._plain(metadata), *self.encode(text, False)]
        return ids


def _as_python(call: Mapping[str, Any]) -> str:
    arguments = ", ".join(f"{key}={value!r}" for key, value in call["arguments"].items())
    return f"```python\ntool_call({arguments})\n```"


def _content(message: Message) -> str:
    if not isinstance(content := message.get("content") or "", str):
        raise InvalidArgument("a message's content must be text")
    return content


def _turns(messages: list[Message], tools: Tools) -> list[str]:
    """Questions and answers in turn, for a model that knows no other role."""
    if tools:
        raise InvalidArgument("this model cannot use tools")
    roles = [message.get("role") for message in messages]
    if roles != ["user", "assistant"] * (len(roles) // 2) + ["user"]:
        raise InvalidArgument(
            "this model has no system role: alternate user and assistant, and end with user"
        )
    return [_content(message) for message in messages]


def _rounds(turns: list[str], first: int, gap: str) -> str:
    colon = "\N{FULLWIDTH COLON}"
    pairs = zip(turns[::2], [*turns[1::2], ""], strict=True)
    return gap.join(
        f"[Round {number}]{gap}问{colon}{question}{gap}答{colon}{answer}"
        for number, (question, answer) in enumerate(pairs, first)
    )
