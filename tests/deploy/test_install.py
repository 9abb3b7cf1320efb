"""Installs outside the checkout, into an environment with only the declared dependencies."""

import os
import subprocess
import sys
import sysconfig
import tarfile
import tomllib
import venv
from contextlib import ExitStack
from importlib.metadata import distribution
from pathlib import Path

import pytest
from packaging.requirements import Requirement
from transformers import AutoTokenizer

from ftclient.terminal import plain_prose
from tests.support.checkpoints import reference_greedy
from tests.support.cluster import PATIENCE_S, Daemon, free_port

ROOT = Path(__file__).parents[2]

pytestmark = [pytest.mark.slow, pytest.mark.timeout(900)]


def run(*command, **options):
    return subprocess.check_output(list(map(str, command)), text=True, **options)


def dependencies(requirements, extras=(), seen=None):
    """The installed distributions that these requirements lead to."""
    seen = {} if seen is None else seen
    for each in map(Requirement, requirements):
        wanted = not each.marker or any(each.marker.evaluate({"extra": x}) for x in ("", *extras))
        if wanted and (key := (each.name, frozenset(each.extras))) not in seen:
            seen[key] = distribution(each.name)
            dependencies(seen[key].requires or (), each.extras, seen)
    return seen.values()


@pytest.fixture
def environment(tmp_path, monkeypatch):
    """The programs' folder of a new virtual environment. Linking torch saves installing it."""
    venv.create(tmp_path / "venv", symlinks=True)
    packages = Path(sysconfig.get_path("purelib", vars={"base": tmp_path / "venv"}))
    declared = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["dependencies"]
    links = {
        file.parts[0]: each.locate_file(file.parts[0])
        for each in dependencies(declared)
        for file in each.files
        if file.parts[0] not in ("..", "__pycache__")
    }
    for name, target in links.items():
        (packages / name).symlink_to(target)

    monkeypatch.setenv("PATH", str(tmp_path / "venv/bin"), prepend=os.pathsep)
    monkeypatch.setenv("CUDACXX", "none")  # the checkout's own install has compiled those kernels
    monkeypatch.chdir(tmp_path)
    return tmp_path / "venv/bin"


def wheel_from_sdist(folder):
    run(sys.executable, "-m", "build", "--no-isolation", "--outdir", folder, ROOT)
    [sdist], [wheel] = folder.glob("*.tar.gz"), folder.glob("*.whl")
    with tarfile.open(sdist) as archive:
        names = {name.partition("/")[2] for name in archive.getnames()}
    assert set(run("git", "ls-files", "cuda_ops", cwd=ROOT).split()) <= names
    return wheel


def git_url(_):
    return f"git+{ROOT.as_uri()}"


@pytest.mark.parametrize("source", [wheel_from_sdist, git_url])
def test_the_installed_commands_serve_a_request(source, environment, tmp_path, tiny_llama):
    python = environment / "python"
    run(sys.executable, "-m", "pip", "--python", python, "install", source(tmp_path / "dist"))
    for package in ("ftcluster", "ftcoord", "ftworker", "ftops", "ftclient"):
        folder = run(python, "-c", f"import {package}; print(*{package}.__path__)")
        assert folder.startswith(str(tmp_path))

    clients, workers = (f"127.0.0.1:{free_port()}" for _ in range(2))
    settings = [f"listen={clients}", f"cluster_listen={workers}", "http=null", "local_workers=0"]
    commands = {
        "ftcoord": [f"--model={tiny_llama}", *(f"--set={setting}" for setting in settings)],
        "ftworker": ["--cpu", f"--coordinator={workers}", "--listen=127.0.0.1:0", "--threads=1"],
    }
    with ExitStack() as stack:
        for name, flags in commands.items():
            cache = {"XDG_CACHE_HOME": str(tmp_path)}
            daemon = Daemon([environment / name, *flags], tmp_path / f"{name}.log", cache)
            stack.callback(lambda daemon=daemon: print(daemon.log))
            stack.callback(daemon.end)
        ftctl = [environment / "ftctl", f"--address={clients}"]
        run(*ftctl, "status", "--wait", timeout=PATIENCE_S)
        answer = run(*ftctl, "generate", "--raw", "--max-new-tokens=8", "one two")

    tokenizer = AutoTokenizer.from_pretrained(tiny_llama)
    tokens, _ = reference_greedy(tiny_llama, tokenizer.encode("one two"), 8)
    assert answer.strip() == plain_prose(tokenizer.decode(tokens)).strip()
