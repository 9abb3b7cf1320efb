"""The two kinds of tokenizer that a library runs: `tokenizers`' own, and those in Python."""

from collections.abc import Iterable, Mapping
from typing import Any

import tokenizers

from ftcoord.checkpoints.tokenizers.base import Tokenizer
from ftcoord.checkpoints.tokenizers.chat import ChatTemplate


class FastTokenizer(Tokenizer):
    def __init__(
        self,
        backend: tokenizers.Tokenizer,
        end_ids: Iterable[int],
        template: ChatTemplate | None,
        roles: Mapping[str, str],
        size: int = 0,
    ) -> None:
        """`size` is needed only where the ids have gaps."""
        self._backend = backend
        backend.no_truncation()  # a file may carry these two over from training
        backend.no_padding()
        added = backend.get_added_tokens_decoder()
        special = {number: token.content for number, token in added.items() if token.special}
        size = max(size, backend.get_vocab_size(), max(added, default=0) + 1)
        super().__init__(size, special, end_ids, template, roles)

    def _encode(self, text: str, add_special_tokens: bool) -> list[int]:
        # Unlike `encode`, this releases the GIL.
        [encoding] = self._backend.encode_batch_fast([text], add_special_tokens=add_special_tokens)
        return list(encoding.ids)

    def _text(self, ids: list[int]) -> str:
        return str(self._backend.decode(ids, skip_special_tokens=False))

    def _piece(self, token: int) -> str:
        return self._backend.id_to_token(token) or ""


class PythonTokenizer(Tokenizer):
    """A transformers tokenizer that is written in Python, as a checkpoint's own code often is."""

    def __init__(self, backend: Any, end_ids: Iterable[int], template: ChatTemplate | None) -> None:
        self._backend = backend
        special = {n: t.content for n, t in backend.added_tokens_decoder.items() if t.special}
        super().__init__(len(backend), special, end_ids, template, backend.special_tokens_map)

    def _encode(self, text: str, add_special_tokens: bool) -> list[int]:
        # Not `encode`: it calls padding methods, whose older signatures such code often overrides.
        ids = self._backend.convert_tokens_to_ids(self._backend.tokenize(text))
        return list(
            self._backend.build_inputs_with_special_tokens(ids) if add_special_tokens else ids
        )

    def _text(self, ids: list[int]) -> str:
        try:
            return str(self._backend.decode(ids, clean_up_tokenization_spaces=False))
        except Exception:  # such code may fail on part of a character, or on a gap in its ids
            return "\N{REPLACEMENT CHARACTER}"

    def _piece(self, token: int) -> str | bytes:
        try:
            piece = self._backend.convert_ids_to_tokens(token)
        except Exception:
            return ""
        return piece if isinstance(piece, str | bytes) else ""
