"""What every tokenizer shares: the way from ids to text, and the chat template.

Text is made from each token's bytes, which are worked out once. So a step costs the same however
long the output is, and a streamed text always equals the whole one.
"""

from __future__ import annotations

import codecs
import re
from abc import ABC, abstractmethod
from collections.abc import Container, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

from ftcluster.errors import UserError
from ftcoord.checkpoints.outages import HubDown
from ftcoord.checkpoints.tokenizers.chat import ChatTemplate, Message, Tools
from ftcoord.errors import InvalidArgument

# Special tokens that stay in any text, for clients that find calls and reasoning themselves.
_MARKER = re.compile(r"tool_call|think|python_tag|\[ARGS\]", re.IGNORECASE)
_BYTE_PIECE = re.compile(r"<0x([0-9A-F]{2})>")
_LOOKBACK = 8  # tokens: enough to find the start of an unfinished character

# Byte-level BPE writes printable bytes as themselves, and the rest as the characters from U+0100.
_PRINTABLE = [*range(0x21, 0x7F), *range(0xA1, 0xAD), *range(0xAE, 0x100)]
_BYTE_OF = {chr(byte): byte for byte in _PRINTABLE} | {
    chr(0x100 + n): byte for n, byte in enumerate(sorted(set(range(256)) - set(_PRINTABLE)))
}


@contextmanager
def explained(source: str) -> Iterator[None]:
    """For loading a tokenizer. Neither the libraries nor a checkpoint's code have error types."""
    try:
        yield
    except (UserError, HubDown):
        raise
    except ImportError as error:
        cause = " ".join(str(error).split())  # from transformers, it names the command
        if isinstance(error, ModuleNotFoundError) and error.name:
            cause += f". Run `pip install {error.name.partition('.')[0]}`"
        raise UserError(
            f"the tokenizer of {source} cannot import what it needs on the coordinator: {cause}"
        ) from None
    except Exception as error:
        cause = " ".join(str(error).split())[:300]
        raise UserError(
            f"cannot load the tokenizer of {source} ({type(error).__name__}: {cause}); "
            "check that its files are whole, or set `tokenizer` to another source"
        ) from None


class Tokenizer(ABC):
    """Safe to use from several threads at once."""

    def __init__(
        self,
        size: int,
        special: Mapping[int, str],
        end_ids: Iterable[int],
        template: ChatTemplate | None = None,
        roles: Mapping[str, str] = {},
    ) -> None:
        """`roles` has the special tokens that a template knows by name, such as `bos_token`."""
        self._roles = roles
        self.size, self.end_ids = size, frozenset(end_ids)
        self._special, self._template = special, template
        self._hidden = {token for token, text in special.items() if not _MARKER.search(text)}
        self._special_ids = {text: token for token, text in special.items()}
        self._bytes: dict[int, bytes] = {}
        self._anchor = self._encode("a", add_special_tokens=False)
        self._anchor_length = len(self._text(self._anchor))

    @abstractmethod
    def _encode(self, text: str, add_special_tokens: bool) -> list[int]: ...

    @abstractmethod
    def _text(self, ids: list[int]) -> str:
        """The library's own decoding of a few ordinary tokens."""

    @abstractmethod
    def _piece(self, token: int) -> str | bytes:
        """How the vocabulary spells a token."""

    @property
    def can_chat(self) -> bool:
        return self._template is not None

    @property
    def template_source(self) -> str:
        return self._template.source if self._template else ""

    def use_template(self, source: str) -> None:
        """Render chats with another template, before the first is rendered."""
        self._template = ChatTemplate({"default": source}, self._roles)

    def encode(self, text: str, add_special_tokens: bool = True) -> list[int]:
        try:
            text.encode()
        except UnicodeEncodeError:
            raise InvalidArgument("the text holds a lone surrogate; send valid Unicode") from None
        return self._encode(text, add_special_tokens)

    def encode_chat(
        self,
        messages: list[Message],
        tools: Tools = None,
        variables: Mapping[str, Any] = {},
        continuing: bool = False,
    ) -> list[int]:
        """The prompt for the assistant's next message, or for `continuing` the last one."""
        text = self.render_chat(messages, tools, variables, continuing)
        return self.encode(text, add_special_tokens=False)

    def render_chat(
        self,
        messages: list[Message],
        tools: Tools = None,
        variables: Mapping[str, Any] = {},
        continuing: bool = False,
    ) -> str:
        """The same prompt as text."""
        if self._template is None:
            raise InvalidArgument("this model has no chat template; send a plain prompt instead")
        return self._template.render(messages, tools, variables, continuing)

    def special_ids(self, texts: Iterable[str]) -> set[int]:
        """The ids of those texts that are special tokens."""
        return {self._special_ids[text] for text in texts if text in self._special_ids}

    def decode(self, ids: Iterable[int], skip_special_tokens: bool = True) -> str:
        stream = TextStream(self, (), self._hidden if skip_special_tokens else ())
        return "".join(map(stream.step, ids)) + stream.flush()

    def detokenizer(
        self, preceding_ids: Sequence[int], shown: frozenset[int] = frozenset()
    ) -> TextStream:
        """Special tokens are left out of the text, except for those that are `shown`."""
        return TextStream(self, preceding_ids, self._hidden - shown if shown else self._hidden)

    def is_hidden(self, token: int) -> bool:
        return token in self._hidden

    def token_bytes(self, token: int, opens_text: bool = False) -> bytes:
        """What a token adds to a text. It is empty for an id that the tokenizer lacks.

        A token that opens a text loses the space that SentencePiece puts there.
        """
        if not 0 <= token < self.size:
            return b""
        if token in self._special:
            return self._special[token].encode()
        if opens_text:
            return self._exact(token, self._text([token]))
        if token not in self._bytes:
            text = self._text([*self._anchor, token])[self._anchor_length :]
            self._bytes[token] = self._exact(token, text)
        return self._bytes[token]

    def _exact(self, token: int, text: str) -> bytes:
        """A token's bytes. Where they are part of a character, only its spelling has them."""
        if "\N{REPLACEMENT CHARACTER}" in text:
            if isinstance(piece := self._piece(token), bytes):
                return piece
            if byte := _BYTE_PIECE.fullmatch(piece):
                return bytes.fromhex(byte[1])
            if all(character in _BYTE_OF for character in piece):
                return bytes(_BYTE_OF[character] for character in piece)
        return text.encode(errors="replace")


class TextStream:
    """Turns one output's tokens into text, in whole characters."""

    def __init__(
        self, tokenizer: Tokenizer, preceding: Sequence[int], hidden: Container[int]
    ) -> None:
        self._tokenizer, self._hidden = tokenizer, hidden
        self._utf8 = codecs.getincrementaldecoder("utf-8")(errors="replace")
        self._opens_text = len(preceding) <= _LOOKBACK
        for token in preceding[-_LOOKBACK:]:
            self.step(token)

    def __copy__(self) -> TextStream:
        twin = TextStream(self._tokenizer, (), self._hidden)
        twin._utf8.setstate(self._utf8.getstate())
        twin._opens_text = self._opens_text
        return twin

    def step(self, token: int) -> str:
        tokenizer = self._tokenizer
        if token >= tokenizer.size or token in self._hidden:
            return ""
        data = tokenizer.token_bytes(token, self._opens_text)
        self._opens_text = False
        return self._utf8.decode(data)

    def flush(self) -> str:
        return self._utf8.decode(b"", final=True)
