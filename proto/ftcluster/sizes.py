"""Amounts of memory, as people write them."""

from pydantic import ByteSize, TypeAdapter, ValidationError

from ftcluster.errors import UserError


def parse_bytes(text: str) -> int:
    try:
        return int(TypeAdapter(ByteSize).validate_python(text))
    except ValidationError:
        raise UserError(f"{text!r} is not an amount of memory: write it as in 8GiB") from None


def format_bytes(size: int) -> str:
    return ByteSize(size).human_readable(separator=" ")
