"""The unit in which the KV cache is handed out."""

# Token positions in one block.
BLOCK_TOKENS = 16


def blocks_for(tokens: int) -> int:
    return -(-tokens // BLOCK_TOKENS)
