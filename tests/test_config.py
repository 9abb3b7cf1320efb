"""cluster.yaml, `--set` and the environment give the cluster that was meant, or one clear line."""

import re
from pathlib import Path

import pytest
from pydantic import ValidationError

from ftcluster.errors import UserError
from ftcluster.network import Address
from ftcluster.security import Tls
from ftcoord.config import Config, ManualStage, RayConfig
from ftcoord.config_file import load_config

ROOT = Path(__file__).parent.parent
SECRET = "hunter2hunter2"

PLAIN = """\
model: org/model
aliases: [café]
stages: 2
failure_timeout_s: 2.5
prefix_cache: false
listen: 127.0.0.1:9001
"""


@pytest.fixture(autouse=True)
def no_secrets_in_the_environment(monkeypatch):
    monkeypatch.delenv("FT_CLUSTER_TOKEN", raising=False)
    monkeypatch.delenv("FT_API_KEY", raising=False)


@pytest.fixture
def load(tmp_path):
    def load(content, *settings):
        path = tmp_path / "cluster.yaml"
        path.write_bytes(content if isinstance(content, bytes) else content.encode())
        return load_config(path, settings)

    return load


@pytest.fixture
def refusal(load, tmp_path):
    def refusal(content, *settings):
        with pytest.raises(UserError) as raised:
            load(content, *settings)
        message = str(raised.value).replace(f"{tmp_path}/", "")
        assert "\n" not in message
        return message

    return refusal


@pytest.mark.parametrize(
    "saved",
    [
        pytest.param(PLAIN, id="plain"),
        pytest.param(PLAIN.encode("utf-8-sig"), id="byte-order mark"),
        pytest.param(PLAIN.encode("utf-16"), id="UTF-16"),
        pytest.param(PLAIN.replace("\n", "\r\n"), id="Windows line ends"),
        pytest.param(PLAIN.replace("\n", "  # note\n\n"), id="comments"),
        pytest.param(PLAIN.replace(": ", ":\t").replace("\n", "\t\n"), id="tabs"),
        pytest.param(f"---\n{PLAIN}...\n", id="document marks"),
        pytest.param(re.sub(r": ([^[\n]+)", r': "\1"', PLAIN), id="quoted values"),
        pytest.param(PLAIN.replace("false", "Off"), id="another word for false"),
        pytest.param(PLAIN.replace("[café]", "café"), id="one item for a list"),
        pytest.param(PLAIN + "ray: none\napi_keys:\nmax_context: auto\n", id="spelt-out defaults"),
    ],
)
def test_a_file_means_the_same_however_it_was_saved(load, saved):
    assert load(saved) == Config(
        model="org/model",
        aliases=("café",),
        stages=2,
        failure_timeout_s=2.5,
        prefix_cache=False,
        listen=Address("127.0.0.1", 9001),
    )


@pytest.mark.parametrize("text", ["1.10", "0123", "1e5", "no", "2024-01-02", "12:30"])
def test_text_that_looks_like_a_number_stays_as_written(load, text):
    config = load(f"model: m\nrevision: {text}\ncluster_token: {text}")
    assert (config.revision, config.cluster_token) == (text, text)


def test_paths_count_from_the_file_and_those_of_a_flag_from_the_working_directory(
    load, tmp_path, monkeypatch
):
    folder, elsewhere = tmp_path / "mes modèles" / "gpt 2", tmp_path / "elsewhere"
    folder.mkdir(parents=True)
    elsewhere.mkdir()
    monkeypatch.chdir(elsewhere)
    monkeypatch.setenv("HOME", str(tmp_path / "home"))

    config = load("model: mes modèles/gpt 2\ncache_dir: ~/c\ntls: {cert: c, key: k}", "tls.key=k#2")

    assert (config.model, config.tokenizer) == (str(folder), str(folder))
    assert config.name == "mes modèles/gpt 2"
    assert config.cache_dir == tmp_path / "home" / "c"
    assert config.tls == Tls(cert=tmp_path / "c", key=elsewhere / "k#2")


def test_a_flag_beats_the_file(load):
    config = load(
        PLAIN + "ray: {address: 'head:6379', workers: 1}",
        "ray.workers=4",
        "listen=[::1]:0",
        "http=null",
        "prefix_cache=",
        "stages=[{workers: [a], layers: 3}, {workers: b, layers: '9'}]",
    )
    assert config.ray == RayConfig(address="head:6379", workers=4)
    assert (config.listen, config.http, config.prefix_cache) == (Address("::1", 0), None, True)
    assert config.stages == (
        ManualStage(workers=("a",), layers=3),
        ManualStage(workers=("b",), layers=9),
    )


def test_the_environments_secrets_replace_the_files(load, monkeypatch):
    monkeypatch.setenv("FT_CLUSTER_TOKEN", "new-token")
    monkeypatch.setenv("FT_API_KEY", "new-key")
    config = load("model: m\ncluster_token: old\napi_keys: [a, b]")
    assert (config.cluster_token, config.api_keys) == ("new-token", ("new-key",))


def test_a_model_with_no_file_gets_one_local_worker_unless_told_otherwise():
    assert load_config(None, [], model="m").local_workers == 1
    assert load_config(None, ["local_workers=0"], model="m").local_workers == 0
    assert load_config(None, ["ray.workers=2"], model="m").local_workers == 0


@pytest.mark.parametrize(
    ("line", "expected"),
    [
        ("stage: 2", "unknown key 'stage'; the nearest valid key is 'stages'"),
        ("Max-Context:", "unknown key 'Max-Context'; the nearest valid key is 'max_context'"),
        ("ray: {worker: 2}", "unknown key 'ray.worker'; the nearest valid key is 'workers'"),
        ("model: again", "model is repeated"),
        ("max_running: yes", "max_running should be a valid integer, not 'yes'"),
        ("max_running: 1,024", "max_running should be a valid integer, not '1,024'"),
        ("max_running: 0", "max_running should be greater than 0"),
        ("kv_mirror: always", "kv_mirror: write auto, true or false"),
        ("kv_mirror_share: 20", "kv_mirror_share should be less than or equal to 1"),
        ("max_context: 1", "max_context should be greater than or equal to 2"),
        ("max_client_memory: 512", "at least 1MiB, as in 2GiB"),
        ("cors_origins: example.com", "is not a web origin"),
        ("cors_origins: [https://example.com/chat]", "with no path"),
        ("failure_timeout_s: nan", "failure_timeout_s should be a finite number"),
        ("dtype: fp16", "'bfloat16' or 'float16', not 'fp16'"),
        ("listen: 8001", "listen: '8001' is not an address: write HOST:PORT"),
        ("http: http://localhost:8000", "http: 'http://localhost:8000' is not an address"),
        ("stages: 0", "stages: write auto, a number from 1, or a list"),
        ("stages: []", "stages: write auto, a number from 1, or a list"),
        ("stages: [a, b]", "stages[0] must have the keys workers, layers"),
        ("stages: [{workers: [a]}]", "stages[0].layers is required"),
        ("stages: [{workers: [a, b], layers: 1}]", "2 workers, but tensor_parallel is 1"),
        ("stages: [{workers: a, layers: 1}, {workers: a, layers: 1}]", "'a' is listed 2 times"),
        ("tls: {cert: c}", "tls.key is required"),
        ("tls: true", "tls must have the keys cert, key, ca"),
        ("tokenizer: ./gone", "tokenizer: there is no folder"),
        ("aliases: {a: b}", "aliases must be a list"),
        ("cache_dir: [a]", "cache_dir must be a path"),
        ("local_workers: 1\nray: {workers: 1}", "ray starts the workers"),
        ("max_context: 4096\nkv_cache_tokens: 1024", "4096 tokens do not fit in kv_cache_tokens"),
        ("cluster_listen: 0.0.0.0:8100", "set FT_CLUSTER_TOKEN"),
        ("listen: '[::]:8001'", "allow_anonymous: true"),
        ("http: node1:8000", "set FT_API_KEY"),
        ("api_keys: [same]\ncluster_token: same", "a client could join as a worker"),
        ("revision: {{ revision }}", "a key must be a name"),
        ("aliases: &loop [*loop]", "aliases is nested too deeply"),
        ("revision: a: b", "not valid YAML"),
        ("```\nstages: 2", "a ``` left from a copy"),
        ("\tstages: 2", "look for a tab"),
    ],
)
def test_a_mistake_is_named_with_its_line(refusal, line, expected):
    message = refusal(f"model: m\n\n{line}\n")
    assert message.startswith("cluster.yaml, line 3: ")
    assert expected in message


def test_a_mistake_inside_a_list_is_named_with_its_own_line(refusal):
    stages = "stages:\n- workers: [a]\n  layers: 1\n- workers: [b]\n  layer: 1\n"
    assert refusal(f"model: m\n{stages}").startswith("cluster.yaml, line 6: unknown key")


@pytest.mark.parametrize(
    ("content", "expected"),
    [
        ("", "cluster.yaml holds no keys"),
        ("model=gpt2", "cluster.yaml holds no keys"),
        ("stages: 2", "cluster.yaml: model is required"),
        ("modle: gpt2", "cluster.yaml, line 1: unknown key 'modle'"),
        ("model: café".encode("cp1252"), "cluster.yaml is not plain text: save it as UTF-8"),
    ],
)
def test_a_file_with_no_usable_model_says_so(refusal, content, expected):
    assert refusal(content).startswith(expected)


def test_a_missing_file_is_named(tmp_path):
    with pytest.raises(UserError, match=r"cannot read .*gone\.yaml: No such file"):
        load_config(tmp_path / "gone.yaml")


@pytest.mark.parametrize(
    ("setting", "expected"),
    [
        ("stages", "--set takes KEY=VALUE"),
        ("stages=two", "--set: stages: write auto"),
        ("stage.count=2", "--set: unknown key 'stage'"),
        ("aliases=[a, [b]", "--set: not valid YAML"),
    ],
)
def test_a_mistake_in_a_flag_is_not_blamed_on_the_file(refusal, setting, expected):
    assert refusal(PLAIN, setting).startswith(expected)


def test_open_ports_are_allowed_with_secrets_or_by_choice(load):
    ports = "model: m\nlisten: 0.0.0.0:1\nhttp: 0.0.0.0:2\ncluster_listen: 0.0.0.0:3\n"
    assert load(ports + "cluster_token: t\napi_keys: [k]").api_keys == ("k",)
    assert load(ports + "cluster_token: t\nallow_anonymous: true").api_keys == ()


@pytest.mark.parametrize(
    "line",
    [
        f"cluster_token: {SECRET} {SECRET}",
        f"cluster_token: '{SECRET}",
        f"cluster_token: *{SECRET}",
        f"cluster_token: !{SECRET}",
        f"cluster_token: [{SECRET}]",
        f"cluster_token: {SECRET}: x",
        f"cluster_token:{SECRET}: x",
        f"cluster_tokn: {SECRET}",
        f"api_keys: [{SECRET}, '']",
        f"api_keys: {{{SECRET}: a, {SECRET}: b}}",
        f"cluster_token: {SECRET}\nlisten: 0.0.0.0:1",
    ],
)
def test_no_error_quotes_a_secret(refusal, line):
    assert SECRET not in refusal(f"model: m\n{line}\n")


def test_a_secret_is_refused_as_a_flag_and_absent_from_a_repr(load, refusal, monkeypatch):
    message = refusal("model: m", f"cluster_token={SECRET}")
    assert "FT_CLUSTER_TOKEN" in message
    assert SECRET not in message
    assert SECRET not in repr(load(f"model: m\ncluster_token: {SECRET}1\napi_keys: {SECRET}2"))
    with pytest.raises(ValidationError) as raised:
        Config(model="m", cluster_token=SECRET, listen="0.0.0.0:1")
    assert SECRET not in str(raised.value)

    monkeypatch.setenv("FT_API_KEY", f"{SECRET}\n")
    message = refusal("model: m")
    assert message.startswith("FT_API_KEY: ")
    assert SECRET not in message


@pytest.mark.parametrize("path", sorted(ROOT.glob("cluster_configs/*.yaml")), ids=lambda p: p.name)
def test_every_example_loads(path, monkeypatch):
    monkeypatch.setenv("FT_CLUSTER_TOKEN", "token")
    monkeypatch.setenv("FT_API_KEY", "key")
    assert load_config(path).name in path.read_text()


def test_the_manual_has_a_row_for_every_key():
    rows = re.findall(r"^\| (.*?) \|", (ROOT / "docs/configuration.md").read_text(), re.MULTILINE)
    assert set(Config.model_fields) <= set(re.findall(r"`(\w+)`", " ".join(rows)))
