"""Installs outside the checkout, into environments with only the declared dependencies."""

import os
import re
import subprocess
import sys
import sysconfig
import tarfile
import tomllib
import venv
import zipfile
from contextlib import ExitStack
from importlib.metadata import distribution
from pathlib import Path

import pytest
from packaging.requirements import Requirement

from ftops.cpu import supported_instruction_sets
from tests.support.cluster import PATIENCE_S, Cluster, Daemon, free_port
from tests.support.gguf_files import EVERY_TYPE, wide_checkpoint, write_gguf

ROOT = Path(__file__).parents[2]
PACKAGES = ("ftcluster", "ftcoord", "ftworker", "ftops", "ftclient")

pytestmark = [pytest.mark.slow, pytest.mark.timeout(1800)]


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


def pip(programs, *arguments, **options):
    return run(sys.executable, "-m", "pip", "--python", programs / "python", *arguments, **options)


def without_a_compiler(programs):
    """The options that leave a command no other programs than these."""
    return {"env": os.environ | {"PATH": str(programs)}, "cwd": programs}


def answer(programs, address):
    ftctl = [programs / "ftctl", f"--address={address}"]
    run(*ftctl, "status", "--wait", timeout=PATIENCE_S)
    return run(*ftctl, "generate", "--raw", "--max-new-tokens=8", "one two")


def folders(programs, packages):
    """Where an environment finds these packages."""
    script = f"for name in {packages}: print(*__import__(name).__path__)"
    return [Path(line) for line in run(programs / "python", "-I", "-c", script).splitlines()]


@pytest.fixture(scope="module")
def gguf(tmp_path_factory):
    folder = tmp_path_factory.mktemp("gguf")
    return write_gguf(wide_checkpoint("llama", folder / "llama"), folder / "llama.gguf", EVERY_TYPE)


@pytest.fixture(scope="module")
def checkout(gguf, tmp_path_factory):
    """The cluster that the other tests hold to transformers."""
    with Cluster(tmp_path_factory.mktemp("cluster"), gguf, workers=1) as cluster:
        yield cluster


@pytest.fixture(scope="module")
def expected(checkout):
    text = answer(Path(sys.executable).parent, checkout.address)
    assert text.strip()
    return text


@pytest.fixture(scope="module")
def wheel(tmp_path_factory):
    folder = tmp_path_factory.mktemp("dist")
    run("make", "wheel", f"WHEEL_TO={folder}", cwd=ROOT)
    [wheel] = folder.iterdir()
    return wheel


@pytest.fixture
def environment(tmp_path):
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
    return tmp_path / "venv/bin"


def serve(programs, model, folder):
    """The answer of the daemons that are installed there."""
    assert all(each.is_relative_to(programs.parent) for each in folders(programs, PACKAGES))
    clients, workers = (f"127.0.0.1:{free_port()}" for _ in range(2))
    settings = [f"listen={clients}", f"cluster_listen={workers}", "http=null", "local_workers=0"]
    commands = {
        "ftcoord": [f"--model={model}", *(f"--set={setting}" for setting in settings)],
        "ftworker": ["--cpu", f"--coordinator={workers}", "--listen=127.0.0.1:0", "--threads=1"],
    }
    variables = {"XDG_CACHE_HOME": str(folder), "PATH": str(programs)}
    with ExitStack() as stack:
        for name, flags in commands.items():
            daemon = Daemon([programs / name, *flags], folder / f"{name}.log", variables)
            stack.callback(lambda daemon=daemon: print(daemon.log))
            stack.callback(daemon.end)
        return answer(programs, clients)


def test_the_client_alone_is_small_and_needs_no_compiler(checkout, expected, tmp_path):
    venv.create(tmp_path, symlinks=True, with_pip=True)
    programs = tmp_path / "bin"
    run(programs / "pip", "install", ROOT / "client", **without_a_compiler(programs))
    assert int(run("du", "--summarize", "--block-size=MB", tmp_path).partition("MB")[0]) < 100
    assert answer(programs, checkout.address) == expected


def test_the_wheel_has_every_kernel_and_a_manylinux_tag(wheel):
    assert re.search(r"-py3-none-manylinux_2_\d+_", wheel.name)
    with zipfile.ZipFile(wheel) as archive:
        libraries = {name for name in archive.namelist() if ".so" in name}
    kernels = {*supported_instruction_sets(), "cuda"}
    if os.environ.get("CUDACXX") == "none":
        kernels.remove("cuda")
    assert {f"ftops/libftops_{name}.so" for name in kernels} <= libraries
    assert all(name.startswith("ftops/libftops_") for name in libraries)


def test_the_wheel_serves_a_gguf_with_no_compiler(wheel, environment, gguf, expected, tmp_path):
    pip(environment, "install", wheel, **without_a_compiler(environment))
    assert serve(environment, gguf, tmp_path) == expected


def source_distribution(folder):
    run(sys.executable, "-m", "build", "--no-isolation", "--sdist", "--outdir", folder, ROOT)
    [sdist] = folder.iterdir()
    with tarfile.open(sdist) as archive:
        names = {name.partition("/")[2] for name in archive.getnames()}
    assert set(run("git", "ls-files", "cuda_ops", cwd=ROOT).split()) <= names
    return sdist


def git_url(_):
    return f"git+{ROOT.as_uri()}"


@pytest.mark.parametrize("source", [source_distribution, git_url])
def test_a_build_from_source_serves_a_gguf(source, environment, gguf, expected, tmp_path):
    variables = {
        "CUDACXX": "none",  # the wheel has shown that those kernels build
        # With paths taken from here, ccache knows pip's copy of the source for the checkout's.
        "TMPDIR": str(tmp_path),
        "CCACHE_BASEDIR": str(tmp_path),
    }
    pip(environment, "install", source(tmp_path / "dist"), env=os.environ | variables)
    assert serve(environment, gguf, tmp_path) == expected


def test_the_client_and_the_full_install_share_an_environment(wheel, environment, tmp_path):
    run(sys.executable, "-m", "pip", "wheel", "--no-deps", "-w", tmp_path, ROOT / "client")
    wheels = {"ftcluster": wheel, "ftcluster-client": next(tmp_path.glob("*.whl"))}
    packages = {"ftcluster": PACKAGES, "ftcluster-client": ("ftcluster", "ftclient")}

    def install(name):
        pip(environment, "install", "--no-deps", "--no-compile", wheels[name])

    def assert_whole(name):
        """Everything is imported from this distribution, and its files are all there."""
        parents = {each.parent for each in folders(environment, packages[name])}
        assert [parent.name == "ftcluster_client" for parent in parents] == [name != "ftcluster"]
        site = Path(sysconfig.get_path("purelib", vars={"base": environment.parent}))
        with zipfile.ZipFile(wheels[name]) as archive:
            assert all((site / file).exists() for file in archive.namelist())
        assert "generate" in run(environment / "python", "-I", "-m", "ftclient", "--help")

    install("ftcluster")
    for leaving, staying in (("ftcluster-client", "ftcluster"), ("ftcluster", "ftcluster-client")):
        install("ftcluster-client")
        assert_whole("ftcluster")
        assert "generate" in run(environment / "ftctl", "--help")
        pip(environment, "uninstall", "--yes", leaving)
        assert_whole(staying)
    install("ftcluster")
    assert_whole("ftcluster")
