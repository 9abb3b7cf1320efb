"""The servers that a benchmark starts, pauses and calls, all on this host."""

import argparse
import json
import os
import random
import shlex
import socket
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, closing, contextmanager, suppress
from http.client import HTTPConnection, HTTPException
from signal import SIGCONT, SIGKILL, SIGSTOP, SIGTERM, Signals, signal
from typing import Any, Self

import psutil

import ftclient
from ftcluster.errors import UserError

HOST = "127.0.0.1"
_PATIENCE_S = 600


class Server:
    """One with OpenAI's /v1/completions. Given a shell command, it runs that until the exit."""

    def __init__(self, port: int, command: str | None = None) -> None:
        self.port, self._command = port, command
        self._process: subprocess.Popen[bytes] | None = None
        self._exit = ExitStack()

    def __enter__(self) -> Self:
        signal(SIGTERM, lambda *_: sys.exit(1))  # or a paused server would stay for ever
        with ExitStack() as stack:
            if self._command:
                self._log = stack.enter_context(tempfile.TemporaryFile())
                self._process = subprocess.Popen(
                    self._command,
                    shell=True,
                    stdin=subprocess.DEVNULL,
                    stdout=self._log,
                    stderr=self._log,
                    start_new_session=True,
                )
                stack.callback(self._process.wait)
                stack.callback(self._signal, SIGKILL)
            self._wait_ready()
            with self._call("GET", "/v1/models") as response:
                self._model = json.load(response)["data"][0]["id"]
            self._exit = stack.pop_all()
        return self

    def __exit__(self, *_: object) -> None:
        self._exit.close()

    def pause(self) -> None:
        """Some servers spin while idle. One that was already running is left alone."""
        self._signal(SIGSTOP)

    @contextmanager
    def resumed(self) -> Iterator[None]:
        self._signal(SIGCONT)
        self._wait_ready()
        yield
        self.pause()

    def processes(self) -> list[psutil.Process]:
        if self._process is None or self._process.poll() is not None:
            return []
        root = psutil.Process(self._process.pid)
        return [root, *root.children(recursive=True)]

    def send(self, prompt: list[int], new_tokens: int) -> Iterator[int]:
        """A greedy stream. Chunks carry no counts, so the last makes up for tokens without one."""
        body = {
            "model": self._model,
            "prompt": prompt,
            "max_tokens": new_tokens,
            "temperature": 0,
            "ignore_eos": True,
            "stream": True,
            "stream_options": {"include_usage": True},
        }
        counted, usage = 0, {}
        with self._call("POST", "/v1/completions", json.dumps(body)) as response:
            for line in response:
                if not line.startswith(b"data: {"):
                    continue
                chunk = json.loads(line.removeprefix(b"data: "))
                if "error" in chunk:
                    raise UserError(f"the stream from port {self.port} failed: {chunk['error']}")
                usage = chunk.get("usage") or usage
                for choice in chunk["choices"]:
                    tokens = new_tokens - counted if choice.get("finish_reason") else 1
                    counted += tokens
                    yield tokens
        if (made := usage.get("completion_tokens")) != new_tokens:
            raise UserError(
                f"port {self.port} reports {made} new tokens, not {new_tokens}: "
                "a peer must heed ignore_eos and include_usage"
            )

    @contextmanager
    def _call(self, method: str, path: str, body: str | None = None) -> Iterator[Any]:
        with closing(HTTPConnection(HOST, self.port, timeout=_PATIENCE_S)) as connection:
            connection.request(method, path, body, {"content-type": "application/json"})
            if (response := connection.getresponse()).status != 200:
                cause = response.read(500).decode(errors="replace")
                raise UserError(f"{path} on port {self.port} answers {response.status}: {cause}")
            yield response

    def _wait_ready(self) -> None:
        deadline = time.monotonic() + (_PATIENCE_S if self._process else 0)
        while True:
            try:
                with self._call("GET", "/health"):
                    return
            except (OSError, HTTPException, UserError) as error:
                if self._process and self._process.poll() is not None:
                    self._log.seek(0)
                    sys.stderr.buffer.write(self._log.read()[-4000:])
                    raise UserError(f"`{self._command}` ended; its output is above") from None
                if time.monotonic() > deadline:
                    raise UserError(f"no server is ready on port {self.port}: {error}") from None
            time.sleep(0.05)

    def _signal(self, number: Signals) -> None:
        for process in self.processes():
            with suppress(psutil.NoSuchProcess):
                process.send_signal(number)
        if self._process:  # a command that has ended may have left helpers in its group
            with suppress(ProcessLookupError):
                os.killpg(self._process.pid, number)


class Ours(Server):
    """A coordinator and its local workers, as the options of `add_cluster_options` ask."""

    def __init__(self, options: argparse.Namespace, *settings: str) -> None:
        port, grpc_port = free_ports(2)
        self.address = f"{HOST}:{grpc_port}"
        ports = [f"http={HOST}:{port}", f"listen={self.address}", f"cluster_listen={HOST}:0"]
        command = [sys.executable, "-m", "ftcoord", f"--model={options.model}"]
        # A pause must not pass for a failure.
        for setting in (*ports, f"failure_timeout_s={_PATIENCE_S}", *options.set, *settings):
            command += ["--set", setting]
        if options.cores:
            command = ["taskset", "--cpu-list", options.cores, *command]
        super().__init__(port, f"exec {shlex.join(command)}")

    def __enter__(self) -> Self:
        super().__enter__()
        self.client = self._exit.enter_context(ftclient.Client(self.address))
        return self


def add_cluster_options(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-360M-Instruct")
    parser.add_argument(
        "--set", action="append", default=[], metavar="KEY=VALUE", help="a key of cluster.yaml"
    )
    parser.add_argument("--cores", metavar="0,1", help="confine ftcluster to these cores")


def free_ports(count: int) -> Sequence[int]:
    """Below the ephemeral range, so that no outgoing call takes one before it is bound."""
    ports: set[int] = set()
    while len(ports) < count:
        port = random.SystemRandom().randrange(15000, 32000)
        with suppress(OSError), socket.create_server((HOST, port)):
            ports.add(port)
    return list(ports)
