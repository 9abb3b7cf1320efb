"""Text files, however an editor saved them."""

from pathlib import Path

import webencodings

from ftcluster.errors import UserError


def read_text(path: Path, errors: str = "strict") -> str:
    return decode_text(path.read_bytes(), path, errors)


def decode_text(data: bytes, path: Path, errors: str = "strict") -> str:
    """UTF-8, or the UTF-16 that a byte order mark announces. Every line ends in a line feed."""
    try:
        text, _ = webencodings.decode(data, "utf-8", errors)
    except UnicodeDecodeError as error:
        raise UserError(f"{path} is not valid text ({error}); save it as UTF-8") from None
    return str(text).replace("\r\n", "\n").replace("\r", "\n")
