"""Which compiler a build takes, and what it says of one that does not work."""

import os
import shutil
import subprocess
import sys
import sysconfig
from pathlib import Path

import pytest

from tests.cuda.build import ROOT


def program(folder, name, script):
    (folder / name).write_text(f"#!/bin/sh\n{script}\n")
    (folder / name).chmod(0o755)


@pytest.mark.parametrize(
    ("driver", "glibc", "version"),
    [
        ("580.65.06", "2.41", "13.0"),
        ("580.65.06", "2.42", "13.2"),
        ("570.86.10", "2.36", None),
        ("No devices were found", "2.36", None),
    ],
)
def test_make_fetches_an_nvcc_that_suits_the_host(tmp_path, driver, glibc, version):
    for name in ("grep", "find", "test"):
        (tmp_path / name).symlink_to(shutil.which(name))
    program(tmp_path, "nvidia-smi", f"echo {driver}; echo {driver}")
    program(tmp_path, "getconf", f"echo glibc {glibc}")
    command = [shutil.which("make"), "--dry-run", "--always-make", "install"]
    result = subprocess.run(
        command, cwd=ROOT, env={"PATH": str(tmp_path)}, capture_output=True, text=True, check=True
    )
    assert (f"nvvm]=={version}.*" in result.stdout) if version else ("nvvm" not in result.stdout)
    assert ("driver 570 is too old" in result.stderr) == driver.startswith("570")


@pytest.mark.slow
def test_an_nvcc_that_does_not_work_fails_the_build_with_its_own_words(tmp_path, monkeypatch):
    def configure():
        cmake = Path(sysconfig.get_path("scripts"), "cmake")
        folders = ["-S", ROOT / "cuda_ops", "-B", tmp_path / "build"]
        command = [cmake, *folders, f"-DPython_EXECUTABLE={sys.executable}"]
        return subprocess.run(command, capture_output=True, text=True)

    program(tmp_path, "nvcc", "echo rsqrt-is-declared-twice >&2; exit 2")
    monkeypatch.setenv("PATH", str(tmp_path), prepend=os.pathsep)
    monkeypatch.delenv("CUDACXX", raising=False)
    failed = configure()
    assert failed.returncode != 0
    assert "rsqrt-is-declared-twice" in failed.stderr
    assert "CUDACXX=none" in failed.stderr

    monkeypatch.setenv("CUDACXX", "none")
    assert configure().returncode == 0
