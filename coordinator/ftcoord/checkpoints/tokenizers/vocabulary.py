"""The bytes of every token, which is all that a grammar needs of a tokenizer."""

from ftcluster.matching import Vocabulary
from ftcoord.checkpoints.tokenizers.base import Tokenizer


def vocabulary_of(tokenizer: Tokenizer, width: int, end_ids: frozenset[int]) -> Vocabulary:
    """`width` counts the model's logits, which may be more or fewer than the tokenizer's ids.

    Outputs are made of these same bytes, so a grammar sees the very text that a client gets.
    """
    spelled = map(tokenizer.token_bytes, range(width))
    # 0xFF is no part of UTF-8, and llguidance marks special tokens with it.
    tokens = [b"" if b"\xff" in token else token for token in spelled]
    special = frozenset(special_tokens(tokenizer, width, end_ids).values()) | end_ids
    return Vocabulary(tokens, special, end_ids)


def special_tokens(tokenizer: Tokenizer, width: int, end_ids: frozenset[int]) -> dict[str, int]:
    """By their spelling, the tokens that match no text in a grammar."""
    ids = [token for token in (*tokenizer._special, *end_ids) if token < width]
    spellings = {tokenizer.token_bytes(token).decode(errors="replace"): token for token in ids}
    return {spelling: token for spelling, token in spellings.items() if spelling}
