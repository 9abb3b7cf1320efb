"""What ends an output, what a stream shows on the way, and what becomes of a client that leaves."""

import asyncio
import json
import socket

import grpc
import pytest
import transformers

import ftclient
from ftcluster.v1.inference_pb2 import FINISH_REASON_END_ID as END_ID
from ftcluster.v1.inference_pb2 import FINISH_REASON_LENGTH as LENGTH
from ftcluster.v1.inference_pb2 import FINISH_REASON_STOP as STOP
from tests.api.support import CONTEXT, END_IDS, HELLO, QWEN_CALL, WEATHER, connect, say
from tests.support.cluster import Cluster, request

END = "<|end|>"
ENDLESS = {"temperature": 2, "ignore_eos": True}


def streamed(client, prompt, **settings):
    """The texts of a stream's messages and the whole output, which must agree."""
    pieces = [response.outputs[0] for response in client.stream(prompt, **settings)]
    [whole] = client.generate(prompt, **settings).outputs
    assert "".join(piece.text for piece in pieces) == whole.text
    assert "".join(piece.reasoning for piece in pieces) == whole.reasoning
    assert [token for piece in pieces for token in piece.token_ids] == whole.token_ids
    *running, last = [piece.finish_reason for piece in pieces]
    assert (any(running), last) == (False, whole.finish_reason)
    return [piece.text for piece in pieces], whole


def test_an_end_id_is_in_the_ids_and_not_in_the_text(client, tokenizer):
    _, output = streamed(client, "go", **say(tokenizer, "AB", END, "C"))
    assert (output.text, output.finish_reason) == ("AB", END_ID)
    assert output.token_ids == tokenizer.encode("AB" + END)


@pytest.mark.parametrize("end_id", END_IDS)
def test_the_end_ids_of_every_file_stop(client, end_id):
    _, output = streamed(client, "go", logit_bias={end_id: 1000}, max_new_tokens=3)
    assert (output.token_ids, output.finish_reason) == ([end_id], END_ID)


def test_ignore_eos_spares_only_the_models_own_end_ids(client, tokenizer):
    settings = say(tokenizer, "A", END, "BCD") | {"ignore_eos": True, "end_ids": [ord("C")]}
    _, output = streamed(client, "go", **settings)
    assert (output.text, len(output.token_ids), output.finish_reason) == ("AB", 4, END_ID)


def test_no_part_of_a_stop_string_is_streamed(client, tokenizer):
    _, output = streamed(client, "go", stop=["DEX", "CDE"], **say(tokenizer, "ABCDEF"))
    assert (output.text, output.matched_stop, output.finish_reason) == ("AB", "CDE", STOP)


def test_a_stop_string_may_end_inside_a_token(client, tokenizer):
    _, output = streamed(client, "go", stop="A<thi", **say(tokenizer, "BA<think>C"))
    assert output.text == "B"


@pytest.mark.parametrize(("pieces", "reason"), [(["ABC"], LENGTH), (["ABC", END], END_ID)])
def test_a_near_miss_is_flushed_at_the_end(client, tokenizer, pieces, reason):
    settings = say(tokenizer, *pieces) | {"stop": "BCD", "max_new_tokens": 2 + len(pieces)}
    _, output = streamed(client, "go", **settings)
    assert (output.text, output.finish_reason) == ("ABC", reason)


def test_stop_ids_stay_in_the_output(client, tokenizer):
    _, output = streamed(client, "go", stop_ids=[b"AC", b"BC"], **say(tokenizer, "ABCD"))
    assert (output.text, output.finish_reason) == ("ABC", STOP)


def test_min_new_tokens_masks_every_end_id_and_counts_only_new_tokens(client, tokenizer):
    settings = say(tokenizer, END, "Z", "ABCD") | {"end_ids": [ord("Z")], "min_new_tokens": 3}
    _, output = streamed(client, "a prompt that is longer than that", **settings)
    assert (output.text, output.finish_reason) == ("ABC", END_ID)


def test_min_new_tokens_holds_off_stop_strings(client, tokenizer):
    settings = say(tokenizer, "ABCDEF") | {"stop": ["B", "E"], "min_new_tokens": 3}
    _, output = streamed(client, "go", **settings)
    assert (output.text, output.matched_stop) == ("ABCD", "E")


def test_emoji_and_chinese_stream_whole(client, tokenizer):
    texts, output = streamed(client, "go", **say(tokenizer, "🙂中国", END))
    assert len(output.token_ids) == 11
    assert "".join(texts) == "🙂中国"


@pytest.mark.slow
def test_a_sentencepiece_model_keeps_its_spaces(tmp_path, model):
    pieces = ["<unk>", "<s>", "</s>", "▁Hello", "▁big", "▁wor", "ld", "<0xC3>", "<0xA9>", "▁", "a"]
    vocab = {piece: token for token, piece in enumerate(pieces)}
    llama = transformers.LlamaTokenizer(vocab=vocab, merges=[])
    llama.save_pretrained(tmp_path / "tokenizer")
    script = {"logit_bias": {t: 1000.0 * (9 - t) for t in range(4, 9)}, "presence_penalty": 1e6}
    with (
        Cluster(tmp_path, model, workers=1, tokenizer=tmp_path / "tokenizer") as cluster,
        ftclient.Client(cluster.address) as client,
    ):
        _, output = streamed(client, [1, 3], max_new_tokens=5, **script)
    assert "Hello" + output.text == llama.decode([3, *output.token_ids]) == "Hello big worldé"


def test_grpc_chat_keeps_reasoning_and_tool_calls_apart(client, tokenizer):
    settings = say(tokenizer, "<think>AB</think>C", *QWEN_CALL, END)
    _, output = streamed(client, HELLO, tools=[WEATHER], **settings)
    [call] = output.tool_calls
    assert (output.reasoning, output.text, call.name) == ("AB", "C", "weather")
    assert json.loads(call.arguments) == {"city": "Paris"}


def leave_grpc_stream(cluster, running):
    with ftclient.Client(cluster.address) as client:
        stream = client.stream([1], **ENDLESS)
        next(stream)
        stream.close()
        cluster.wait_clean()  # while the connection is still up


def cancel_grpc_call(cluster, running):
    call = cluster.inference.Generate.future(request([1], sampling={"temperature": 2}))
    running()
    call.cancel()


def close_grpc_channel(cluster, running):
    with ftclient.Client(cluster.address) as client:
        stream = client.stream([1], n=3, **ENDLESS)
        next(stream)


def pass_deadline(cluster, running):
    with (
        ftclient.Client(cluster.address, timeout_s=0.5) as client,
        pytest.raises(ftclient.Error) as refusal,
    ):
        client.generate([1], **ENDLESS)
    assert refusal.value.code == grpc.StatusCode.DEADLINE_EXCEEDED


def cancel_asyncio_task(cluster, running):
    async def main():
        async with ftclient.AsyncClient(cluster.address) as client:
            task = asyncio.create_task(client.generate([1], **ENDLESS))
            await asyncio.to_thread(running)
            task.cancel()
            await asyncio.to_thread(cluster.wait_clean)

    asyncio.run(main())


def post_endless(cluster, **body):
    connection = connect(cluster)
    body = {"prompt": [[1], [2]], "max_tokens": CONTEXT - 1} | ENDLESS | body
    connection.request("POST", "/v1/completions", json.dumps(body))
    return connection


def drop_http_call(cluster, running, stream=False):
    connection = post_endless(cluster, stream=stream)
    running()
    connection.close()


def drop_http_stream(cluster, running):
    drop_http_call(cluster, running, stream=True)


@pytest.mark.parametrize(
    "vanish",
    [
        leave_grpc_stream,
        cancel_grpc_call,
        close_grpc_channel,
        pass_deadline,
        cancel_asyncio_task,
        drop_http_call,
        drop_http_stream,
    ],
)
def test_a_client_that_vanishes_stops_the_work(cluster, vanish):
    before = cluster.wait_clean().tokens_generated
    vanish(cluster, lambda: cluster.wait_until(lambda status: status.tokens_generated > before))
    assert cluster.wait_clean().tokens_generated - before < CONTEXT // 4
    assert "Traceback" not in cluster.coordinator.log


@pytest.mark.slow
def test_clients_that_stop_reading_delay_nobody_and_lose_nothing(cluster, client):
    tokens, heavy = 600, {"temperature": 2, "seed": 1}
    before = cluster.wait_clean().tokens_generated
    # Each is far more than the buffers between the server and a reader hold.
    over_grpc = cluster.stream([1], max_new_tokens=tokens, top_logprobs=128, n=4, sampling=heavy)
    over_http = connect(cluster)
    over_http.connect()
    over_http.sock.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 1 << 16)
    body = {"prompt": [1], "max_tokens": tokens, "logprobs": 128, "n": 4, "ignore_eos": True}
    body |= heavy | {"stream": True, "return_token_ids": True}
    over_http.request("POST", "/v1/completions", json.dumps(body))
    cluster.wait_until(lambda status: status.tokens_generated == before + 8 * tokens)

    expected = cluster.generate([1], max_new_tokens=tokens, sampling=heavy).token_ids
    outputs = [output for response in over_grpc for output in response.outputs]
    assert [t for output in outputs if output.index == 0 for t in output.token_ids] == expected
    lines = [line for line in over_http.getresponse() if line.startswith(b"data: {")]
    choices = [json.loads(line[6:])["choices"][0] for line in lines]
    assert [t for c in choices if c["index"] == 0 for t in c["token_ids"]] == expected
    assert len(choices) < 4 * tokens  # what piled up was merged
