"""The four models, apart from any transport. `ensemble` is the other three in a row."""

import asyncio
from collections import defaultdict
from collections.abc import Awaitable, Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from itertools import chain
from typing import Any, NamedTuple

import numpy as np

from ftcluster import __version__
from ftcoord.api import limits
from ftcoord.api.intake import Intake
from ftcoord.api.params import check_count
from ftcoord.api.statuses import InvalidField
from ftcoord.api.tasks import off_loop
from ftcoord.api.triton import rows, signatures, word_lists
from ftcoord.api.triton.batch import Batch, Row, padding
from ftcoord.api.triton.tensors import Array, Tensors, WireTensor, allocate
from ftcoord.calls import current_call
from ftcoord.service import Service

Progress = Callable[[Tensors], Awaitable[None]]

_LOG_PROBS = ("cum_log_probs", "output_log_probs")
_PREPROCESSED = {
    "INPUT_ID": "input_ids",
    "REQUEST_INPUT_LEN": "input_lengths",
    "REQUEST_OUTPUT_LEN": "request_output_len",
    "BAD_WORDS_IDS": "bad_words_list",
    "STOP_WORDS_IDS": "stop_words_list",
}


class _TextInputs(NamedTuple):
    """What a model that takes text calls these fields of RequestParams."""

    prompt: str
    max_new_tokens: str
    bad_words: str
    stop_ids: str


_PREPROCESSING = _TextInputs("QUERY", "REQUEST_OUTPUT_LEN", "BAD_WORDS_DICT", "STOP_WORDS_DICT")
_ENSEMBLE = _TextInputs("INPUT_0", "INPUT_1", "INPUT_2", "INPUT_3")


class Call(NamedTuple):
    model: str
    version: str
    id: str
    inputs: Sequence[WireTensor]
    outputs: Sequence[str]  # none asks for all


class Models:
    def __init__(self, service: Service) -> None:
        self._service = service
        self._intake = Intake(service)

    @property
    def ready(self) -> bool:
        return self._service.ready

    def server_metadata(self) -> dict[str, Any]:
        return {
            "name": "ftcluster",
            "version": __version__,
            "extensions": ["binary_tensor_data", "model_configuration"],
        }

    def index(self) -> list[dict[str, Any]]:
        state = "READY" if self.ready else "UNAVAILABLE"
        return [
            {"name": name, "version": signatures.VERSION, "state": state}
            for name in signatures.SIGNATURES
        ]

    async def infer(self, call: Call, progress: Progress | None = None) -> Tensors:
        """`progress` gets the outputs so far, after each step but the last."""
        signature = signatures.find(call.model, call.version)
        signature.check_outputs(call.outputs)
        size = sum(len(tensor.data) for tensor in call.inputs)
        inputs = await off_loop(size, signature.check_inputs, call.inputs)
        hidden = () if rows.setting(inputs, "is_return_log_probs", 0) else _LOG_PROBS
        wanted = call.outputs or [name for name in signature.outputs if name not in hidden]

        if call.model == "preprocessing":
            inputs = await self._preprocess(inputs, _PREPROCESSING)
            return {name: inputs[_PREPROCESSED[name]] for name in wanted}
        if call.model == "postprocessing":
            return {"OUTPUT": await self._texts(inputs["TOKENS_BATCH"], "TOKENS_BATCH")}
        names = {}
        if call.model == "ensemble":
            inputs |= await self._preprocess(inputs, _ENSEMBLE)
            names = _ENSEMBLE._asdict()

        with ExitStack() as running:
            batch = await self._start(inputs, call.id, names, running)
            await batch.step()
            while not batch.finished:
                if progress:
                    await progress(await self._select(batch.tensors, wanted))
                await batch.step()
        return await self._select(batch.tensors, wanted)

    async def _start(
        self, inputs: Tensors, request_id: str, names: dict[str, str], running: ExitStack
    ) -> Batch:
        size = sum(array.size for array in inputs.values())
        by_row = await off_loop(size, rows.params_of_rows, inputs, request_id, names)
        requests = await self._intake.prepare_all(by_row)
        started = [
            Row(request, running.enter_context(self._service.submit(request)))
            for request in requests
        ]
        batch = Batch(started, width=inputs["input_ids"].shape[1])
        size = sum(array.nbytes for array in batch.tensors.values())
        running.enter_context(current_call.get().holding(size))
        return batch

    async def _select(self, outputs: Tensors, wanted: Sequence[str]) -> Tensors:
        if "OUTPUT_0" in wanted:
            outputs = outputs | {"OUTPUT_0": await self._texts(outputs["output_ids"], "OUTPUT_0")}
        return {name: outputs[name] for name in wanted}

    async def _preprocess(self, inputs: Tensors, names: _TextInputs) -> Tensors:
        with _blaming(names.prompt):
            prompts = [await self._intake.tokenize(text) for text in inputs[names.prompt].flat]
        ids = allocate((len(prompts), max(map(len, prompts))), "UINT32")
        ids[:] = padding(self._service.checkpoint.end_ids)
        for row, prompt in zip(ids, prompts, strict=True):
            row[: len(prompt)] = prompt
        inputs = defaultdict(lambda: np.full(len(prompts), "", object), inputs)
        return {
            "input_ids": ids,
            "input_lengths": np.array([[len(prompt)] for prompt in prompts], np.uint32),
            "request_output_len": inputs[names.max_new_tokens],
            "bad_words_list": await self._word_ids(inputs[names.bad_words], names.bad_words),
            "stop_words_list": await self._word_ids(inputs[names.stop_ids], names.stop_ids),
        }

    async def _word_ids(self, lines: Array, name: str) -> Array:
        size = sum(map(len, lines.flat))
        lists = await off_loop(size, lambda: [word_lists.split(name, line) for line in lines.flat])
        distinct = set[str]().union(*lists)
        check_count(name, distinct, limits.MAX_WORDS)
        ids = {}
        for word in distinct:
            with _blaming(name):
                ids[word] = await self._intake.tokenize(word, add_special_tokens=False)
            await asyncio.sleep(0)  # short words are tokenized on the loop, and there may be many
        tokenized = ([ids[word] for word in words if ids[word]] for words in lists)
        return await off_loop(size, lambda: word_lists.pack(list(tokenized)))

    async def _texts(self, beams: Array, name: str) -> Array:
        """Each beam of each row as text, in one flat list."""
        if beams.shape[1] > limits.MAX_BEAM_WIDTH:
            raise InvalidField(name, f"may have at most {limits.MAX_BEAM_WIDTH} beams")
        texts = []
        for beam in chain.from_iterable(beams):
            with _blaming(name):
                texts.append(
                    await self._intake.detokenize(beam.tolist(), skip_special_tokens=False)
                )
            await asyncio.sleep(0)
        return np.array(texts, object)


@contextmanager
def _blaming(name: str) -> Iterator[None]:
    try:
        yield
    except InvalidField as error:
        raise InvalidField(name, error.problem) from None
