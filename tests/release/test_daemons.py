"""The release's client, examples, configs and worker cache, against today's daemons."""

import json
import os
import subprocess
import sys
from types import SimpleNamespace

import pytest
from transformers import AutoTokenizer

from ftclient.terminal import plain_prose
from tests.release import witness
from tests.support.checkpoints import reference_greedy
from tests.support.cluster import BIN, PATIENCE_S, Daemon, free_port

pytestmark = pytest.mark.slow

SECRETS = {"FT_CLUSTER_TOKEN": "for-workers", "FT_API_KEY": "for-clients"}
FTCTL = [sys.executable, "-c", "from ftclient.cli import main; main()"]
# An editable install's finder would come before PYTHONPATH. Python's own finders are classes.
PATH_FIRST = "import sys; sys.meta_path.sort(key=lambda finder: not isinstance(finder, type))"


@pytest.fixture(scope="module")
def released(release, tmp_path_factory):
    """Runs a command on the release's packages, and returns its output."""
    packages = [str(release / name) for name in ("proto", "client", "coordinator", "worker")]
    (release / "proto/sitecustomize.py").write_text(PATH_FIRST)
    http, listen, cluster_listen = (f"127.0.0.1:{free_port()}" for _ in range(3))
    env = {key: value for key, value in os.environ.items() if not key.startswith("FT_")} | SECRETS
    env |= {"PYTHONPATH": os.pathsep.join(packages), "FT_STREAM_WEIGHTS": "1"}
    env |= {"FT_ADDRESS": listen, "OPENAI_BASE_URL": f"http://{http}/v1"}

    def run(*command, **options):
        return subprocess.check_output(command, env=env, timeout=PATIENCE_S, **options).decode()

    ports = {"http": http, "listen": listen, "cluster_listen": cluster_listen}
    folder = tmp_path_factory.mktemp("cluster")
    return SimpleNamespace(run=run, ports=ports, cache=folder / "cache", log=folder / "log")


@pytest.fixture(scope="module")
def testimony(release, released, tiny_llama):
    configs = [*release.glob("cluster_configs/*.yaml"), *release.glob("*/kubernetes/cluster.yaml")]
    said = released.run(sys.executable, witness.__file__, tiny_llama, released.cache, *configs)
    said = json.loads(said)
    assert said["source"].startswith(str(release)) and len(said["settings"]) == 5
    return said


@pytest.fixture(scope="module")
def run(release, released, testimony, tiny_llama):
    """As `released.run`, once today's daemons serve from the release's config and cache."""
    settings = released.ports | {"cache_dir": released.cache}
    command = [BIN / "ftcoord", f"--config={release}/cluster_configs/local.yaml"]
    command += [f"--model={tiny_llama}", *(f"--set={k}={v}" for k, v in settings.items())]
    coordinator = Daemon(command, released.log, SECRETS | {"FT_STREAM_WEIGHTS": "1"})
    try:
        released.run(*FTCTL, "status", "--wait")
        yield released.run
    finally:
        coordinator.end()
        print(coordinator.log)


@pytest.fixture(scope="module")
def expected(tiny_llama):
    """transformers' answer to a text or a chat."""
    tokenizer = AutoTokenizer.from_pretrained(tiny_llama)

    def answer(prompt, most):
        if isinstance(prompt, str):
            ids = tokenizer.encode(prompt)
        else:
            ids = tokenizer.apply_chat_template(prompt, add_generation_prompt=True).input_ids
        tokens = [*reference_greedy(tiny_llama, ids, most)[0], tokenizer.eos_token_id]
        return tokenizer.decode(tokens[: tokens.index(tokenizer.eos_token_id)])

    return answer


def test_every_flag_is_still_taken(testimony):
    assert "ftworker.cli --gpu" in testimony["flags"]
    assert set(testimony["flags"]) <= set(witness.flags())


def test_every_config_means_what_it_did(testimony, monkeypatch):
    for name, value in SECRETS.items():
        monkeypatch.setenv(name, value)
    for path, then in testimony["settings"].items():
        now = witness.settings(path)
        assert {key: now[key] for key in then} == then, path


def test_the_workers_serve_from_its_cache_alone(run, released, expected):
    answer = run(*FTCTL, "generate", "--raw", "--max-new-tokens=8", "one two")
    assert answer.strip() == plain_prose(expected("one two", 8)).strip()
    workers = json.loads(run(*FTCTL, "status", "--json"))["workers"]
    assert [int(worker["weight_bytes_received"]) for worker in workers] == [0, 0]
    assert "received" not in released.log.read_text()
    [listed, _] = subprocess.check_output(
        [BIN / "ftworker", "cache", f"--cache-dir={released.cache}"], text=True
    ).splitlines()
    assert listed.count("process ") == 2


def test_its_python_examples_run(run, release, expected):
    folder = release / "examples/python"
    answer = expected([{"role": "user", "content": "What is the capital of France?"}], 32)
    for name in ("stream.py", "openai_chat.py"):
        assert run(sys.executable, folder / name) == answer + "\n"
    prompts = ["The capital of France is", "Water boils at", "One, two, three,"]
    lines = [repr(prompt + expected(prompt, 8)) for prompt in prompts]
    assert run(sys.executable, folder / "concurrent_requests.py").splitlines() == lines


def test_its_node_example_runs_on_its_proto_file(run, release, expected):
    folder = release / "examples/node"
    run("npm", "ci", "--ignore-scripts", "--no-audit", "--no-fund", cwd=folder)
    assert run("node", folder / "generate.mjs", "the end") == expected("the end", 16) + "\n"


def test_its_ftctl_chats_benchmarks_and_drains(run, expected):
    answer = run(*FTCTL, "chat", "--max-new-tokens=6", input=b"hello\n")
    assert (
        answer.strip() == plain_prose(expected([{"role": "user", "content": "hello"}], 6)).strip()
    )
    assert json.loads(run(*FTCTL, "bench", "--json", "--prompt-tokens=4", "--new-tokens=4"))
    first, second = (w["name"] for w in json.loads(run(*FTCTL, "status", "--json"))["workers"])
    assert {first, second} == {min(first, second), f"{min(first, second)}-2"}
    run(*FTCTL, "drain", first)
    assert [w["name"] for w in json.loads(run(*FTCTL, "status", "--json"))["workers"]] == [second]
