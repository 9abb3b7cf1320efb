"""A Hugging Face hub on loopback that counts downloads, and the processes that use it."""

import hashlib
import json
import os
import re
import sys
import threading
from collections import Counter
from contextlib import suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import unquote, urlsplit

from tests.support.cluster import BIN, Daemon

NAME = "acme/tiny"

# Some network file systems grant every lock at once.
USELESS_LOCKS = "import fcntl; fcntl.flock = lambda *_: None"

NO_PAUSES = "from ftcoord.checkpoints import outages; outages._FIRST_PAUSE_S = 0"


def ftcoord_after(prelude):
    """The command, inside a host program that first runs `prelude`."""
    return [sys.executable, "-c", f"{prelude}\nfrom ftcoord.cli import main\nmain()"]


class MockHub(ThreadingHTTPServer):
    """Holds one model, NAME. A process that is given `env` uses it, with a cache in `folder`."""

    def __init__(self, folder):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.folder, self.cache = folder, folder / "hf" / "hub"
        self.env = {
            "HF_ENDPOINT": f"http://127.0.0.1:{self.server_port}",
            "HF_HOME": str(self.cache.parent),
            "HF_HUB_CACHE": str(self.cache),
            "HF_MODULES_CACHE": str(folder / "hf" / "modules"),
            "HF_HUB_DISABLE_TELEMETRY": "1",
            "HF_HUB_OFFLINE": "0",
            "HF_TOKEN": "",
            "no_proxy": "127.0.0.1",
        }
        self.commits, self.branches = {}, {}
        self.requests, self.downloads = [], []  # a look at a file's start is no download
        self.token = None  # if set, the model is gated
        self.outage = None  # a status for every request, or 0 to hang up
        self.page = None  # a status and a body, with which a proxy answers in the hub's place
        self.troubled = ""  # either of the two hits only the paths that hold this
        self.stalling = False  # weights stop half way, until their event in `stalled` is set
        self.stalled = []
        self._processes = []

    def __enter__(self):
        threading.Thread(target=self.serve_forever, args=[0.02], daemon=True).start()
        return self

    def __exit__(self, *_):
        for process in self._processes:
            process.end()
        self.resume()
        self.shutdown()
        self.server_close()

    def publish(self, folder, branch="main"):
        commit = hashlib.sha1(os.urandom(8)).hexdigest()
        files = (path for path in folder.rglob("*") if path.is_file())
        self.commits[commit] = {str(path.relative_to(folder)): path.read_bytes() for path in files}
        self.branches[branch] = commit
        return commit

    def resume(self):
        self.stalling = False
        for event in self.stalled:
            event.set()

    def weight_downloads(self):
        return Counter(name for name in self.downloads if _is_weights(name))

    def strays(self):
        return [p.name for p in self.cache.rglob("*") if p.suffix in (".incomplete", ".tmp")]

    def start(self, command, **env):
        log = self.folder / f"process-{len(self._processes)}.log"
        self._processes.append(Daemon(command, log, self.env | env))
        return self._processes[-1]

    def start_fetch(self, *settings, model=NAME, program=(BIN / "ftcoord",), **env):
        flags = [f"--set={setting}" for setting in settings]
        return self.start([*program, "fetch", f"--model={model}", *flags], **env)

    def fetch(self, *settings, **options):
        """The output of an `ftcoord fetch` that must succeed."""
        return succeeded(self.start_fetch(*settings, **options))

    def refused(self, *settings, **options):
        """The one error of an `ftcoord fetch` that must fail."""
        process = self.start_fetch(*settings, **options)
        assert process.wait() == 2, process.log
        [error] = [line for line in process.log.splitlines() if " info " not in line]
        assert error.startswith("ftcoord: error: ")
        return error


def succeeded(process):
    assert process.wait() == 0, process.log
    return process.log


def _is_weights(name):
    return name.endswith((".safetensors", ".bin", ".h5", ".onnx", ".gguf"))


class _Handler(BaseHTTPRequestHandler):
    server: MockHub

    def do_GET(self):
        hub, path = self.server, unquote(urlsplit(self.path).path)
        hub.requests.append(path)
        listing = re.fullmatch(rf"/api/models/{NAME}(?:/(revision|tree)/([^/]+).*)?", path)
        file = re.fullmatch(rf"/{NAME}/resolve/([^/]+)/(.+)", path)
        if hub.page and hub.troubled in path:
            status, body = hub.page
            return self._send(body, status, {"Content-Type": "text/html; charset=windows-1252"})
        if hub.outage is not None and hub.troubled in path:
            return self._refuse(hub.outage, "") if hub.outage else None
        if not (listing or file):
            return self._refuse(401, "RepoNotFound")
        revision = (listing[2] or "main") if listing else file[1]
        if (commit := hub.branches.get(revision, revision)) not in hub.commits:
            return self._refuse(404, "RevisionNotFound")
        if file:
            return self._send_file(commit, file[2])
        if listing[1] == "tree":
            return self._send(b"[]")
        siblings = [{"rfilename": name} for name in hub.commits[commit]]
        return self._send(json.dumps({"id": NAME, "sha": commit, "siblings": siblings}).encode())

    do_HEAD = do_GET

    def _send_file(self, commit, name):
        hub = self.server
        if hub.token and self.headers["Authorization"] != f"Bearer {hub.token}":
            return self._refuse(401, "GatedRepo")
        if (data := hub.commits[commit].get(name)) is None:
            return self._refuse(404, "EntryNotFound")
        headers = {"X-Repo-Commit": commit, "ETag": f'"{hashlib.sha256(data).hexdigest()}"'}
        if wanted := re.fullmatch(r"bytes=0-(\d+)", self.headers.get("Range", "")):
            start = data[: int(wanted[1]) + 1]
            headers["Content-Range"] = f"bytes 0-{len(start) - 1}/{len(data)}"
            return self._send(start, 206, headers)
        if self.command == "GET":
            hub.downloads.append(name)
        return self._send(data, headers=headers, may_stall=_is_weights(name))

    def _refuse(self, status, code):
        self._send(b"", status, {"X-Error-Code": code})

    def _send(self, data, status=200, headers=None, may_stall=False):
        with suppress(ConnectionError):  # the client was killed
            self.send_response(status)
            for key, value in {"Content-Length": len(data), **(headers or {})}.items():
                self.send_header(key, value)
            self.end_headers()
            if self.command == "GET":
                self.wfile.write(data[: len(data) // 2])
                if may_stall and self.server.stalling:
                    self.server.stalled.append(resumed := threading.Event())
                    resumed.wait()
                self.wfile.write(data[len(data) // 2 :])

    def log_message(self, *_):
        pass
