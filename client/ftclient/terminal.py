"""Text from a model or a worker must not be able to drive the terminal that shows it."""

_ESCAPED = {code: f"\\x{code:02x}" for code in (*range(0x20), *range(0x7F, 0xA0))}
_ESCAPED_IN_PROSE = _ESCAPED | {ord("\n"): "\n", ord("\t"): "\t", ord("\r"): ""}


def plain_line(text: str) -> str:
    return text.translate(_ESCAPED)


def plain_prose(text: str) -> str:
    return text.translate(_ESCAPED_IN_PROSE)


def valid_text(text: str) -> str:
    """Python keeps undecodable bytes from the shell as surrogates, which protobuf refuses."""
    return text.encode(errors="surrogateescape").decode(errors="replace")
