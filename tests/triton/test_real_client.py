"""FasterTransformer's calls, made by the real tritonclient, give what transformers gives."""

import json
import subprocess
from pathlib import Path

import numpy as np
import pytest
import torch
import transformers

from tests.support.checkpoints import reference_greedy
from tests.support.cluster import Cluster

pytestmark = pytest.mark.slow

ROOT = Path(__file__).parents[2]
MODEL, END_ID, KEY = "distilbert/distilgpt2", 50256, "triton-key"
TEXTS = ["The capital of France is", "Déjà vu 🙂 is"]
both = pytest.mark.parametrize("protocol", ["grpc", "http"])


class Refused(Exception):
    pass


@pytest.fixture(scope="module")
def cluster(tmp_path_factory):
    folder = tmp_path_factory.mktemp("triton")
    with Cluster(folder, MODEL, workers=2, dtype="float32", api_keys=[KEY]) as cluster:
        yield cluster


@pytest.fixture(scope="module")
def triton(cluster):
    """Calls a function of bridge.py."""
    python, bridge = ROOT / ".venv-triton/bin/python", Path(__file__).with_name("bridge.py")
    assert python.exists(), "these tests need tritonclient: make .venv-triton/installed"
    command = [python, bridge, cluster.address, cluster.settings["http"], KEY]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True) as run:

        def call(function, protocol, **arguments):
            print(
                json.dumps({"function": function, "protocol": protocol} | arguments), file=run.stdin
            )
            run.stdin.flush()
            answer = json.loads(run.stdout.readline())
            if "error" in answer:
                raise Refused(answer["error"])
            return answer["result"]

        yield call


@pytest.fixture(scope="module")
def tokenizer():
    return transformers.AutoTokenizer.from_pretrained(MODEL)


@pytest.fixture(scope="module")
def prompts(tokenizer):
    short, long = tokenizer(TEXTS).input_ids
    assert len(short) < len(long)
    return short, long


@pytest.fixture(scope="module")
def network():
    return transformers.AutoModelForCausalLM.from_pretrained(MODEL, dtype=torch.float32)


def pad(ids, width, value=END_ID):
    return [*ids, *[value] * (width - len(ids))]


def column(datatype, *values):
    return datatype, [[value] for value in values]


def id_inputs(prompts, lengths, **settings):
    width = max(map(len, prompts))
    return {
        "input_ids": ("UINT32", [pad(prompt, width) for prompt in prompts]),
        "input_lengths": column("UINT32", *map(len, prompts)),
        "request_output_len": column("UINT32", *lengths),
    } | settings


def sample_clients_settings(rows):
    """What FasterTransformer's sample clients send when they are given no options."""
    settings = {
        "runtime_top_k": ("UINT32", 1),
        "runtime_top_p": ("FP32", 0),
        "beam_search_diversity_rate": ("FP32", 0),
        "temperature": ("FP32", 1),
        "len_penalty": ("FP32", 1),
        "repetition_penalty": ("FP32", 1),
        "random_seed": ("UINT64", 0),
        "is_return_log_probs": ("BOOL", True),
        "beam_width": ("UINT32", 1),
        "start_id": ("UINT32", 220),
        "end_id": ("UINT32", END_ID),
    }
    return {name: column(kind, *[value] * rows) for name, (kind, value) in settings.items()}


@pytest.mark.parametrize(
    ("protocol", "options"),
    [
        ("grpc", {}),
        ("grpc", {"model_version": "1", "compression_algorithm": "gzip"}),
        ("http", {}),
        ("http", {"model_version": "1", "request_compression_algorithm": "gzip"}),
        ("http", {"request_compression_algorithm": "deflate"}),
        ("http", {"binary": False}),
    ],
)
def test_a_ragged_batch_comes_back_in_fastertransformers_layout(triton, prompts, protocol, options):
    lengths, width = (6, 3), len(prompts[1])
    no_words = ("INT32", [[[0], [-1]]] * 2)
    settings = sample_clients_settings(2) | {
        "bad_words_list": no_words,
        "stop_words_list": no_words,
    }
    inputs = id_inputs(prompts, lengths, **settings)

    got = triton("infer", protocol, model="fastertransformer", inputs=inputs, **options)

    for row, (prompt, length) in enumerate(zip(prompts, lengths, strict=True)):
        ids, logprobs = reference_greedy(MODEL, prompt, length)
        assert got["output_ids"][row] == [pad(prompt + ids, width + 6)]
        assert got["sequence_length"][row] == [width + length]
        assert got["response_input_lengths"][row] == [len(prompt)]
        assert got["output_log_probs"][row][0] == pytest.approx(pad(logprobs, 6, 0), abs=1e-3)
        assert got["cum_log_probs"][row] == pytest.approx([sum(logprobs)], abs=5e-3)


@both
def test_the_ensemble_is_the_other_three_in_a_row(triton, tokenizer, network, prompts, protocol):
    usual = [tokenizer.decode(reference_greedy(MODEL, p, 3)[0][i]) for i, p in enumerate(prompts)]
    texts, lengths = column("BYTES", *TEXTS), column("UINT32", 8, 8)
    bad = column("BYTES", f'Hawks,"{usual[0]}"', "")
    stop = column("BYTES", "", f'"{usual[1]}",month, month')
    settings = sample_clients_settings(2)

    names = "QUERY", "REQUEST_OUTPUT_LEN", "BAD_WORDS_DICT", "STOP_WORDS_DICT"
    inputs = dict(zip(names, (texts, lengths, bad, stop), strict=True))
    ids = triton("infer", protocol, model="preprocessing", inputs=inputs)
    inputs = settings | {
        "input_ids": ("UINT32", ids["INPUT_ID"]),
        "input_lengths": ("UINT32", ids["REQUEST_INPUT_LEN"]),
        "request_output_len": ("UINT32", ids["REQUEST_OUTPUT_LEN"]),
        "bad_words_list": ("INT32", ids["BAD_WORDS_IDS"]),
        "stop_words_list": ("INT32", ids["STOP_WORDS_IDS"]),
    }
    made = triton("infer", protocol, model="fastertransformer", inputs=inputs)
    inputs = {"TOKENS_BATCH": ("UINT32", made["output_ids"])}
    decoded = triton("infer", protocol, model="postprocessing", inputs=inputs)
    inputs = {"INPUT_0": texts, "INPUT_1": lengths, "INPUT_2": bad, "INPUT_3": stop} | settings
    whole = triton("infer", protocol, model="ensemble", inputs=inputs)

    width, banned = len(prompts[1]), tokenizer(["Hawks", usual[0]]).input_ids
    assert ids["INPUT_ID"] == [pad(prompt, width) for prompt in prompts]
    assert ids["BAD_WORDS_IDS"] == [[banned[0] + banned[1], [2, 3, -1]], [[0, 0, 0], [-1, -1, -1]]]
    rows = [
        network.generate(torch.tensor([prompts[0]]), max_new_tokens=8, bad_words_ids=banned)[0],
        prompts[1] + reference_greedy(MODEL, prompts[1], 2)[0],  # up to the stop word, and with it
    ]
    assert decoded["OUTPUT"] == [tokenizer.decode(pad(row, width + 8)) for row in rows]
    assert decoded["OUTPUT"][1].startswith(TEXTS[1])
    assert decoded["OUTPUT"][1].endswith("<|endoftext|>")
    assert whole["OUTPUT_0"] == decoded["OUTPUT"]
    assert whole["cum_log_probs"] == made["cum_log_probs"]


def test_text_and_outputs_can_travel_as_json(triton, tokenizer, prompts):
    inputs = {"INPUT_0": column("BYTES", TEXTS[1]), "INPUT_1": column("UINT32", 4)}
    outputs = ["OUTPUT_0", "cum_log_probs"]
    got = triton("infer", "http", model="ensemble", inputs=inputs, outputs=outputs, binary=False)
    ids, logprobs = reference_greedy(MODEL, prompts[1], 4)
    assert got == {
        "OUTPUT_0": [TEXTS[1] + tokenizer.decode(ids)],
        "cum_log_probs": [[pytest.approx(sum(logprobs), abs=5e-3)]],
    }


@both
def test_beams_are_those_of_transformers(triton, network, prompts, protocol):
    settings = {"beam_width": column("UINT32", 3, 1), "len_penalty": column("FP32", 1, 1)}
    inputs = id_inputs(prompts, (5, 5), **settings)
    got = triton("infer", protocol, model="fastertransformer", inputs=inputs)
    for prompt, beams in zip(prompts, got["output_ids"], strict=True):
        expected = network.generate(
            torch.tensor([prompt]), max_new_tokens=5, num_beams=3, num_return_sequences=3
        )
        assert beams == [pad(beam, len(prompts[1]) + 5) for beam in expected.tolist()]


def test_a_stream_sends_each_requests_every_step_and_outlives_a_bad_request(
    triton, tokenizer, prompts
):
    text = {"INPUT_0": column("BYTES", TEXTS[0]), "INPUT_1": column("UINT32", 4)}
    requests = {
        "bad": ("llama", id_inputs(prompts, (1, 1))),
        "ids": ("fastertransformer", id_inputs(prompts, (7, 2), **sample_clients_settings(2))),
        "text": ("ensemble", text),
    }

    got = triton("stream", "grpc", requests=requests)

    width = len(prompts[1])
    (first, logprobs), (second, _) = (reference_greedy(MODEL, prompt, 7) for prompt in prompts)
    assert [step["final"] for step in got["ids"]] == [False] * 6 + [True]
    for count, step in enumerate(got["ids"], start=1):
        rows = prompts[0] + first[:count], prompts[1] + second[: min(count, 2)]
        assert step["output_ids"] == [[pad(row, width + 7)] for row in rows]
        assert step["sequence_length"] == [[width + count], [width + min(count, 2)]]
        assert step["cum_log_probs"][0][0] == pytest.approx(sum(logprobs[:count]), abs=5e-3)
    assert [step["OUTPUT_0"] for step in got["text"]] == [
        [TEXTS[0] + tokenizer.decode(pad(first[:count], 4))] for count in range(1, 5)
    ]
    (error,) = got["errors"]
    assert "unknown model 'llama'" in error


@both
def test_the_server_describes_itself_and_its_models(triton, protocol):
    def ask(method, *arguments, **options):
        return triton("ask", protocol, method=method, arguments=arguments, **options)

    assert ask("is_server_live", with_key=False)
    assert ask("is_server_ready", with_key=False)
    assert ask("is_model_ready", "ensemble")
    assert not ask("is_model_ready", "llama")
    assert not ask("is_model_ready", "ensemble", "2")
    assert "binary_tensor_data" in ask("get_server_metadata")["extensions"]

    index = ask("get_model_repository_index")
    models = index["models"] if protocol == "grpc" else index
    assert {model["name"]: model["state"] for model in models} == dict.fromkeys(
        ("fastertransformer", "ensemble", "preprocessing", "postprocessing"), "READY"
    )

    inputs = {
        each["name"]: each for each in ask("get_model_metadata", "fastertransformer")["inputs"]
    }
    words = inputs["stop_words_list"]
    assert (words["datatype"], np.array(words["shape"], int).tolist()) == ("INT32", [-1, 2, -1])

    configs = {model["name"]: ask("get_model_config", model["name"]) for model in models}
    config = configs["ensemble"]["config"] if protocol == "grpc" else configs["ensemble"]
    required = [(i["name"], i["data_type"]) for i in config["input"] if not i.get("optional")]
    assert required == [("INPUT_0", "TYPE_STRING"), ("INPUT_1", "TYPE_UINT32")]
    assert config["max_batch_size"] == 1024


@both
def test_refusals_reach_the_client_as_its_own_errors(triton, prompts, protocol):
    inputs = id_inputs(prompts, (1, 1))
    with pytest.raises(Refused, match=r"(NOT_FOUND|404): unknown model 'gpt'"):
        triton("infer", protocol, model="gpt", inputs=inputs)
    inputs["request_prompt_embedding"] = ("FP16", np.zeros((2, 1, 768)).tolist())
    with pytest.raises(Refused, match=r"(INVALID_ARGUMENT|400): .*request_prompt_embedding.*soft"):
        triton("infer", protocol, model="fastertransformer", inputs=inputs)
    with pytest.raises(Refused, match=r"(UNAUTHENTICATED|401): .*API key"):
        triton("ask", protocol, method="get_server_metadata", with_key=False)
