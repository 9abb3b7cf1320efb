"""Turns each row of the model `fastertransformer`'s inputs into RequestParams.

Every setting is given, with FasterTransformer's default, so generation_config.json has no say.
"""

from typing import Any

from ftcoord.api.params import RequestParams
from ftcoord.api.triton import word_lists
from ftcoord.api.triton.tensors import Tensors
from ftcoord.errors import InvalidArgument

_MAX_TOP_K = 1024

# What the fields of RequestParams are called here.
_NAMES = {
    "request_id": "id",
    "prompt": "input_ids",
    "max_new_tokens": "request_output_len",
    "top_k": "runtime_top_k",
    "top_p": "runtime_top_p",
    "seed": "random_seed",
    "bad_words": "bad_words_list",
    "stop_ids": "stop_words_list",
    "end_ids": "end_id",
    "min_new_tokens": "min_length",
    "n": "beam_width",
    "length_penalty": "len_penalty",
}


def params_of_rows(inputs: Tensors, request_id: str, names: dict[str, str]) -> list[RequestParams]:
    """`names` says what some fields are called in errors, where the inputs were derived."""
    rows = range(len(inputs["input_ids"]))
    return [_params(inputs, row, request_id, _NAMES | names) for row in rows]


def setting(inputs: Tensors, name: str, row: int, default: Any = None) -> Any:
    return inputs[name][row, 0].item() if name in inputs else default


def _params(inputs: Tensors, row: int, request_id: str, names: dict[str, str]) -> RequestParams:
    def words(name: str) -> word_lists.Words:
        return word_lists.unpack(name, inputs[name][row]) if name in inputs else ()

    beams = setting(inputs, "beam_width", 0) or 1  # row 0 decides for the batch
    temperature, top_k, top_p = _sampling(inputs, row, beams)
    end_id, length = setting(inputs, "end_id", row), setting(inputs, "request_output_len", row)
    return RequestParams(
        prompt=_prompt(inputs, row),
        request_id=request_id,
        max_new_tokens=length,
        sampling={
            "temperature": temperature,
            "top_k": top_k,
            "top_p": top_p,
            "min_p": 0,
            "seed": setting(inputs, "random_seed", row, 0),
            "repetition_penalty": setting(inputs, "repetition_penalty", row, 1),
            "presence_penalty": _presence_penalty(inputs, row),
            "frequency_penalty": 0,
        },
        bad_words=words("bad_words_list"),
        end_ids=() if end_id is None else (end_id,),
        ignore_eos=end_id is not None,
        stop_ids=words("stop_words_list"),
        min_new_tokens=min(setting(inputs, "min_length", row, 0), length),
        n=beams,
        beam_width=beams,
        length_penalty=setting(inputs, "len_penalty", row, 0) if beams > 1 else 0,
        wants_text=False,
        names=names,
    )


def _prompt(inputs: Tensors, row: int) -> list[int]:
    padded, length = inputs["input_ids"][row], setting(inputs, "input_lengths", row)
    if length > len(padded):
        raise InvalidArgument(f"input_lengths holds {length}, but input_ids is {len(padded)} wide")
    if length == 0 and "start_id" in inputs:
        return [setting(inputs, "start_id", row)]
    return list(padded[:length].tolist())


def _presence_penalty(inputs: Tensors, row: int) -> float:
    """FasterTransformer subtracts it after dividing by the temperature, and ftcluster before."""
    penalty: float = setting(inputs, "presence_penalty", row, 0)
    temperature: float = setting(inputs, "temperature", row, 1)
    return penalty * temperature


def _sampling(inputs: Tensors, row: int, beams: int) -> tuple[float, int, float]:
    """Temperature, top-k and top-p, where a temperature of 0 is greedy."""
    temperature = setting(inputs, "temperature", row, 1)
    if beams > 1:  # any other temperature would have changed the beams, so it must be refused
        return 0 if temperature == 1 else temperature, 0, 1
    top_k = min(setting(inputs, "runtime_top_k", row, 0), _MAX_TOP_K)
    top_p = min(max(setting(inputs, "runtime_top_p", row, 0), 0), 1)
    greedy = top_k == 1 or (top_k == 0 and top_p == 0)
    return 0 if greedy and temperature > 0 else temperature, top_k, top_p or 1
