"""How fast weights stream to a worker on loopback, and how much memory the coordinator takes.

    python benchmarks/weight_streaming.py [--sizes 256MiB,2GiB] [--folder DIR]

For each size, a real ftcoord opens a made-up checkpoint, and a worker's store of weights pulls all
of it into an empty cache. The time includes the writes to that cache, but not the loading, which
verifies the checksums.
"""

import argparse
import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

import numpy as np
import psutil
from safetensors.numpy import save_file
from servers import HOST, free_ports

import ftclient
from ftcluster.errors import UserError, exit_on_user_error
from ftcluster.network import Address, open_channel
from ftcluster.shards import Shard
from ftcluster.sizes import parse_bytes
from ftcoord.checkpoints import open_checkpoint
from ftcoord.checkpoints.families import architecture_of
from ftcoord.checkpoints.settings import Settings
from ftcoord.config import Config
from ftworker.weights import WeightStore


def write_model(folder: Path, size: int) -> None:
    """A Llama of 16 layers, as wide as makes about `size` bytes. So its tensors grow with it."""
    hidden = max(1, round((size / 2 / 16 / 15) ** 0.5 / 64)) * 64
    config = {
        "model_type": "llama",
        "hidden_size": hidden,
        "intermediate_size": 3 * hidden,
        "vocab_size": 16 * hidden,
        "num_hidden_layers": 16,
        "num_attention_heads": hidden // 64,
        "max_position_embeddings": 2048,
    }
    (folder / "config.json").write_text(json.dumps(config))
    sources = architecture_of(Settings(config, "the benchmark")).sources()
    values = np.random.default_rng(0).random(16 * hidden**2, np.float32).astype(np.float16)
    tensors = {s.name: values[: np.prod(s.shape)].reshape(s.shape) for s in sources}
    save_file(tensors, folder / "model.safetensors")


@contextmanager
def coordinator(model: Path) -> Iterator[tuple[psutil.Process, Address]]:
    """One that has opened the model, and its address for workers."""
    clients, workers = (Address(HOST, port) for port in free_ports(2))
    settings = [f"listen={clients}", f"cluster_listen={workers}", "http=null", "local_workers=0"]
    command = [sys.executable, "-m", "ftcoord", f"--model={model}"]
    command += [f"--set={setting}" for setting in settings]
    quiet = os.environ | {"FT_LOG_LEVEL": "warning", "FT_CLUSTER_TOKEN": ""}
    with subprocess.Popen(command, env=quiet) as process, ftclient.Client(str(clients)) as client:
        try:
            while not _has_model(client):
                if process.poll() is not None:
                    raise UserError("ftcoord ended; its output is above")
                time.sleep(0.1)
            yield psutil.Process(process.pid), workers
        finally:
            process.kill()


def _has_model(client: ftclient.Client) -> bool:
    with suppress(ftclient.Error):
        return bool(client.model().vocab_size)
    return False


def peak_bytes(process: psutil.Process) -> int:
    status = Path(f"/proc/{process.pid}/status").read_text()
    return int(status.partition("VmHWM:")[2].split()[0]) << 10


def measure(model: Path, rounds: int) -> None:
    manifest = open_checkpoint(Config(model=str(model)), lambda _: None).manifest
    shards, rates = [Shard(name) for name in manifest.tensors], []
    with coordinator(model) as (process, address), open_channel(address, None) as channel:
        idle, both = peak_bytes(process), [process, psutil.Process()]
        before = [sum(each.cpu_times()[:2]) for each in both]
        for _ in range(rounds):
            with tempfile.TemporaryDirectory(dir=model) as cache:
                store, began = WeightStore(channel, (), Path(cache)), time.perf_counter()
                store.fetch(manifest, shards, lambda _: None)
                rates.append(store.bytes_received / 1e6 / (time.perf_counter() - began))
        sending, receiving = (
            (sum(each.cpu_times()[:2]) - earlier) / (rounds * store.bytes_received / 1e9)
            for each, earlier in zip(both, before, strict=True)
        )
        print(
            f"{store.bytes_received / 1e6:.0f} MB of weights: {statistics.median(rates):.0f} MB/s "
            f"({min(rates):.0f} to {max(rates):.0f}); "
            f"CPU seconds a GB: {sending:.2f} to send, {receiving:.2f} to receive; "
            f"coordinator: {idle / 1e6:.0f} MB idle, {peak_bytes(process) / 1e6:.0f} MB at its peak"
        )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--sizes", default="256MiB,2GiB", help="of the checkpoints")
    parser.add_argument("--rounds", type=int, default=3, help="transfers of each")
    parser.add_argument("--folder", type=Path, help="on the disk to use; it needs twice the size")
    options = parser.parse_args()
    if options.rounds < 1:
        raise UserError("--rounds must be at least 1")
    if options.folder and not options.folder.is_dir():
        raise UserError(f"there is no folder {options.folder}")

    os.environ["FT_STREAM_WEIGHTS"] = "1"
    for size in [parse_bytes(text) for text in options.sizes.split(",")]:
        with tempfile.TemporaryDirectory(dir=options.folder) as model:
            write_model(Path(model), size)
            measure(Path(model), options.rounds)


if __name__ == "__main__":
    with exit_on_user_error(Path(sys.argv[0]).name):
        main()
