"""Serves the real dashboard, with statuses and answers that a test dictates and paces."""

import json
import queue
import threading
import time
from contextlib import suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

from google.protobuf.json_format import MessageToDict

from ftcluster.v1.admin_pb2 import ClusterStatus
from ftcoord.api import dashboard

TOKENS_PER_S = 100  # by its own clock, which goes on by a second with each status
HANG_UP = object()


def text(content, field="content"):
    return {"choices": [{"delta": {field: content}}]}


def end(reason="stop", new_tokens=3, total_tokens=9):
    usage = {"completion_tokens": new_tokens, "total_tokens": total_tokens}
    finish = {"choices": [{"delta": {}, "finish_reason": reason}]}
    return [finish, {"choices": [], "usage": usage}, "[DONE]"]


def refusal(status, message, code=None):
    return status, json.dumps({"error": {"message": message, "code": code}})


def worker(name, **fields):
    sizes = {"memory_bytes": 1 << 30, "layer_count": 4 if "stage" in fields else 0}
    state = "WORKER_STATE_SERVING" if "stage" in fields else "WORKER_STATE_SPARE"
    return {"name": name, "state": state, "device": "cpu"} | sizes | fields


class ScriptedCoordinator(ThreadingHTTPServer):
    def __init__(self):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.status = {"ready": True, "workers": [worker("w0", stage=0)]}
        self.unknown_fields = ()
        self.reachable, self.delay_s, self.polls = True, 0, 0
        self.requests, self._script = [], queue.Queue()
        threading.Thread(target=self.serve_forever, args=[0.01], daemon=True).start()

    def __exit__(self, *_):
        self.say(*[HANG_UP] * len(self.requests))
        self.shutdown()
        self.server_close()

    def say(self, *items):
        """Each is a chunk, "[DONE]", HANG_UP, or the (status, body) of a refusal."""
        for item in items:
            self._script.put(item)

    def answer(self):
        while (item := self._script.get()) is not HANG_UP:
            yield item
            if item == "[DONE]" or isinstance(item, tuple):
                return

    def describe(self):
        self.polls += 1
        status = ClusterStatus(model="model", layers=4, max_context=1000, **self.status)
        status.tokens_generated = TOKENS_PER_S * self.polls
        for each in status.workers:
            each.busy_s = self.polls / 2
        fields = MessageToDict(
            status, always_print_fields_with_no_presence=True, preserving_proto_field_name=True
        )
        for holder in (fields, *fields["workers"]):
            for name in self.unknown_fields:
                holder.pop(name, None)
        return json.dumps(fields | {"has_chat_template": True, "clock_s": self.polls})


class _Handler(BaseHTTPRequestHandler):
    def handle(self):
        with suppress(ConnectionError):
            super().handle()

    def do_GET(self):
        if self.path == "/":
            page = dashboard.page()
            self._begin(200, page.headers)
            self.wfile.write(page.body)
        elif self.server.reachable:
            status = self.server.describe()
            time.sleep(self.server.delay_s)
            self._begin(200, {"content-type": "application/json"})
            self.wfile.write(status.encode())

    def do_POST(self):
        self.server.requests.append(
            json.loads(self.rfile.read(int(self.headers["content-length"])))
        )
        for number, item in enumerate(self.server.answer()):
            if isinstance(item, tuple):
                self._begin(item[0], {})
                self.wfile.write(item[1].encode())
                return
            if number == 0:
                self._begin(200, {"content-type": "text/event-stream"})
            self.wfile.write(f"data: {item if item == '[DONE]' else json.dumps(item)}\n\n".encode())

    def _begin(self, status, headers):
        self.send_response(status)
        for name, value in headers.items():
            self.send_header(name, value)
        self.end_headers()

    def log_message(self, *_):
        pass
