"""`ftcoord fetch` as real processes, against a hub that counts what it sends."""

import os
import pty
import shutil
import subprocess
from contextlib import suppress

import pytest

from tests.checkpoints.mock_hub import NAME, USELESS_LOCKS, ftcoord_after, succeeded
from tests.checkpoints.support import edit_json, private_mount, small_disk
from tests.support.cluster import BIN, wait_for

WEIGHTS = "model.safetensors"


def cached_weights(hub):
    [path] = hub.cache.glob(f"*/snapshots/*/{WEIGHTS}")
    return path


def test_one_format_is_fetched_once_and_then_serves_with_no_hub(hub, llama):
    (llama / "onnx").mkdir()
    for other in ("pytorch_model.bin", "tf_model.h5", "onnx/model.onnx", "modeling_tiny.py"):
        (llama / other).write_text(other)
    hub.publish(llama)
    log = hub.fetch()
    assert f"fetching {WEIGHTS} of {NAME}: 0 B of " in log
    assert not {"\r", "\x1b"} & set(log)
    assert hub.weight_downloads() == {WEIGHTS: 1}
    assert "modeling_tiny.py" not in hub.downloads

    hub.downloads.clear()
    hub.fetch()
    for hub.outage in (503, 0):
        assert f"so the cached copy of {NAME} is used" in hub.fetch()
    assert not hub.downloads
    hub.requests.clear()
    hub.fetch(HF_HUB_OFFLINE="1")
    assert not hub.requests


@pytest.mark.slow
def test_a_terminal_gets_a_bar(hub, llama):
    hub.publish(llama)
    screen, terminal = pty.openpty()
    env = os.environ | hub.env | {"TERM": "xterm", "COLUMNS": "120", "LC_ALL": "C.UTF-8"}
    shown = b""
    command = [BIN / "ftcoord", "fetch", f"--model={NAME}"]
    with subprocess.Popen(command, stderr=terminal, env=env) as process, suppress(OSError):
        os.close(terminal)
        while more := os.read(screen, 4096):
            shown += more
    os.close(screen)
    assert process.returncode == 0
    assert "━━━" in shown.decode()
    assert "0 B of" not in shown.decode()


@pytest.mark.slow
def test_a_copied_cache_loads_even_when_read_only(hub, llama, tmp_path):
    hub.publish(llama)
    assert "run `ftcoord fetch` where the hub can be reached" in hub.refused(HF_HUB_OFFLINE="1")
    hub.fetch()
    copy = shutil.move(hub.cache, tmp_path / "air-gapped")
    with private_mount(copy, "--bind", "-o", "ro", copy) as mount:
        options = {"program": [*mount.prefix, BIN / "ftcoord"], "HF_HUB_CACHE": str(copy)}
        hub.fetch(**options)
        hub.fetch(**options, HF_HUB_OFFLINE="1")
    assert hub.weight_downloads() == {WEIGHTS: 1}


@pytest.mark.slow
def test_a_bad_commit_leaves_the_last_good_one_for_offline_starts(hub, llama):
    good = hub.publish(llama)
    hub.fetch()
    edit_json(llama / "config.json", model_type="mamba")
    (llama / WEIGHTS).write_text("other weights")
    hub.publish(llama)
    assert 'model_type to "mamba"' in hub.refused()
    assert hub.weight_downloads() == {WEIGHTS: 1}
    hub.fetch(HF_HUB_OFFLINE="1")
    hub.fetch(f"revision={good}")


@pytest.mark.slow
def test_a_wrong_name_or_revision_is_explained(hub, llama):
    hub.publish(llama)
    assert "acme/tyni is neither a folder nor a model" in hub.refused(model="acme/tyni")
    assert "my model is neither a folder nor a model" in hub.refused(model="my model")
    assert f"{NAME} has no revision v9" in hub.refused("revision=v9")


def test_with_nothing_cached_a_busy_hub_is_asked_again(hub, llama):
    hub.publish(llama)
    hub.outage = 429
    process = hub.start_fetch()
    wait_for(lambda: len(hub.requests) > 1)
    hub.outage = None
    succeeded(process)


def test_a_gated_model_needs_a_token(hub, llama):
    hub.publish(llama)
    hub.token = "hf_secret"
    assert f"{NAME} is gated; accept its terms" in hub.refused()
    assert hub.token not in hub.fetch(HF_TOKEN=hub.token, FT_LOG_LEVEL="debug")


def test_a_waiter_names_the_holder_and_finishes_when_it_is_killed(hub, llama):
    hub.publish(llama)
    hub.stalling = True
    holder = hub.start_fetch()
    wait_for(lambda: hub.stalled)
    waiter = hub.start_fetch()
    wait_for(lambda: f"waiting for process {holder.pid} on " in waiter.log, lambda: waiter.log)
    assert hub.strays()
    holder.end()
    hub.resume()
    succeeded(waiter)
    assert cached_weights(hub).read_bytes() == (llama / WEIGHTS).read_bytes()
    assert not hub.strays()


def test_a_lock_that_does_nothing_costs_downloads_and_no_more(hub, llama):
    hub.publish(llama)
    hub.stalling = True
    script = f"""
{USELESS_LOCKS}
import pathlib, time
from ftcoord.checkpoints import open_checkpoint
from ftcoord.config import Config

manifest = open_checkpoint(Config(model={NAME!r}), print).manifest
print("opened", flush=True)
while not pathlib.Path({str(hub.folder / "go")!r}).exists():
    time.sleep(0.02)
manifest.tensors["head.weight"].read(manifest.files)
"""
    quick = hub.start([BIN / "python", "-c", script])
    wait_for(lambda: len(hub.stalled) == 1, lambda: quick.log)
    slow = hub.start_fetch(program=ftcoord_after(USELESS_LOCKS))
    wait_for(lambda: len(hub.stalled) == 2, lambda: slow.log)
    hub.stalling = False
    hub.stalled[0].set()
    wait_for(lambda: "opened" in quick.log, lambda: quick.log)
    opened = cached_weights(hub).stat()
    hub.resume()
    succeeded(slow)
    assert cached_weights(hub).stat().st_ino != opened.st_ino, "the file in use was not replaced"
    (hub.folder / "go").touch()
    succeeded(quick)
    assert cached_weights(hub).read_bytes() == (llama / WEIGHTS).read_bytes()
    assert not hub.strays()


@pytest.mark.parametrize("method", ["spawn", None])
def test_a_cold_fetch_leaves_a_host_programs_start_method_alone(hub, llama, method):
    hub.publish(llama)
    script = f"""
import multiprocessing, sys
from ftcoord.checkpoints import open_checkpoint
from ftcoord.config import Config

if {method!r}:
    multiprocessing.set_start_method({method!r})
open_checkpoint(Config(model={NAME!r}), print)
assert multiprocessing.get_start_method(allow_none=True) == {method!r}
assert not {{"torch", "transformers"}} & set(sys.modules), "these would add seconds to each start"
"""
    succeeded(hub.start([BIN / "python", "-c", script]))
    assert hub.weight_downloads() == {WEIGHTS: 1}


@pytest.mark.slow
def test_a_damaged_cached_file_is_cured_as_its_error_says(hub, llama):
    hub.publish(llama)
    hub.fetch()
    os.truncate(blob := cached_weights(hub).resolve(), 100_000)
    assert f"{blob} is truncated or damaged" in hub.refused()
    blob.unlink()
    hub.fetch()
    assert hub.weight_downloads() == {WEIGHTS: 2}


@pytest.mark.slow
def test_a_full_disk_is_one_error_and_leaves_the_cache_usable(hub, llama):
    hub.publish(llama)
    with small_disk(hub.cache, "2m") as disk:
        program, ballast = [*disk.prefix, BIN / "ftcoord"], disk.path / "ballast"
        ballast.write_bytes(bytes(1_700_000))
        assert "free; make room" in hub.refused(program=program)
        assert not hub.weight_downloads()

        ballast.unlink()
        hub.stalling = True
        process = hub.start_fetch(program=program)
        wait_for(lambda: hub.stalled)
        ballast.write_bytes(bytes(1_200_000))  # now that the download has been found to fit
        hub.resume()
        assert process.wait() == 2
        assert "No space left on device; make room" in process.log.splitlines()[-1]
        assert not list(disk.path.rglob("*.incomplete"))

        ballast.unlink()
        hub.fetch(program=program)
