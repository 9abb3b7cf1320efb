"""ftctl, the Python library and the examples, as a user runs them."""

import asyncio
import json
import shutil
import signal
import subprocess
import sys
from pathlib import Path

import pytest
from grpc_health.v1 import health_pb2, health_pb2_grpc
from rich.console import Console

import ftclient
from ftclient import display
from ftclient.answer import Answer
from ftclient.terminal import plain_prose
from tests.api.support import (
    CONTEXT,
    END_IDS,
    HELLO,
    KEY,
    TOKEN,
    VOCAB_SIZE,
    call,
    environment,
    ftctl,
    say,
)
from tests.support.cluster import BIN, Cluster

ROOT = Path(__file__).parents[2]


def shown(client, prompt, tokens):
    text = plain_prose(client.generate(prompt, max_new_tokens=tokens).outputs[0].text)
    return text if text.endswith("\n") else text + "\n"


def test_tokenize_and_detokenize_agree_with_transformers(client, tokenizer):
    text = "<|start|>the 🙂 there"
    assert client.tokenize(text) == tokenizer.encode(text)
    assert client.detokenize(tokenizer.encode(text)) == text
    assert client.tokenize(HELLO) == tokenizer.apply_chat_template(HELLO).input_ids
    model = client.model()
    assert (model.vocab_size, model.max_context) == (VOCAB_SIZE, CONTEXT)
    assert (model.end_ids, model.has_chat_template) == (END_IDS, True)


def test_the_async_client_gives_what_the_blocking_one_does(locked, keyholder):
    settings = {"max_new_tokens": 6, "seed": 2, "request_id": "mine"}
    expected = keyholder.generate([1, 2], **settings)

    async def main():
        ca = locked.settings["tls"]["ca"]
        async with ftclient.AsyncClient(locked.address, api_key=KEY, tls_ca=ca) as client:
            assert await client.generate([1, 2], **settings) == expected
            pieces = [response async for response in client.stream([1, 2], **settings)]
            ids = [token for piece in pieces for token in piece.outputs[0].token_ids]
            assert ids == expected.outputs[0].token_ids
            assert (pieces[-1].request_id, pieces[-1].usage) == ("mine", expected.usage)
            assert await client.model() == keyholder.model()
            assert (await client.status()).ready
            with pytest.raises(ftclient.Error, match="needs a tokenizer"):
                await client.tokenize("text")
            with pytest.raises(ftclient.Error, match="nobody"):
                await client.drain("nobody", cluster_token=TOKEN)

    asyncio.run(main())


def test_a_misspelt_setting_is_not_ignored(client):
    with pytest.raises(TypeError, match="max_tokens"):
        client.generate("a", max_tokens=3)
    with pytest.raises(TypeError, match="tools"):
        client.generate("a", tools=[{"name": "f"}])


def test_generate_uses_the_chat_template_unless_raw(cluster, client):
    flags = ["--max-new-tokens", 12]
    assert ftctl(cluster, "generate", "hello", *flags).stdout == shown(client, HELLO, 12)
    raw = ftctl(cluster, "generate", "-", "--raw", *flags, stdin="hello")
    assert (raw.returncode, raw.stdout) == (0, shown(client, "hello", 12))


def test_chat_remembers_until_cleared(cluster, client):
    answer = client.generate(HELLO, max_new_tokens=6).outputs[0].text
    longer = [*HELLO, {"role": "assistant", "content": answer}, *HELLO]
    result = ftctl(cluster, "chat", "--max-new-tokens", 6, stdin="hello\nhello\n/clear\nhello\n")
    assert result.stdout == "".join(shown(client, chat, 6) for chat in (HELLO, longer, HELLO))


def test_chat_takes_input_that_is_not_utf8(cluster, client):
    command = [BIN / "ftctl", "chat", "--max-new-tokens=6"]
    strict = environment(cluster, PYTHONIOENCODING="utf-8:strict")
    printed = subprocess.check_output(command, env=strict, input=b"a\xff\n", timeout=120)
    assert printed.decode() == shown(client, [{"role": "user", "content": "a\ufffd"}], 6)


def test_a_model_cannot_drive_the_terminal(client, tokenizer, capsys):
    Answer().stream(client, HELLO, say(tokenizer, "<think>\x07</think>\x1b[2J<|end|>"))
    assert tuple(capsys.readouterr()) == ("\\x1b[2J\n", "\\x07\n")


def test_status_draws_names_as_plain_text_with_rates_and_progress():
    name = "[red]w\x1b[2J"
    worker = {"name": name, "stage": 0, "state": "WORKER_STATE_LOADING", "load_progress": 0.4}
    fields = {"model": name, "reason": name, "events": [{"text": name}], "kv_blocks_total": 8}
    earlier = ftclient.ClusterStatus(workers=[worker], **fields)
    now = ftclient.ClusterStatus(workers=[worker | {"busy_s": 1}], tokens_generated=50, **fields)
    console = Console(width=200, color_system=None)
    with console.capture() as capture:
        console.print(display.draw(now, display.Earlier(earlier, seconds_ago=2)))
    assert capture.get().count("[red]w\\x1b[2J") == 5
    assert all(fact in capture.get() for fact in ("25.0 tokens/s", "loading 40%", " 50%"))


def drawn(**fields):
    console = Console(width=200, color_system=None)
    with console.capture() as capture:
        console.print(display.draw(ftclient.ClusterStatus(ready=True, **fields)))
    return [" ".join(line.split()) for line in capture.get().splitlines()]


def test_status_names_replicas_only_where_there_are_several():
    replica = {"ready": True, "running": 3, "kv_blocks_used": 1, "kv_blocks_total": 2}
    a, b = ({"name": name, "stage": 0, "state": "WORKER_STATE_SERVING"} for name in "ab")
    spare = {"name": "c", "state": "WORKER_STATE_SPARE", "quarantine_s": 41.5}
    assert drawn(workers=[a | {"replica": 0}], replicas=[replica]) == drawn(workers=[a])

    workers = [a | {"replica": 0}, b | {"replica": 2}, spare]
    assert drawn(workers=workers, replicas=[replica, {"index": 2}])[2:] == [
        "replica 0 prompt -> [a] -> tokens running 3 KV #####..... 50%",
        "replica 2 prompt -> [b] -> tokens not ready",
        "",
        "replica stage worker state device layers memory tokens",
        "0 0 a serving - 0.0/0.0 GiB 0",
        "2 0 b serving - 0.0/0.0 GiB 0",
        "- - c spare, quarantined for 42 s - 0.0/0.0 GiB 0",
    ]


def test_status_says_how_the_first_worker_joins():
    assert drawn(join_command="ftworker") == ["ready", "a worker joins with: ftworker"]
    assert drawn() == ["ready"]


def test_status_as_json_has_every_field_as_a_number(cluster):
    status = json.loads(ftctl(cluster, "status", "--json").stdout)
    assert list(status) == list(ftclient.ClusterStatus.DESCRIPTOR.fields_by_name)
    assert (status["ready"], status["queued"]) == (True, 0)
    assert [(w["stage"], w["state"], type(w["tokens_computed"])) for w in status["workers"]] == [
        (stage, "WORKER_STATE_SERVING", int) for stage in (0, 1)
    ]


def test_watch_repeats_until_interrupted(cluster):
    command = [BIN / "ftctl", "status", "--watch"]
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    with subprocess.Popen(command, env=environment(cluster), **pipes) as watcher:
        try:
            assert any("tokens/s" in line for line in watcher.stdout)
            assert any("w0" in line and "w1" in line for line in watcher.stdout)
        finally:
            watcher.send_signal(signal.SIGINT)
        assert "Traceback" not in watcher.communicate()[1]


def test_a_mistake_gets_one_line_and_status_2(cluster, locked):
    tls = ["--tls-ca", locked.settings["tls"]["ca"]]
    for result, cause in [
        (ftctl(cluster, "generate", "a", "--temperature", "nan"), "temperature must be"),
        (ftctl(cluster, "--address", "nowhere", "status"), "HOST:PORT"),
        (ftctl(locked, "status"), f"cannot reach {locked.address}"),
        (ftctl(locked, *tls, "status", "--wait"), "FT_API_KEY"),
        (ftctl(locked, *tls, "drain", "w0", FT_API_KEY=KEY), "FT_CLUSTER_TOKEN"),
        (ftctl(locked, *tls, "chat", FT_API_KEY=KEY), "no chat template"),
    ]:
        [line] = result.stderr.splitlines()
        assert (result.returncode, result.stdout, cause in line) == (2, "", True), line


def test_the_client_starts_without_the_heavy_libraries():
    heavy = {"torch", "numpy", "rich", "pydantic", "prompt_toolkit"}
    code = f"import sys, ftclient.cli; print({heavy} & {{*sys.modules}})"
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "set()\n"


@pytest.mark.slow
def test_an_operator_waits_for_the_cluster_and_drains_a_worker(tmp_path, model):
    with Cluster(tmp_path, model, stages="auto", wait=False) as cluster:
        command = [BIN / "ftctl", "status", "--wait"]
        pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
        with subprocess.Popen(command, env=environment(cluster), **pipes) as waiter:
            try:
                assert any("worker" in line for line in waiter.stderr)
                check = health_pb2_grpc.HealthStub(cluster.channel).Check
                health = check(health_pb2.HealthCheckRequest(), wait_for_ready=True, timeout=60)
                assert health.status == health_pb2.HealthCheckResponse.NOT_SERVING
                assert call(cluster, "GET", "/health")[0] == 503
                assert call(cluster, "GET", "/health/live")[0] == 200
                body = {"prompt": "a", "stream": True}
                assert call(cluster, "POST", "/v1/completions", body)[0] == 503
                cluster.start_worker("w0")
                assert "[w0]" in waiter.communicate()[0]
            finally:
                waiter.kill()
        assert waiter.returncode == 0

        assert ftctl(cluster, "drain", "w0").returncode == 2  # nobody else could hold the model
        cluster.start_worker("w1")
        cluster.wait_until(lambda status: len(status.workers) == 2)
        assert ftctl(cluster, "drain", "w0").returncode == 0
        assert [worker.name for worker in cluster.wait_ready(stages=1).workers] == ["w1"]


def run_example(cluster, *command):
    variables = environment(cluster, OPENAI_BASE_URL=f"{cluster.url}/v1")
    return subprocess.check_output(command, env=variables, timeout=120).decode()


@pytest.mark.slow
def test_the_python_examples_run(cluster, client):
    folder = ROOT / "examples/python"
    question = [{"role": "user", "content": "What is the capital of France?"}]
    answer = client.generate(question, max_new_tokens=32).outputs[0].text
    for name in ("stream.py", "openai_chat.py"):
        assert run_example(cluster, sys.executable, folder / name) == answer + "\n"
    assert run_example(cluster, sys.executable, folder / "concurrent_requests.py").count("\n") == 3


@pytest.mark.slow
def test_the_node_example_needs_only_the_proto_file(cluster, client, tmp_path):
    proto, example = "proto/ftcluster/v1/inference.proto", tmp_path / "examples/node"
    (tmp_path / proto).parent.mkdir(parents=True)
    shutil.copy(ROOT / proto, tmp_path / proto)
    shutil.copytree(ROOT / "examples/node", example, ignore=shutil.ignore_patterns("node_modules"))
    install = ["npm", "ci", "--ignore-scripts", "--no-audit", "--no-fund"]
    subprocess.run(install, cwd=example, check=True)
    answer = client.generate("the end", max_new_tokens=16).outputs[0].text
    assert run_example(cluster, "node", example / "generate.mjs", "the end") == answer + "\n"
