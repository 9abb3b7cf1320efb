"""`ftctl bench`, and the comparison that shares its workloads. No test judges a speed."""

import json
import math
import re
import subprocess
import sys
from pathlib import Path
from xml.etree import ElementTree

import psutil
import pytest
from safetensors.torch import load_file

from ftclient import ClusterStatus, load
from ftclient.load import Piece, Spread, Trace, Workload
from ftclient.stage_load import StageLoad, stage_loads
from tests.support.cluster import BIN, Cluster, wait_for

BENCHMARKS = Path(__file__).parents[2] / "benchmarks"


@pytest.fixture(scope="module")
def cluster(tmp_path_factory, tiny_llama):
    folder = tmp_path_factory.mktemp("bench")
    with Cluster(folder, tiny_llama, workers=2, max_context=256, speculation=False) as cluster:
        yield cluster


def run(*command):
    return subprocess.run(list(map(str, command)), capture_output=True, text=True, timeout=280)


def bench(cluster, *arguments):
    return run(BIN / "ftctl", "--address", cluster.address, "bench", *arguments)


def test_figures_follow_from_when_the_tokens_arrived():
    traces = [
        Trace(0, [Piece(1, 1), Piece(2, 1), Piece(3, 2)]),
        Trace(2, [Piece(5, 1), Piece(6, 1), Piece(7, 1), Piece(10, 1)]),
    ]
    assert load.summarize(Workload(2, 6, 4), traces) == load.Figures(
        seconds=10,
        tokens_per_s=2,
        decoded_per_s=6 / 7,
        first_token_s=Spread(median=1, p99=3),
        between_tokens_s=Spread(median=1, p99=3),
    )


def test_bench_does_the_work_that_it_counts(cluster):
    before = cluster.counters()
    sizes = ["--clients=3", "--requests=2", "--prompt-tokens=40", "--new-tokens=5"]
    result = bench(cluster, "--json", *sizes)
    assert result.returncode == 0, result.stderr
    figures = json.loads(result.stdout)

    assert figures["tokens_per_s"] * figures["seconds"] == pytest.approx(6 * 45)
    # A request's last token is never fed back, and no prompt may come from the prefix cache.
    expected = 6 * 44 + load.WARM_UP.prompt_tokens + load.WARM_UP.new_tokens - 1
    for earlier, later in zip(before.workers, cluster.counters().workers, strict=True):
        assert later.tokens_computed - earlier.tokens_computed == expected
    assert [stage["worker"] for stage in figures["stages"]] == [w.name for w in cluster.stages()]
    # So small a model never leaves the processor's caches.
    assert [stage["bandwidth_share"] for stage in figures["stages"]] == [None, None]


def last_stage(step_bytes=1e9, steps=64, pieces=64, others=0, bandwidth=50e9):
    """Its figures, after it was busy for 2 of the 4 seconds that `solo` took."""
    worker = {"name": "w", "stage": 0, "layer_count": 4, "step_bytes": int(step_bytes)}
    worker["bandwidth_bytes_per_s"] = bandwidth
    before = ClusterStatus(layers=4, workers=[worker])
    worker |= {"steps": steps, "busy_s": 2 if steps else 0}
    after = ClusterStatus(layers=4, workers=[worker], tokens_generated=64 + others)
    [stage] = stage_loads(before, after, load.WORKLOADS["solo"], 4, pieces)
    return stage


@pytest.mark.parametrize(
    ("case", "figures"),
    [
        pytest.param({}, (0.5, 2 / 64, 32e9, 0.64), id="plain"),
        pytest.param({"steps": 16, "pieces": 16}, (0.5, 2 / 16, 8e9, 0.16), id="drafts"),
        pytest.param({"steps": 68}, (0.5, 2 / 68, 32e9, 0.64), id="a few steps skip the head"),
        pytest.param({"steps": 8, "pieces": 1}, (0.5, 2 / 8), id="most skip the head"),
        pytest.param({"step_bytes": 1e6}, (0.5, 2 / 64, 32e6), id="weights in the caches"),
        pytest.param({"bandwidth": 9e9}, (0.5, 2 / 64, 32e9), id="measured at a bad moment"),
        pytest.param({"steps": 0}, (0,), id="an idle replica"),
        pytest.param({"others": 5}, (), id="other clients"),
    ],
)
def test_a_stage_has_only_figures_that_are_true(case, figures):
    assert last_stage(**case) == StageLoad(0, 0, "w", *figures)


def test_bandwidth_counts_every_weight_but_the_embedding(cluster, tiny_llama):
    tensors = load_file(tiny_llama / "model.safetensors")
    layers = sum(tensor.nbytes for name, tensor in tensors.items() if ".layers." in name)
    head = tensors["model.embed_tokens.weight"].nbytes  # it has the embedding's shape
    norm = tensors["model.norm.weight"].nbytes
    first, last = cluster.stages()
    assert first.step_bytes + last.step_bytes == layers + norm + head
    assert first.step_bytes == first.weight_bytes - head


def test_bench_reports_each_named_workload_and_each_stage(cluster):
    result = bench(cluster, "solo", "prefill", "--prompt-tokens=20")
    solo, prefill = result.stdout.strip().split("\n\n")
    assert solo.startswith("solo: 1 x (20 tokens in, 64 out)")
    assert "between tokens" in solo and "between tokens" not in prefill
    for report in (solo, prefill):
        assert all(part in report for part in ("first token", "stage 0", "stage 1", "GB/s"))


@pytest.mark.parametrize(
    ("arguments", "error"),
    [
        (["sprint"], "there is no workload 'sprint'"),
        ([], "prefill needs a context of 1025 tokens, and the cluster's is 256"),
        (["--clients=0"], "--clients"),
    ],
)
def test_bench_refuses_what_it_cannot_run(cluster, arguments, error):
    result = bench(cluster, *arguments)
    assert (result.returncode, result.stdout) == (2, "")
    assert error in result.stderr


@pytest.mark.slow
def test_bench_and_status_show_each_replica(tmp_path, tiny_llama):
    with Cluster(tmp_path, tiny_llama, workers=2, stages=1, replicas=2) as cluster:
        cluster.wait_until(lambda status: sum(each.ready for each in status.replicas) == 2)
        names = [worker.name for worker in cluster.stages()]
        status = run(BIN / "ftctl", "--address", cluster.address, "status").stdout
        report = bench(cluster, "batch", "--new-tokens=8").stdout

    for index, name in enumerate(names):
        assert f"replica {index}  prompt -> [{name}] -> tokens   running 0" in status
        assert re.search(
            rf"replica {index}\n +stage 0 +\d+% busy, .* ms a step.*\({name}\)", report
        )
    assert "bandwidth" not in report


@pytest.mark.slow
def test_compare_measures_both_sides_and_draws_them(cluster, tiny_llama, tmp_path):
    before = cluster.status().tokens_generated
    report, chart = tmp_path / "report.json", tmp_path / "chart.svg"
    result = run(
        *(sys.executable, BENCHMARKS / "compare.py", "solo", "--rounds=2", "--model", tiny_llama),
        *("--peer-port", cluster.url.rpartition(":")[2], "--peer-name=<peer>"),
        *("--json", report, "--svg", chart),
    )
    assert result.returncode == 0, result.stderr

    assert cluster.status().tokens_generated - before == 2 * (64 + load.WARM_UP.new_tokens)
    solo = json.loads(report.read_text())["workloads"]["solo"]
    assert math.isclose(solo["ratio"], sum(solo["ours"]["scores"]) / sum(solo["peer"]["scores"]))
    assert f"{solo['ratio']:.2f}x" in result.stdout
    assert "<peer>" in list(ElementTree.parse(chart).getroot().itertext())


@pytest.mark.slow
@pytest.mark.parametrize(
    ("script", "phrases"),
    [
        ("latency_features.py", {"ms repeated": 1, "the tokens agree": 2}),
        ("startup.py", {"MB of weights": 1, "warm start to ready": 1}),
    ],
)
def test_a_script_reports_all_its_figures(script, phrases, tiny_llama):
    result = run(sys.executable, BENCHMARKS / script, "--rounds=1", "--model", tiny_llama)
    assert result.returncode == 0, result.stderr
    assert {phrase: result.stdout.count(phrase) for phrase in phrases} == phrases


def test_a_server_that_fails_to_start_leaves_no_helper_behind(tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(BENCHMARKS)
    monkeypatch.chdir(tmp_path)
    import servers

    monkeypatch.setattr(servers, "signal", lambda *_: None)  # pytest keeps its own handlers
    [port] = servers.free_ports(1)
    failing = servers.Server(port, "sleep 200 & echo $! > pid; exit 1")
    with pytest.raises(servers.UserError, match="ended"), failing:
        pass

    def gone():
        try:
            return psutil.Process(int(Path("pid").read_text())).status() == psutil.STATUS_ZOMBIE
        except psutil.NoSuchProcess:
            return True

    wait_for(gone, "the helper to end")
