"""What the Triton models do with each setting, and with bytes that no proper client would send."""

import gzip
import json
import queue

import grpc
import httpx2 as httpx
import numpy as np
import pytest
import torch
import transformers

from ftcluster.triton import triton_pb2 as pb
from ftcluster.triton.triton_pb2_grpc import GRPCInferenceServiceStub
from tests.support.checkpoints import END_ID, VOCAB_SIZE, reference_greedy, tiny_checkpoint
from tests.support.cluster import Cluster

PROMPT, CONTEXT = [5, 6, 7, 8], 2048
NUMPY = {
    "BOOL": "?",
    "UINT32": "<u4",
    "UINT64": "<u8",
    "INT32": "<i4",
    "INT64": "<i8",
    "FP16": "<f2",
    "FP32": "<f4",
}


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    folder = tiny_checkpoint("gpt2", tmp_path_factory.mktemp("model"))
    # These must not reach a Triton request, whose defaults are FasterTransformer's.
    defaults = {"do_sample": True, "temperature": 5, "top_k": 3, "repetition_penalty": 9}
    (folder / "generation_config.json").write_text(json.dumps(defaults | {"eos_token_id": END_ID}))
    return folder


@pytest.fixture(scope="module")
def cluster(model, tmp_path_factory):
    with Cluster(tmp_path_factory.mktemp("triton"), model, workers=2, speculation=False) as cluster:
        yield cluster
        cluster.wait_clean()
        assert "Traceback" not in cluster.coordinator.log


@pytest.fixture(scope="module")
def stub(cluster):
    return GRPCInferenceServiceStub(cluster.channel)


@pytest.fixture(scope="module")
def web(cluster):
    with httpx.Client(base_url=cluster.url, trust_env=False, timeout=60) as client:
        yield client


@pytest.fixture(scope="module")
def greedy(model):
    ids, _ = reference_greedy(model, PROMPT, 12)
    assert END_ID not in ids
    return ids


def tensor(datatype, values):
    """(datatype, shape, bytes). A lone number stands for one row's one value."""
    array = np.atleast_2d(np.array(values, NUMPY[datatype]))
    return datatype, array.shape, array.tobytes()


def text(value):
    return "BYTES", (1, 1), len(value).to_bytes(4, "little") + value


def ids(prompt=PROMPT, length=12, **others):
    inputs = {
        "input_ids": tensor("UINT32", prompt),
        "input_lengths": tensor("UINT32", len(prompt)),
        "request_output_len": tensor("UINT32", length),
    }
    return {name: value for name, value in (inputs | others).items() if value}


def soft_prompt(kind):
    return {
        "request_prompt_embedding": tensor("FP16", np.ones((1, 2, 64))),
        "request_prompt_lengths": tensor("UINT32", 2),
        "request_prompt_type": None if kind is None else tensor("UINT32", kind),
    }


def message(inputs, model="fastertransformer", **fields):
    return pb.ModelInferRequest(
        model_name=model,
        inputs=[
            {"name": n, "datatype": kind, "shape": shape} for n, (kind, shape, _) in inputs.items()
        ],
        raw_input_contents=[raw for *_, raw in inputs.values()],
        **fields,
    )


def arrays(response):
    return {
        output.name: np.frombuffer(raw, NUMPY[output.datatype]).reshape(output.shape)
        for output, raw in zip(response.outputs, response.raw_output_contents, strict=True)
    }


def new_tokens(stub, **settings):
    outputs = arrays(stub.ModelInfer(message(ids(**settings))))
    return outputs["output_ids"][0, 0, len(PROMPT) : outputs["sequence_length"][0, 0]].tolist()


def post(web, inputs, model):
    described = [
        {"name": n, "datatype": kind, "shape": shape, "parameters": {"binary_data_size": len(raw)}}
        for n, (kind, shape, raw) in inputs.items()
    ]
    head = json.dumps({"inputs": described}).encode()
    return web.post(
        f"/v2/models/{model}/infer",
        content=head + b"".join(raw for *_, raw in inputs.values()),
        headers={"inference-header-content-length": str(len(head))},
    )


@pytest.mark.parametrize(
    "settings",
    [
        {},
        {"temperature": tensor("FP32", 50)},
        {"runtime_top_k": tensor("UINT32", 1), "temperature": tensor("FP32", 50)},
        {"runtime_top_k": tensor("UINT32", 50), "temperature": tensor("FP32", 0)},
        {"runtime_top_p": tensor("FP32", -1), "beam_width": tensor("UINT32", 0)},
        {"top_p_decay": tensor("FP32", 1), "is_return_context_embeddings": tensor("BOOL", False)},
        soft_prompt(0),
        {"input_ids": tensor("INT64", PROMPT), "input_lengths": ("INT32", (1,), b"\4\0\0\0")},
    ],
    ids=lambda settings: "+".join(settings) or "nothing",
)
def test_it_is_greedy_unless_top_k_or_top_p_say_otherwise(stub, greedy, settings):
    assert new_tokens(stub, **settings) == greedy


@pytest.mark.parametrize(("top_k", "top_p"), [(40, 0), (0, 0.75), (40, 0.75), (5000, 7)])
def test_sampling_draws_what_the_native_api_draws(cluster, stub, greedy, top_k, top_p):
    settings = {
        "runtime_top_k": tensor("UINT32", top_k),
        "runtime_top_p": tensor("FP32", top_p),
        "temperature": tensor("FP32", 4),
    }
    for seed in (None, 2**63 + 1):
        sampling = {"top_k": top_k, "top_p": min(top_p or 1, 1), "seed": seed or 0}
        sampling |= {"temperature": 4, "repetition_penalty": 1}
        expected = cluster.generate(PROMPT, max_new_tokens=12, sampling=sampling, stopping={})
        drawn = new_tokens(stub, **settings, random_seed=seed and tensor("UINT64", seed))
        assert drawn == expected.token_ids != greedy


@pytest.mark.parametrize("temperature", [2**-7, 1, 8])
@torch.no_grad()
def test_the_presence_penalty_comes_after_the_temperature(stub, model, temperature):
    network, penalty, expected = transformers.AutoModelForCausalLM.from_pretrained(model), -2, []
    while len(expected) < 12 and END_ID not in expected:
        scores = network(torch.tensor([PROMPT + expected])).logits[0, -1] / temperature
        scores[expected] -= penalty
        expected.append(int(scores.argmax()))
    settings = {"temperature": temperature, "presence_penalty": penalty}
    assert new_tokens(stub, **{k: tensor("FP32", v) for k, v in settings.items()}) == expected


def test_end_id_stops_every_stage_and_pads_the_row(cluster, stub, greedy):
    count = max(greedy.index(token) for token in greedy[:6]) + 1
    end_id, prompt = greedy[count - 1], len(PROMPT)
    before = cluster.counters()

    request = message(ids(length=900, end_id=tensor("UINT32", end_id)))
    steps = [arrays(r.infer_response) for r in stub.ModelStreamInfer(iter([request]))]

    assert len(steps) == count
    assert steps[-1]["output_ids"].tolist() == [
        [PROMPT + greedy[:count] + [end_id] * (900 - count)]
    ]
    assert steps[-1]["sequence_length"].tolist() == [[prompt + count]]
    assert "cum_log_probs" not in steps[-1]
    expected = [worker.tokens_computed + prompt + count - 1 for worker in before.workers]
    cluster.wait_until(lambda s: [w.tokens_computed for w in s.workers] == expected, timeout_s=20)


def test_streamed_beams_grow_a_token_a_step_into_the_whole_answer(stub):
    request = message(ids(length=5, beam_width=tensor("UINT32", 3)))
    whole = arrays(stub.ModelInfer(request))["output_ids"][0].tolist()
    steps = [arrays(r.infer_response) for r in stub.ModelStreamInfer(iter([request]))]

    assert len({tuple(beam) for beam in whole}) == 3
    assert [step["output_ids"][0].tolist() for step in steps] == [
        [beam[: len(PROMPT) + count] + [END_ID] * (5 - count) for beam in whole]
        for count in range(1, 6)
    ]


def test_min_length_holds_off_the_end_id(stub, greedy):
    end_id = tensor("UINT32", greedy[0])
    assert new_tokens(stub, end_id=end_id) == greedy[:1]
    longer = new_tokens(stub, end_id=end_id, min_length=tensor("INT32", 5))
    assert len(longer) > 5
    assert greedy[0] not in longer[:5]
    assert len(new_tokens(stub, end_id=end_id, min_length=tensor("INT32", 99))) == 12


def test_a_bad_word_may_begin_in_the_prompt(stub, greedy):
    def first_token(*word):
        return new_tokens(stub, bad_words_list=tensor("INT32", [[word, [2, -1]]]))[0]

    assert first_token(PROMPT[-1], greedy[0]) != greedy[0]
    assert first_token(PROMPT[0], greedy[0]) == greedy[0]


def test_each_row_of_the_largest_batch_has_its_own_settings(stub, model, greedy):
    network = transformers.AutoModelForCausalLM.from_pretrained(model)
    prompt, pairs = PROMPT + greedy, 512
    expected = [
        network.generate(
            torch.tensor([prompt]), max_new_tokens=2, do_sample=False, repetition_penalty=penalty
        ).tolist()
        for penalty in (1.0, 2**-10)
    ]
    inputs = {
        "input_ids": tensor("UINT32", [prompt] * 2 * pairs),
        "input_lengths": tensor("UINT32", [[len(prompt)]] * 2 * pairs),
        "request_output_len": tensor("UINT32", [[2]] * 2 * pairs),
        "repetition_penalty": tensor("FP32", [[1], [2**-10]] * pairs),
    }
    assert expected[0] != expected[1]
    assert arrays(stub.ModelInfer(message(inputs)))["output_ids"].tolist() == expected * pairs


def test_a_stop_word_of_several_ids_ends_the_row_and_stays(stub, greedy):
    words = [[[greedy[1], END_ID, *greedy[:3], 0], [2, 5, -1, -1, -1, -1]]]
    assert new_tokens(stub, stop_words_list=tensor("INT32", words)) == greedy[:3]


def test_start_id_stands_in_for_an_empty_prompt(stub, model):
    outputs = arrays(stub.ModelInfer(message(ids([], 3, start_id=tensor("UINT32", 9)))))
    assert outputs["output_ids"].tolist() == [[[9, *reference_greedy(model, [9], 3)[0]]]]


def test_tensors_may_come_as_typed_contents_or_as_nested_json(stub, web, greedy):
    values = {"input_ids": [PROMPT], "input_lengths": [[4]], "request_output_len": [[12]]}
    heads = [{"name": n, "datatype": "UINT32", "shape": np.shape(v)} for n, v in values.items()]

    typed = [head | {"contents": {"uint_contents": values[head["name"]][0]}} for head in heads]
    response = stub.ModelInfer(pb.ModelInferRequest(model_name="fastertransformer", inputs=typed))
    assert arrays(response)["output_ids"].tolist() == [[PROMPT + greedy]]

    nested = [head | {"data": values[head["name"]]} for head in heads]
    body = {"id": "7", "inputs": nested, "outputs": [{"name": "output_ids"}]}
    assert web.post("/v2/models/fastertransformer/infer", json=body).json() == {
        "id": "7",
        "model_name": "fastertransformer",
        "model_version": "1",
        "outputs": [
            {
                "name": "output_ids",
                "datatype": "UINT32",
                "shape": [1, 1, 16],
                "data": PROMPT + greedy,
            }
        ],
    }


def query(value, **others):
    return {"INPUT_0": value, "INPUT_1": tensor("UINT32", 2)} | others


MALFORMED = {
    "takes 16 bytes, but 15 were sent": ids(input_ids=("UINT32", (1, 4), bytes(15))),
    "shape is out of range": ids(input_ids=("UINT32", (-1, -4), bytes(16))),
    "'input_ids': its shape is out": ids(input_ids=("UINT32", (0, *[1 << 23] * 3), b"")),
    "datatype must be one of": ids(input_ids=("uint", (1, 4), bytes(16))),
    "must have the datatype UINT32": ids(input_ids=tensor("FP32", PROMPT)),
    "out of range for UINT32": ids(input_ids=tensor("INT64", [1, 2, 3, 2**32 + 5])),
    "has shape [1, 1, 4], not [-1, -1]": ids(input_ids=tensor("UINT32", [[PROMPT]])),
    "has shape [1, 0], not [-1, 1]": ids(temperature=tensor("FP32", [])),
    "must have 1 to 1024 rows": ids(input_ids=("UINT32", (0, 4), b"")),
    "'temperature' has 2 rows": ids(temperature=tensor("FP32", [[1], [1]])),
    "needs the input 'input_lengths'": ids(input_lengths=None),
    "has no input 'top_k'": ids(top_k=tensor("UINT32", 1)),
    "input_lengths holds 5, but input_ids is 4 wide": ids(input_lengths=tensor("UINT32", 5)),
    "input_ids is empty": ids(input_lengths=tensor("UINT32", 0)),
    f"input_ids holds the id {VOCAB_SIZE}": ids([VOCAB_SIZE]),
    "end_id holds the id 4294967295": ids(end_id=tensor("UINT32", 2**32 - 1)),
    "request_output_len is 4294967295": ids(length=2**32 - 1),
    "request_output_len must be at least 1": ids(length=0),
    "temperature must be": ids(temperature=tensor("FP32", np.nan)),
    "runtime_top_p must be": ids(runtime_top_p=tensor("FP32", np.nan)),
    "beam_width must be from 1 to": ids(beam_width=tensor("UINT32", 100)),
    "temperature cannot be used with beam search": ids(
        beam_width=tensor("UINT32", 2), temperature=tensor("FP32", 0.5)
    ),
    "offsets must rise": ids(bad_words_list=tensor("INT32", [[[1, 2], [2, 1]]])),
    "be at most 2": ids(stop_words_list=tensor("INT32", [[[1, 2], [3, -1]]])),
    "bad_words_list holds the id -7": ids(bad_words_list=tensor("INT32", [[[-7], [1]]])),
    "'session_len': sessions are not supported": ids(session_len=tensor("UINT32", 9)),
    "'request_prompt_embedding': soft prompts are not": ids(**soft_prompt(None)),
    "'request_prompt_type' is supported only as 0": ids(**soft_prompt(1)),
    "'top_p_decay' is supported only as 1": ids(top_p_decay=tensor("FP32", 0.5)),
    "not 1 length-prefixed strings": query(("BYTES", (1, 1), b"\xff\xff\xff\xffab")),
    "its text is not UTF-8": query(text(b"caf\xe9")),
    "INPUT_0 is empty": query(text(b"")),
    "INPUT_1 is 2 and the prompt has 2047": query(text(b"!" * (CONTEXT - 1))),
    "INPUT_3 must be one line of CSV": query(text(b"a"), INPUT_3=text(b"a\nb")),
    "TOKENS_BATCH holds the id 999": {"TOKENS_BATCH": tensor("UINT32", [[[999]]])},
    "may have at most 64 beams": {"TOKENS_BATCH": ("UINT32", (1, 1 << 23, 0), b"")},
}


@pytest.mark.parametrize("problem", MALFORMED)
def test_a_malformed_request_is_refused_by_name_on_both_protocols(stub, web, problem):
    inputs = MALFORMED[problem]
    models = {"INPUT_0": "ensemble", "TOKENS_BATCH": "postprocessing"}
    model = models.get(next(iter(inputs)), "fastertransformer")

    with pytest.raises(grpc.RpcError) as refused:
        stub.ModelInfer(message(inputs, model))
    response = post(web, inputs, model)

    assert refused.value.code() == grpc.StatusCode.INVALID_ARGUMENT
    assert problem in refused.value.details()
    assert (response.status_code, response.json()) == (400, {"error": refused.value.details()})


@pytest.mark.parametrize(
    ("change", "problem"),
    [
        (lambda m: m.raw_input_contents.pop(), "one entry for each input"),
        (lambda m: m.inputs[0].contents.uint_contents.append(1), "and no contents"),
        (lambda m: setattr(m.inputs[2], "name", "input_lengths"), "'input_lengths' is repeated"),
        (lambda m: m.outputs.add(name="context_embeddings"), "no output 'context_embeddings'"),
        (lambda m: m.outputs.add(parameters={"classification": {}}), "'classification' is not"),
        (lambda m: setattr(m, "model_version", "2"), "has no version '2'"),
    ],
)
def test_a_malformed_grpc_message_is_refused(stub, change, problem):
    request = message(ids())
    change(request)
    with pytest.raises(grpc.RpcError) as refused:
        stub.ModelInfer(request)
    assert problem in refused.value.details()


def json_body(datatype, data, **fields):
    given = {"name": "INPUT_0", "datatype": datatype, "shape": [1, 1], "data": data} | fields
    return json.dumps({"inputs": [given]})


@pytest.mark.parametrize(
    ("body", "headers", "status", "problem"),
    [
        ("{", {}, 400, "not valid JSON"),
        ("{}", {}, 400, "inputs: Field required"),
        ("{}", {"inference-header-content-length": "3"}, 400, "from 0 to the body's length, 2"),
        ("{}", {"inference-header-content-length": "-1"}, 400, "from 0 to the body's length, 2"),
        ("{}", {"content-encoding": "gzip"}, 400, "not valid gzip"),
        (gzip.compress(bytes(17 << 20)), {"content-encoding": "gzip"}, 413, "unpacks to more"),
        (json_body("BYTES", [], shape=["1"]), {}, 400, "inputs.0.shape.0"),
        (json_body("BYTES", [], parameters={"binary_data_size": 9}), {}, 400, "9 bytes, but 0"),
        (json_body("BYTES", ["a", "b"]), {}, 400, "has 1 elements, but 2 were sent"),
        (json_body("BYTES", ["\ud83d"]), {}, 400, "not UTF-8"),
        (json_body("UINT32", [1.5]), {}, 400, "not of type UINT32"),
        (json_body("UINT32", [[1], 2]), {}, 400, "not of type UINT32"),
        (json_body("UINT32", [-1]), {}, 400, "out of range for UINT32"),
        (json_body("FP32", [1e300]), {}, 400, "out of range for FP32"),
    ],
    ids=lambda value: value if isinstance(value, str) and "{" not in value else "",
)
def test_a_malformed_http_body_is_refused(web, body, headers, status, problem):
    response = web.post("/v2/models/ensemble/infer", content=body, headers=headers)
    assert response.status_code == status
    assert problem in response.json()["error"]


def test_padding_cannot_turn_a_small_request_into_a_huge_answer(stub):
    wide = ids(input_ids=tensor("UINT32", [1] * (1 << 19)), beam_width=tensor("UINT32", 64))
    with pytest.raises(grpc.RpcError) as refused:
        stub.ModelInfer(message(wide))
    assert refused.value.code() == grpc.StatusCode.RESOURCE_EXHAUSTED
    assert "send fewer rows" in refused.value.details()


def test_a_bad_request_on_a_stream_ends_only_itself(stub, greedy):
    requests = [message(ids(), id="good"), message(ids([VOCAB_SIZE]), id="bad")]
    responses = list(stub.ModelStreamInfer(iter(requests)))

    (bad,) = (r for r in responses if r.infer_response.id == "bad")
    good = [r.infer_response for r in responses if r.infer_response.id == "good"]
    assert "input_ids holds the id" in bad.error_message
    assert bad.infer_response.parameters["triton_final_response"].bool_param
    assert len(good) == len(greedy)
    assert arrays(good[-1])["output_ids"].tolist() == [[PROMPT + greedy]]


@pytest.mark.parametrize("half_closed", [False, True])
def test_cancelling_a_stream_stops_its_work(cluster, stub, half_closed):
    longest = CONTEXT - len(PROMPT)
    before = cluster.counters().tokens_generated
    requests = queue.SimpleQueue()
    requests.put(message(ids(length=longest, min_length=tensor("UINT32", longest))))
    if half_closed:
        requests.put(None)

    call = stub.ModelStreamInfer(iter(requests.get, None))
    next(call)
    call.cancel()
    requests.put(None)

    assert cluster.wait_clean().tokens_generated - before < longest
