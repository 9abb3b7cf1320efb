"""Real daemons on real sockets.

with Cluster(tmp_path, model, workers=2) as cluster:  # `stages` defaults to `workers`
    cluster.generate([1, 2, 3], max_new_tokens=8).token_ids
    cluster.restart_coordinator(model=other, stages=1)  # the workers stay, and rejoin
"""

import json
import os
import random
import socket
import subprocess
import sys
import time
from pathlib import Path

import grpc

from ftcluster import network
from ftcluster.security import Tls, bearer
from ftcluster.v1 import admin_pb2, admin_pb2_grpc, inference_pb2, inference_pb2_grpc

BIN = Path(sys.executable).parent
PATIENCE_S = 120


def wait_for(condition, what=lambda: "a condition", timeout_s=PATIENCE_S):
    """Poll until `condition()` is true, and return it."""
    deadline = time.monotonic() + timeout_s
    while not (outcome := condition()):
        if time.monotonic() > deadline:
            raise TimeoutError(f"gave up waiting for {what() if callable(what) else what}")
        time.sleep(0.02)
    return outcome


def free_port():
    """A port below the ephemeral range, so that no outgoing call takes it before it is bound."""
    while True:
        port = random.SystemRandom().randrange(15000, 32000)
        with socket.socket() as probe:
            try:
                probe.bind(("127.0.0.1", port))
            except OSError:
                continue
        return port


def request(prompt, *, sampling=None, stopping=None, **fields):
    """A greedy GenerateRequest for text or ids. `stopping` defaults to ignoring the end id."""
    given = {"prompt": prompt} if isinstance(prompt, str) else {"prompt_ids": {"ids": prompt}}
    sampling = {"temperature": 0} if sampling is None else sampling
    stopping = {"ignore_eos": True} if stopping is None else stopping
    fields = {"logprobs": True} | fields
    return inference_pb2.GenerateRequest(sampling=sampling, stopping=stopping, **given, **fields)


class Daemon(subprocess.Popen):
    """A process whose output goes to a file."""

    def __init__(self, command, log_path, env):
        self.log_path = log_path
        inherited = {key: value for key, value in os.environ.items() if not key.startswith("FT_")}
        with log_path.open("ab") as log:
            super().__init__(
                list(map(str, command)),
                env=inherited | env,
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
            )

    @property
    def log(self):
        return self.log_path.read_text(errors="replace")

    def end(self):
        self.kill()
        self.wait()


class Cluster:
    """A coordinator and its workers, named w0, w1, … `settings` are keys of cluster.yaml.

    `env` reaches every daemon, and `worker_flags` every worker. Entering waits until it is ready,
    unless `wait` is false.
    """

    def __init__(
        self, folder, model, *, workers=0, env=None, worker_flags=(), wait=True, **settings
    ):
        self.folder, self.env = Path(folder), env or {}
        self.folder.mkdir(parents=True, exist_ok=True)
        stages = {"stages": workers // settings.get("tensor_parallel", 1)} if workers else {}
        ports = {key: f"127.0.0.1:{free_port()}" for key in ("listen", "http", "cluster_listen")}
        cache = {"cache_dir": self.folder / "cache"}
        self.settings = {"model": model} | ports | cache | stages | settings
        self.workers = {}
        self.coordinator = self.channel = None
        self._count, self._worker_flags, self._wait = workers, worker_flags, wait

    def __enter__(self):
        try:
            self.start_coordinator()
            for index in range(self._count):
                self.start_worker(f"w{index}")
            if self._wait:
                self.wait_ready()
        except BaseException:
            self.__exit__(*sys.exc_info())
            raise
        return self

    def __exit__(self, failed, *_):
        for daemon in filter(None, [*self.workers.values(), self.coordinator]):
            daemon.end()
            if failed:
                print(f"--- {daemon.log_path.name}\n{daemon.log[-4000:]}")
        if self.channel:
            self.channel.close()

    @property
    def address(self):
        """HOST:PORT of gRPC for clients."""
        return self.settings["listen"]

    @property
    def url(self):
        return f"{'https' if 'tls' in self.settings else 'http'}://{self.settings['http']}"

    def start_coordinator(self, prefix=()):
        config = self.folder / "cluster.yaml"
        config.write_text(json.dumps(self.settings, default=str))
        command = [*prefix, BIN / "ftcoord", "--config", config]
        self.coordinator = Daemon(command, self.folder / "coordinator.log", self.env)
        if self.channel:
            self.channel.close()
        tls = Tls(ca=Path(self.settings["tls"]["ca"])) if "tls" in self.settings else None
        self.channel = network.open_channel(network.Address.parse(self.address), tls)
        self.inference = inference_pb2_grpc.InferenceStub(self.channel)
        self.admin = admin_pb2_grpc.AdminStub(self.channel)
        self.metadata = bearer(next(iter(self.settings.get("api_keys", ())), None))

    def restart_coordinator(self, **settings):
        """Kill the coordinator, start one with these settings changed, and wait until it serves."""
        self.coordinator.end()
        self.settings |= settings
        self.start_coordinator()
        return self.wait_ready()

    def start_worker(self, name, *flags, env=None, program=(BIN / "ftworker",)):
        """Start a one-thread CPU worker with a cache of its own. Later flags beat earlier ones."""
        tls = [f"--tls-{key}={path}" for key, path in self.settings.get("tls", {}).items()]
        command = [
            *(*program, "--cpu", "--threads=1", f"--name={name}", "--listen=127.0.0.1:0", *tls),
            f"--coordinator={self.settings['cluster_listen']}",
            f"--cache-dir={self.folder / f'cache-{len(self.workers)}'}",
            *(*self._worker_flags, *flags),
        ]
        token = {"FT_CLUSTER_TOKEN": self.settings.get("cluster_token", "")}
        if earlier := self.workers.get(name):
            earlier.end()
        log = self.folder / f"worker-{list(self.workers | {name: None}).index(name)}.log"
        self.workers[name] = Daemon(command, log, token | self.env | (env or {}))
        return self.workers[name]

    def status(self):
        return self.admin.GetStatus(
            admin_pb2.GetStatusRequest(), metadata=self.metadata, timeout=30
        )

    def stages(self):
        """The status of each worker that has an assignment, in the pipeline's order."""
        return [worker for worker in self.status().workers if worker.HasField("stage")]

    def wait_until(self, condition, timeout_s=PATIENCE_S):
        """Wait for a condition on the ClusterStatus, and return that status."""
        seen = None

        def met():
            nonlocal seen
            assert self.coordinator.poll() is None, f"ftcoord exited:\n{self.coordinator.log}"
            try:
                seen = self.status()
            except grpc.RpcError as error:
                seen = error
                return False
            return condition(seen)

        wait_for(met, lambda: f"the cluster, which last said:\n{seen}", timeout_s)
        return seen

    def wait_ready(self, stages=None):
        """Wait until a pipeline serves: one of that many stages, if `stages` is given."""

        def ready(status):
            serving = [w for w in status.workers if w.state == admin_pb2.WORKER_STATE_SERVING]
            return status.ready and stages in (None, len({worker.stage for worker in serving}))

        return self.wait_until(ready)

    def wait_clean(self):
        """Wait until no request, KV block or stage's sequence is left, and return the status."""
        return self.wait_until(
            lambda s: (
                not (s.running or s.queued or s.kv_blocks_used)
                and not any(worker.live_sequences for worker in s.workers)
            )
        )

    def counters(self):
        """A clean cluster's status, with final counters. They may lag by a second."""
        self.wait_clean()
        time.sleep(1)
        return self.status()

    def generate(self, prompt, **fields):
        """The first Output of a whole `request(prompt, **fields)`."""
        message = request(prompt, **fields)
        return self.inference.Generate(message, metadata=self.metadata, timeout=240).outputs[0]

    def stream(self, prompt, timeout=240, **fields):
        message = request(prompt, **fields)
        return self.inference.GenerateStream(message, metadata=self.metadata, timeout=timeout)

    def drain(self, name):
        token = bearer(self.settings.get("cluster_token"))
        self.admin.Drain(admin_pb2.DrainRequest(worker=name), metadata=token, timeout=PATIENCE_S)
