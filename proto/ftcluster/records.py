"""The base of the records that describe a model, and travel to the workers as JSON."""

from typing import Any, Literal, Self

from pydantic import BaseModel, ConfigDict

Dtype = Literal["float32", "bfloat16", "float16"]

DTYPE_BYTES: dict[Dtype, int] = {"float32": 4, "bfloat16": 2, "float16": 2}


class Frozen(BaseModel):
    model_config = ConfigDict(frozen=True, extra="forbid")

    def replace(self, **changes: Any) -> Self:
        return self.model_copy(update=changes)
