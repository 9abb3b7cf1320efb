"""Bad input gets its protocol's error, naming the field, and disturbs no other request."""

import json
import math
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import grpc
import pytest

import ftclient
from ftcluster.v1 import inference_pb2
from ftcoord.api.lengths import max_new_tokens
from ftcoord.api.params import RequestParams
from tests.api.support import CONTEXT, HELLO, KEY, VOCAB_SIZE, WEATHER, call, connect
from tests.support.cluster import request, wait_for
from tests.support.streams import transcript

Code = grpc.StatusCode
MIB = 1 << 20
TOO_LONG = f"This model's maximum context length is {CONTEXT} tokens, output included, but "


@contextmanager
def refused(code, text):
    with pytest.raises(ftclient.Error, match=text) as refusal:
        yield
    assert refusal.value.code == code


@pytest.fixture(scope="module", autouse=True)
def good_streams(cluster):
    """One after another runs beside the tests here, and each must match an undisturbed run."""
    good = {"prompt": [5, 6], "max_new_tokens": 200, "sampling": {"temperature": 2, "seed": 11}}
    expected, done = transcript(cluster.stream(**good)), threading.Event()

    def repeat():
        while not done.is_set():
            assert transcript(cluster.stream(**good)) == expected

    with ThreadPoolExecutor(1) as pool:
        repeating = pool.submit(repeat)
        yield
        done.set()
    repeating.result()
    assert cluster.wait_clean().failovers == 0
    assert "Traceback" not in cluster.coordinator.log


@pytest.mark.parametrize(
    ("field", "settings"),
    [
        ("prompt", {"prompt": ""}),
        ("prompt", {"prompt": "Z" * CONTEXT}),
        ("prompt", {"prompt": "Z" * (8 * MIB)}),
        ("prompt_ids", {"prompt": []}),
        ("prompt_ids", {"prompt": [1, VOCAB_SIZE]}),
        ("prompt_ids", {"prompt": [-1]}),
        ("prompt_ids", {"prompt": [1] * MIB}),
        ("max_new_tokens", {"max_new_tokens": 0}),
        ("max_new_tokens", {"max_new_tokens": CONTEXT}),
        ("min_new_tokens", {"max_new_tokens": 4, "min_new_tokens": 5}),
        ("request_id", {"request_id": "é" * 9000}),
        *(
            (name, {name: value})
            for name in ("temperature", "top_p", "min_p", "repetition_penalty")
            for value in (math.nan, math.inf, -1, 1e-46, 1e39)
        ),
        *(
            (name, {name: value})
            for name in ("presence_penalty", "frequency_penalty", "length_penalty")
            for value in (math.nan, -math.inf, 1e39)
        ),
        ("top_p", {"top_p": 0}),
        ("top_p", {"top_p": 1.5}),
        ("repetition_penalty", {"repetition_penalty": 0}),
        ("top_k", {"top_k": 2**31}),
        ("logit_bias", {"logit_bias": {VOCAB_SIZE: 1}}),
        ("logit_bias", {"logit_bias": {1: math.nan}}),
        ("logit_bias", {"logit_bias": dict.fromkeys(range(20_000), 1)}),
        ("bad_words", {"bad_words": [[]]}),
        ("bad_words", {"bad_words": [[VOCAB_SIZE, 1]]}),
        ("bad_words", {"bad_words": [[1]] * 5000}),
        ("bad_words", {"bad_words": [[token] for token in range(VOCAB_SIZE)]}),
        ("bad_words", {"bad_words": [[1] * 256] * 1025}),
        ("stop_ids", {"stop_ids": [[1, 2]] * 512, "stop": "a", "n": 256}),
        ("min_new_tokens", {"end_ids": range(VOCAB_SIZE), "min_new_tokens": 1}),
        ("end_ids", {"end_ids": [-1]}),
        ("stop", {"stop": [""]}),
        ("stop", {"stop": ["a"] * 257}),
        ("stop", {"stop": ["a" * 1025]}),
        ("stop_ids", {"stop_ids": [[]]}),
        ("stop_ids", {"stop_ids": [[1] * 257]}),
        ("top_logprobs", {"top_logprobs": 129}),
        ("top_logprobs", {"prompt": [1] * 9000, "prompt_logprobs": True, "top_logprobs": 128}),
        ("n", {"n": 0}),
        ("n", {"n": 257}),
        ("n", {"n": 3, "beam_width": 2}),
        ("beam_width", {"beam_width": 0}),
        ("beam_width", {"beam_width": 65}),
        ("beam_width", {"beam_width": 2, "end_ids": range(200)}),
        ("temperature", {"beam_width": 2, "temperature": 0.7}),
        ("top_p", {"beam_width": 2, "top_p": 0.9}),
        (r"messages\[0\].role", {"prompt": [{"content": "a"}]}),
        ("tools", {"prompt": HELLO, "tools": [{"name": ""}]}),
        ("tool_choice", {"prompt": HELLO, "tools": [WEATHER], "tool_choice": "any"}),
        ("tool_choice", {"prompt": HELLO, "tool_choice": "required"}),
        ("tool_name", {"prompt": HELLO, "tools": [WEATHER], "tool_name": "time"}),
        ("regex", {"prompt": HELLO, "regex": "("}),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_grpc_names_the_field(client, field, settings):
    settings = {"prompt": [1]} | settings
    with refused(Code.INVALID_ARGUMENT, f"^({TOO_LONG})?{field} "):
        client.generate(**settings)
    with refused(Code.INVALID_ARGUMENT, f"^({TOO_LONG})?{field} "):
        next(client.stream(**settings))


def test_one_call_s_answer_has_a_limit_whatever_makes_it_large(cluster):
    wide = {"prompt": "a", "n": 16, "logprobs": 128}
    for param, body in [
        ("max_tokens", wide | {"max_tokens": 32_000}),
        ("max_tokens", {"prompt": ["a"] * 1024, "max_tokens": 32_000}),
        ("max_tokens", {"messages": HELLO, "n": 32, "logprobs": True, "top_logprobs": 128}),
        ("logprobs", {"prompt": [[5] * 8000] * 9, "echo": True, "logprobs": 128, "max_tokens": 0}),
    ]:
        status, answer = call(cluster, "POST", CHAT if "messages" in body else COMPLETE, body)
        assert (status, answer["error"]["param"]) == (400, param)
        assert "limited to 8388608 entries" in answer["error"]["message"]


def test_an_unset_length_is_cut_to_what_the_answer_s_limit_leaves():
    params = RequestParams([1], n=256)
    assert max_new_tokens(params, 1, 131_072) == 8_388_608 // 256
    assert max_new_tokens(params, 1, 4096) is None


def test_other_grpc_mistakes(cluster, client):
    with refused(Code.NOT_FOUND, "serves the model"):
        client.generate([1], model="🙂" * 9000)
    with refused(Code.NOT_FOUND, "nobody"):
        client.drain("nobody")
    with refused(Code.INVALID_ARGUMENT, "^ids "):
        client.detokenize([VOCAB_SIZE])
    with refused(Code.INVALID_ARGUMENT, "no narrators"):
        client.generate([{"role": "narrator"}])
    with refused(Code.RESOURCE_EXHAUSTED, "larger than max"):
        client.generate("Z" * (16 * MIB))
    with pytest.raises(grpc.RpcError, match="prompt is missing"):
        cluster.inference.Generate(inference_pb2.GenerateRequest())


COMPLETE, CHAT = "/v1/completions", "/v1/chat/completions"
TOOLS = [{"type": "function", "function": WEATHER}]


@pytest.mark.parametrize(
    ("path", "param", "body"),
    [
        *(
            (COMPLETE, "prompt", {"prompt": p})
            for p in (None, 1, [], [[]], [1, "a"], [1.0], [True])
        ),
        (COMPLETE, "prompt", {"prompt": [10**30]}),
        (COMPLETE, "prompt", {"prompt": "\ud800"}),
        (COMPLETE, "prompt", {"prompt": ["fine", ""]}),
        (COMPLETE, "prompt", {"prompt": ["a"] * 1025}),
        (COMPLETE, "max_tokens", {"max_tokens": -1}),
        (COMPLETE, "max_tokens", {"max_tokens": "9"}),
        (COMPLETE, "max_tokens", {"max_tokens": 10**30}),
        (COMPLETE, "min_tokens", {"min_tokens": -1}),
        (COMPLETE, "temperature", {"temperature": math.nan}),
        (COMPLETE, "temperature", {"temperature": 10**400}),
        (COMPLETE, "seed", {"seed": 2**64}),
        (COMPLETE, "top_k", {"top_k": -2}),
        (COMPLETE, "n", {"n": 10**9}),
        (COMPLETE, "n", {"prompt": ["a"] * 17, "n": 256}),
        (COMPLETE, "n", {"prompt": [1] * 1000, "echo": True, "logprobs": 128, "n": 10}),
        (COMPLETE, "logprobs", {"logprobs": -1}),
        (COMPLETE, "logit_bias", {"logit_bias": {"1": 1, "01": 2}}),
        (COMPLETE, "logit_bias", {"logit_bias": {"one": 1}}),
        (COMPLETE, "logit_bias", {"logit_bias": {"1": [1]}}),
        (
            COMPLETE,
            "logit_bias",
            {"prompt": ["a"] * 1024, "logit_bias": dict.fromkeys(range(257), 1)},
        ),
        (COMPLETE, "stop", {"stop": "\udc00"}),
        (COMPLETE, "stop[0]", {"stop": [1]}),
        (COMPLETE, "stop_token_ids", {"stop_token_ids": [VOCAB_SIZE]}),
        (COMPLETE, "suffix", {"suffix": "end"}),
        (COMPLETE, "best_of", {"best_of": 3}),
        (COMPLETE, "guided_regex", {"guided_regex": "("}),
        (COMPLETE, None, {"\ud800": 1}),
        (CHAT, "messages", {"messages": None}),
        (CHAT, "messages", {"messages": []}),
        (CHAT, "messages[0]", {"messages": ["hello"]}),
        (CHAT, "messages", {"messages": [{"role": "user", "content": "\ud800"}]}),
        (CHAT, "messages[0].content", {"messages": [HELLO[0] | {"content": [{"type": "file"}]}]}),
        (CHAT, "top_logprobs", {"top_logprobs": 2}),
        (CHAT, "tools[0].type", {"tools": [{"type": "web_search"}]}),
        (CHAT, None, {"chat_template_kwargs": {"chat_template": "{{ 1 }}"}}),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_openai_names_the_parameter(cluster, path, param, body):
    base = {"prompt": "a"} if path == COMPLETE else {"messages": HELLO}
    for stream in (False, True):
        status, answer = call(cluster, "POST", path, base | body | {"stream": stream})
        error = answer["error"]
        assert (status, error["type"], error["param"]) == (400, "invalid_request_error", param)
        assert error["message"].removeprefix(TOO_LONG).startswith(param or "")


def test_an_image_is_refused_by_name(cluster):
    image = {"type": "image_url", "image_url": {"url": "data:image/png;base64,"}}
    content = [{"type": "text", "text": "What is this?"}, image]
    status, answer = call(cluster, "POST", CHAT, {"messages": [HELLO[0] | {"content": content}]})
    assert status == 400
    assert "'image_url' is not supported" in answer["error"]["message"]


@pytest.mark.parametrize(
    ("status", "method", "path", "body"),
    [
        *((400, "POST", COMPLETE, b) for b in (b"", b"{", b"[]", b"\xff", b"[" * 100_000)),
        (400, "POST", COMPLETE, b'{"n": ' + b"9" * 5000 + b"}"),
        (413, "POST", COMPLETE, b'{"prompt": [' + b"1," * (3 * MIB) + b"1]}"),
        (413, "POST", COMPLETE, b'{"prompt": [' + b"[]," * (MIB // 4) + b"[]]}"),
        (413, "POST", COMPLETE, b" " * (16 * MIB + 1)),
        (413, "POST", COMPLETE, [b" " * MIB] * 17),  # chunked, so with no declared length
        (404, "POST", "/v1/embeddings", b"{}"),
        (405, "GET", COMPLETE, None),
    ],
    ids=lambda value: str(value) if isinstance(value, int) else "",
)
def test_malformed_http_gets_openais_error_shape(cluster, status, method, path, body):
    got, answer = call(cluster, method, path, body)
    assert (got, set(answer["error"])) == (status, {"message", "type", "param", "code"})


def test_an_upload_that_stalls_holds_up_nobody(cluster, client):
    connection = connect(cluster)
    connection.request("POST", COMPLETE, b"{", {"content-length": "1000"})
    assert call(cluster, "POST", COMPLETE, {"prompt": "a", "max_tokens": 1})[0] == 200
    connection.close()


@pytest.mark.parametrize("hidden_in", ["prompt", "reasoning"])
def test_huge_prompts_wait_for_each_other_and_for_nobody_else(cluster, client, hidden_in):
    text = "the quick brown fox " * 50_000  # short enough to be tokenized before it is refused
    chat = {"chat": {"messages": [{"role": "assistant", "reasoning": text}]}}
    huge = inference_pb2.GenerateRequest(**({"prompt": text} if hidden_in == "prompt" else chat))
    calls = [cluster.inference.Generate.future(huge) for _ in range(64)]
    wait_for(lambda: any(each.done() for each in calls))
    assert client.generate(HELLO, max_new_tokens=1).usage.new_tokens == 1
    errors = [each.exception() for each in calls if not each.cancel()]
    assert len(errors) < len(calls) / 2
    assert all("maximum context length" in error.details() for error in errors)


def test_a_model_with_no_tokenizer_serves_ids_only(locked, keyholder):
    for field, settings in [
        ("prompt", {"prompt": "text"}),
        ("messages", {"prompt": HELLO}),
        ("stop", {"prompt": [1], "stop": "a"}),
    ]:
        with refused(Code.INVALID_ARGUMENT, f"^{field} needs a tokenizer"):
            keyholder.generate(**settings)
    [expected] = keyholder.generate([1], max_new_tokens=4, seed=1).outputs
    body = {"prompt": [1], "max_tokens": 4, "seed": 1, "echo": True, "logprobs": 0}
    [choice] = call(locked, "POST", COMPLETE, body, KEY)[1]["choices"]
    assert choice["token_ids"] == expected.token_ids
    assert choice["logprobs"]["tokens"] == [f"token_id:{t}" for t in [1, *expected.token_ids]]


def test_more_outputs_than_can_run_are_refused(keyholder):
    for field in ("n", "beam_width"):
        with refused(Code.INVALID_ARGUMENT, f"^{field} must be from 1 to 2,"):
            keyholder.generate([1], **{field: 3})


def test_a_full_queue_refuses_on_both_ports_and_then_recovers(locked, keyholder):
    endless = request([1], sampling={"temperature": 2})
    calls = []
    for count in range(1, 5):
        calls.append(locked.inference.Generate.future(endless, metadata=locked.metadata))
        locked.wait_until(lambda status, count=count: status.running + status.queued == count)
    with refused(Code.RESOURCE_EXHAUSTED, "queue"):
        keyholder.generate([1])
    status, answer = call(locked, "POST", COMPLETE, {"prompt": [1], "stream": True}, KEY)
    assert (status, answer["error"]["type"]) == (429, "rate_limit_error")

    # A list is taken whole or not at all.
    assert call(locked, "POST", COMPLETE, json.dumps({"prompt": [[1], [2]]}), KEY)[0] == 429
    assert locked.status().queued == 2
    for waiting in calls:
        waiting.cancel()
    locked.wait_clean()
    assert keyholder.generate([1], max_new_tokens=1).usage.new_tokens == 1
