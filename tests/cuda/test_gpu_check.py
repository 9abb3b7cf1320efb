"""`gpu_check` on the CPU, so that it still works on the day that a card is at hand."""

import pkgutil
import signal
import socket
import subprocess
import sys
from itertools import islice

import psutil
import pytest
import torch

from benchmarks.gpu_check import __main__ as command
from benchmarks.gpu_check import cases, reference
from benchmarks.gpu_check.device import Limits
from benchmarks.gpu_check.fleet import Answer, Fleet
from benchmarks.gpu_check.kernels import Work, time_variants
from benchmarks.gpu_check.report import Report
from benchmarks.gpu_check.runner import Part
from benchmarks.gpu_check.table import Line, Outcome, Verdict
from ftcluster.v1.inference_pb2 import TokenLogprob
from ftops.reference import ReferenceOps
from ftops.tuning import Problem, Variant
from tests.cuda.build import ROOT
from tests.support.checkpoints import reference_greedy
from tests.support.cluster import wait_for

pytestmark = pytest.mark.slow

# A part, how many of its lines to take, and how many of those are checks. Further lines only repeat
# these with other models. The order lets most workers stay from one part to the next.
PARTS = [
    ("ops", 1, 1),
    ("kernels", None, 0),
    ("quantised", 1, 1),
    ("constraints", None, 4),
    ("serving", 2, 2),
    ("long", 1, 1),
    ("drafts", 2, 2),
    ("nccl", None, 2),
    ("moves", None, 5),
    ("llama", None, 2),
    ("sanitizer", None, 0),
]
ONLY_OTHER_MODELS = {"experts", "gpt"}  # for the code of `serving` and `llama`


@pytest.fixture(scope="module")
def fleet(tmp_path_factory):
    fleet = Fleet(None, tmp_path_factory.mktemp("fleet"))
    yield fleet
    fleet.close()


@pytest.mark.parametrize(("name", "count", "checks"), PARTS, ids=[name for name, *_ in PARTS])
def test_a_part_passes(fleet, tmp_path, name, count, checks):
    assert {name for name, *_ in PARTS} | ONLY_OTHER_MODELS == set(command.PARTS)
    part = pkgutil.resolve_name(command.PARTS[name].function)
    lines = list(islice(part(fleet, tmp_path), count))
    print(*lines, sep="\n")
    verdicts = [line.verdict for line in lines]
    assert lines and Verdict.FAILED not in verdicts
    assert verdicts.count(Verdict.PASSED) == checks
    assert verdicts.count(Verdict.MET) + verdicts.count(Verdict.MISSED) == 5 * (name == "llama")


def test_the_command_writes_what_it_prints(tmp_path):
    arguments = ["--cpu", "--only=ops", "--limit-s=0", f"--report={tmp_path / 'report.md'}"]
    result = subprocess.run(
        [sys.executable, "-m", "benchmarks.gpu_check", *arguments],
        cwd=ROOT,
        capture_output=True,
        text=True,
    )
    assert result.returncode == 1
    assert f"torch {torch.__version__.partition('+')[0]}" in result.stdout
    assert "cut short after 0 s" in result.stdout
    assert result.stdout in (tmp_path / "report.md").read_text()


@pytest.fixture
def run_parts(monkeypatch, tmp_path):
    """Runs the command on parts of `faulty_parts`, and returns its status and its report."""

    def run(*names, device="passes"):
        def part(name):
            return Part(name, f"tests.cuda.faulty_parts:{name}")

        monkeypatch.setattr(command, "DEVICE", part(device)._replace(name="device"))
        monkeypatch.setattr(command, "PARTS", {name: part(name) for name in names})
        monkeypatch.setattr(sys, "argv", ["gpu_check", "--jobs=1", f"--report={tmp_path / 'out'}"])
        return command.main(), (tmp_path / "out").read_text()

    monkeypatch.chdir(ROOT)
    handlers = {s: signal.getsignal(s) for s in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP)}
    yield run
    for number, handler in handlers.items():
        signal.signal(number, handler)


def test_a_part_that_fails_hides_nothing_else(run_parts):
    status, report = run_parts("crashes", "raises", "checks_nothing", "passes")
    assert status == 1
    assert "3 passed, 3 failed" in report
    assert "--only crashes raises checks_nothing." in report
    assert "it crashed: Segmentation fault" in report and "in crashes" in report
    assert "KeyError: 'lost'" in report


def test_an_interrupt_keeps_what_was_found_and_leaves_no_process(run_parts):
    status, report = run_parts("hangs_until_interrupted", "passes")
    assert status == 1
    assert "Not run: passes" in report and "in hangs_until_interrupted" in report
    child = int(report.partition("pid ")[2].split()[0])
    wait_for(lambda: not is_running(child))


def is_running(pid):
    try:
        return psutil.Process(pid).status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


def test_without_a_device_no_part_runs(run_parts, capsys):
    status, report = run_parts("passes", device="finds_no_gpu")
    assert status == 2 and "Not run: passes" in report
    assert capsys.readouterr().err == "gpu_check: there is no GPU 0\n"


def test_a_sanitizer_passes_only_if_cases_ran_and_it_found_nothing(monkeypatch, tmp_path):
    program = tmp_path / "compute-sanitizer"
    program.write_text("""#!/bin/sh
        [ $2 = synccheck ] || echo ran 3 of 9 cases
        [ $2 = racecheck ] && echo ===== 1 hazard && exit 1
        echo ===== 0 errors
    """)
    program.chmod(0o755)
    monkeypatch.setenv("PATH", str(tmp_path))
    assert list(cases.sanitize(Fleet(0, tmp_path), tmp_path)) == [
        ("memcheck", "ran 3 of 9 cases; 0 errors", "passed"),
        ("racecheck", "ran 3 of 9 cases; 1 hazard", "FAILED"),
        ("synccheck", "0 errors", "FAILED"),
    ]


def test_the_report_keeps_the_machines_secrets(monkeypatch, tmp_path):
    monkeypatch.setenv("HF_TOKEN", "hf_abcdef")
    monkeypatch.setenv("HOME", "/home/ada")
    monkeypatch.setattr(socket, "gethostname", lambda: "node7")
    text = "hf_abcdef in /home/ada/x on node7, from https://ada:pw@example.com"
    report = Report(tmp_path / "out", ["ops"])
    report.add(Outcome("ops", [Line("A check", text, Verdict.FAILED)], 1, {"w0": text}))
    cleaned = "<secret> in ~/x on <host>, from https://<secret>@example.com"
    assert (tmp_path / "out").read_text().count(cleaned) == 2


def test_a_wrong_token_or_log_probability_counts_as_an_error(tiny_llama, monkeypatch):
    monkeypatch.setattr(reference, "_CHUNK", 2)
    model, prompt = reference.load_reference(tiny_llama), [5, 6, 7]

    def answer(ids, logprobs):
        sampled = [TokenLogprob(id=i, logprob=p) for i, p in zip(ids, logprobs, strict=True)]
        return Answer(prompt, sampled)

    def error(ids, logprobs):
        return float(reference.errors(model, answer(ids, logprobs)).max())

    ids, logprobs = reference_greedy(tiny_llama, prompt, 4)
    assert error(ids, logprobs) < 1e-4
    assert error(ids, [*logprobs[:3], logprobs[3] - 0.1]) == pytest.approx(0.1, abs=1e-4)
    top = model(torch.tensor([prompt])).logits[0, -1].log_softmax(0).topk(2)
    (best, second), (_, runner_up) = top.values.tolist(), top.indices.tolist()
    assert error([runner_up], [second]) == pytest.approx(best - second, abs=1e-4)
    for broken in (answer([], []), answer(ids, [*logprobs[:3], torch.nan])):
        assert reference.compared("", model, [broken], 1, share=0.5).verdict == Verdict.FAILED


class TwoKernels(Problem):
    name, plain = "a product", Variant("slow")
    sizes = trial = None

    def variants(self, size):
        return [Variant("fast"), self.plain]


@pytest.mark.parametrize(
    ("factor", "verdict"), [(1, "passed"), (1.1, "FAILED"), (torch.nan, "FAILED")]
)
def test_a_variant_is_timed_against_its_limit_and_must_agree_with_the_plain_one(factor, verdict):
    ops = ReferenceOps()

    def is_fast():
        return ops.tuner.choose(TwoKernels(), 1) == Variant("fast")

    work = Work("Linear", lambda: torch.ones(4) * (factor if is_fast() else 1), bytes=10, flops=80)
    limits = Limits(bytes_per_s=10, flops_per_s=40)
    line = time_variants(ops, work, limits, stopwatch=lambda run: 4 if is_fast() else 8)
    assert line.verdict == verdict
    assert line.result.endswith("50% of the matmul with fast; plain 25%")
