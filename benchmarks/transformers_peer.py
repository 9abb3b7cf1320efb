"""transformers' `generate` in bfloat16, behind just enough of OpenAI's API for compare.py.

    python benchmarks/compare.py --peer-command 'python benchmarks/transformers_peer.py {port}'

Requests that arrive together become one call of `generate`, so `batch` runs as a plain batch, as
it would in a script. They must be of one size.
"""

import argparse
import json
import queue
import threading
from contextlib import suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from typing import Any, NamedTuple

import torch
from transformers import AutoModelForCausalLM
from transformers.generation.streamers import BaseStreamer

_GATHER_S = 0.015  # a batch is complete after this long without a new request


class Job(NamedTuple):
    prompt: list[int]
    new_tokens: int
    tokens: queue.SimpleQueue[int]


class Server(ThreadingHTTPServer):
    request_queue_size = 256


jobs: queue.SimpleQueue[Job] = queue.SimpleQueue()


class Handler(BaseHTTPRequestHandler):
    disable_nagle_algorithm = True

    def do_GET(self) -> None:
        """Serves as both /health and /v1/models."""
        self.send_response(200)
        self.end_headers()
        self.wfile.write(json.dumps({"data": [{"id": "transformers"}]}).encode())

    def do_POST(self) -> None:
        body = json.loads(self.rfile.read(int(self.headers["content-length"])))
        job = Job(body["prompt"], body["max_tokens"], queue.SimpleQueue())
        jobs.put(job)
        self.send_response(200)
        self.end_headers()
        for count in range(1, job.new_tokens + 1):
            finish = "length" if count == job.new_tokens else None
            choice = {"text": f" {job.tokens.get()}", "finish_reason": finish}
            chunk = {"choices": [choice], "usage": {"completion_tokens": count}}
            self.wfile.write(f"data: {json.dumps(chunk)}\n\n".encode())


class Dealer(BaseStreamer):
    def __init__(self, batch: list[Job]) -> None:
        self._batch = batch

    def put(self, value: torch.Tensor) -> None:
        if value.ndim == 1:  # the prompts come first, as a matrix
            for job, token in zip(self._batch, value.tolist(), strict=True):
                job.tokens.put(token)

    def end(self) -> None:
        pass


def next_batch() -> list[Job]:
    batch = [jobs.get()]
    with suppress(queue.Empty):
        while True:
            batch.append(jobs.get(timeout=_GATHER_S))
    return batch


@torch.inference_mode()
def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("port", type=int)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-360M-Instruct")
    options = parser.parse_args()

    model: Any = AutoModelForCausalLM.from_pretrained(options.model, dtype=torch.bfloat16)
    server = Server(("127.0.0.1", options.port), Handler)
    threading.Thread(target=server.serve_forever, daemon=True).start()
    while batch := next_batch():
        prompts = torch.tensor([job.prompt for job in batch])
        model.generate(
            prompts,
            attention_mask=torch.ones_like(prompts),
            do_sample=False,
            min_new_tokens=batch[0].new_tokens,
            max_new_tokens=batch[0].new_tokens,
            streamer=Dealer(batch),
        )


if __name__ == "__main__":
    main()
