"""The inputs and outputs of the four models, as FasterTransformer's sample configs declare them."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from ftcoord.api import limits
from ftcoord.api.triton.tensors import DTYPES, Array, Tensors, WireTensor
from ftcoord.errors import InvalidArgument, NotFound

VERSION = "1"
_PLATFORM = "ftcluster"


class Port(NamedTuple):
    datatype: str
    dims: tuple[int, ...] = (1,)  # after the batch axis; -1 is any size
    optional: bool = False

    def check(self, name: str, array: Array) -> Array:
        """Operators edited the sample configs, so any width of integer or float will do."""
        dtype = DTYPES[self.datatype]
        if array.dtype.kind.replace("u", "i") != dtype.kind.replace("u", "i"):
            raise InvalidArgument(f"input {name!r} must have the datatype {self.datatype}")
        if dtype.kind in "ui" and array.dtype != dtype:
            given, array = array, array.astype(dtype)
            if np.any(given != array):
                raise InvalidArgument(f"input {name!r} is out of range for {self.datatype}")
        if self.dims == (1,) and array.ndim in (1, 2):  # one value a row, read from column 0
            array = array[:, np.newaxis] if array.ndim == 1 else array[:, :1]
        shape = [-1, *self.dims]
        if array.ndim != len(shape) or any(
            wanted not in (-1, size) for wanted, size in zip(shape, array.shape, strict=True)
        ):
            raise InvalidArgument(f"input {name!r} has shape {list(array.shape)}, not {shape}")
        return array


@dataclass(frozen=True)
class Signature:
    name: str
    inputs: Mapping[str, Port]
    outputs: Mapping[str, Port]

    def check_inputs(self, sent: Iterable[WireTensor]) -> Tensors:
        inputs: Tensors = {}
        for tensor in sent:
            name = tensor.name
            if name in _UNSUPPORTED:
                raise InvalidArgument(f"input {name!r}: {_UNSUPPORTED[name]} are not supported")
            if name not in self.inputs:
                raise InvalidArgument(f"model {self.name!r} has no input {name!r}")
            if name in inputs:
                raise InvalidArgument(f"input {name!r} is repeated")
            inputs[name] = self.inputs[name].check(name, tensor.decode())

        required = [name for name, port in self.inputs.items() if not port.optional]
        if missing := [name for name in required if name not in inputs]:
            raise InvalidArgument(f"model {self.name!r} needs the input {missing[0]!r}")
        first, rows = required[0], len(inputs[required[0]])
        if not 1 <= rows <= limits.MAX_PROMPTS:
            raise InvalidArgument(f"input {first!r} must have 1 to {limits.MAX_PROMPTS} rows")
        for name, array in inputs.items():
            if len(array) != rows:
                raise InvalidArgument(f"input {name!r} has {len(array)} rows, {first!r} has {rows}")
            if name in _NEUTRAL and np.any(array != _NEUTRAL[name]):
                raise InvalidArgument(f"input {name!r} is supported only as {_NEUTRAL[name]}")
            if name in _SOFT_PROMPT and "request_prompt_type" not in inputs:
                raise InvalidArgument(f"input {name!r}: soft prompts are not supported")
        return inputs

    def check_outputs(self, wanted: Sequence[str]) -> None:
        for name in wanted:
            if name not in self.outputs:
                known = ", ".join(self.outputs)
                raise InvalidArgument(f"model {self.name!r} has no output {name!r}, only {known}")

    def metadata(self) -> dict[str, Any]:
        def listed(ports: Mapping[str, Port]) -> list[dict[str, Any]]:
            return [
                {"name": name, "datatype": port.datatype, "shape": [-1, *port.dims]}
                for name, port in ports.items()
            ]

        return {
            "name": self.name,
            "versions": [VERSION],
            "platform": _PLATFORM,
            "inputs": listed(self.inputs),
            "outputs": listed(self.outputs),
        }

    def config(self) -> dict[str, Any]:
        def declared(name: str, port: Port) -> dict[str, Any]:
            data_type = "TYPE_" + port.datatype.replace("BYTES", "STRING")
            return {"name": name, "data_type": data_type, "dims": list(port.dims)}

        return {
            "name": self.name,
            "platform": _PLATFORM,
            "max_batch_size": limits.MAX_PROMPTS,
            "input": [declared(n, p) | {"optional": p.optional} for n, p in self.inputs.items()],
            "output": [declared(n, p) for n, p in self.outputs.items()],
        }


_UNSUPPORTED = {
    "prompt_learning_task_name_ids": "learned prompts",
    "session_len": "sessions",
    "memory_len": "sessions",
}

# Not supported either, but clients habitually send them with the value that turns them off.
_NEUTRAL = {
    "beam_search_diversity_rate": 0,
    "top_p_decay": 1,
    "is_return_context_embeddings": False,
    "request_prompt_type": 0,
}

# These act only through request_prompt_type, and a client that leaves that out expects them to act.
_SOFT_PROMPT = {
    "request_prompt_embedding": Port("FP16", (-1, -1), optional=True),
    "request_prompt_lengths": Port("UINT32", optional=True),
}

_SETTINGS = _SOFT_PROMPT | {
    name: Port(datatype, optional=True)
    for name, datatype in {
        "runtime_top_k": "UINT32",
        "runtime_top_p": "FP32",
        "temperature": "FP32",
        "repetition_penalty": "FP32",
        "presence_penalty": "FP32",
        "random_seed": "UINT64",
        "min_length": "UINT32",
        "beam_width": "UINT32",
        "len_penalty": "FP32",
        "start_id": "UINT32",
        "end_id": "UINT32",
        "is_return_log_probs": "BOOL",
        "beam_search_diversity_rate": "FP32",
        "is_return_context_embeddings": "BOOL",
        "request_prompt_type": "UINT32",
        "top_p_decay": "FP32",
        "top_p_min": "FP32",  # these two act only through top_p_decay
        "top_p_reset_ids": "UINT32",
    }.items()
}

_MEASURES = {
    "sequence_length": Port("UINT32", (-1,)),
    "response_input_lengths": Port("INT32", (-1,)),
    "cum_log_probs": Port("FP32", (-1,)),
    "output_log_probs": Port("FP32", (-1, -1)),
}

_TEXT, _COUNT = Port("BYTES"), Port("UINT32")
_WORDS_AS_TEXT, _WORDS_AS_IDS = Port("BYTES", optional=True), Port("INT32", (2, -1), optional=True)

SIGNATURES = {
    signature.name: signature
    for signature in (
        Signature(
            "fastertransformer",
            inputs={
                "input_ids": Port("UINT32", (-1,)),
                "input_lengths": _COUNT,
                "request_output_len": _COUNT,
                "bad_words_list": _WORDS_AS_IDS,
                "stop_words_list": _WORDS_AS_IDS,
                **_SETTINGS,
            },
            outputs={"output_ids": Port("UINT32", (-1, -1)), **_MEASURES},
        ),
        Signature(
            "ensemble",
            inputs={
                "INPUT_0": _TEXT,
                "INPUT_1": _COUNT,
                "INPUT_2": _WORDS_AS_TEXT,
                "INPUT_3": _WORDS_AS_TEXT,
                **_SETTINGS,
            },
            outputs={"OUTPUT_0": Port("BYTES", ()), **_MEASURES},
        ),
        Signature(
            "preprocessing",
            inputs={
                "QUERY": _TEXT,
                "REQUEST_OUTPUT_LEN": _COUNT,
                "BAD_WORDS_DICT": _WORDS_AS_TEXT,
                "STOP_WORDS_DICT": _WORDS_AS_TEXT,
            },
            outputs={
                "INPUT_ID": Port("UINT32", (-1,)),
                "REQUEST_INPUT_LEN": _COUNT,
                "REQUEST_OUTPUT_LEN": _COUNT,
                "BAD_WORDS_IDS": _WORDS_AS_IDS,
                "STOP_WORDS_IDS": _WORDS_AS_IDS,
            },
        ),
        Signature(
            "postprocessing",
            inputs={"TOKENS_BATCH": Port("UINT32", (-1, -1))},
            outputs={"OUTPUT": Port("BYTES", ())},
        ),
    )
}


def find(name: str, version: str = "") -> Signature:
    if name not in SIGNATURES:
        raise NotFound(f"unknown model {name!r}: the models are {', '.join(SIGNATURES)}")
    if version not in ("", VERSION):
        raise NotFound(f"model {name!r} has no version {version!r}, only {VERSION}")
    return SIGNATURES[name]


def check_output_parameters(output: str, parameters: Iterable[str]) -> None:
    """Classification and shared memory would each change what the client gets."""
    for parameter in parameters:
        if parameter != "binary_data":
            raise InvalidArgument(f"output {output!r}: {parameter!r} is not supported")
