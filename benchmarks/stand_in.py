"""SIMULATED: what the host's work would cost beside a GPU, measured with a device that sleeps.

    python benchmarks/stand_in.py [--step-ms 5] [--stages 1] [--streams 256] [--tokens 1000]

The daemons, their sockets and the model's tokenizer are real. Each stage is stand_in_worker.py,
and together they take as long as an H100 would need to read a model of 8B in bfloat16. The host's
work inside a real step, which is to index its rows and launch its kernels, is not measured.
"""

import argparse
import asyncio
import json
import os
import statistics
import subprocess
import sys
import time
from collections.abc import Awaitable, Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from pathlib import Path
from typing import NamedTuple

import grpc
import psutil
from servers import HOST, Ours, add_cluster_options, free_ports

from ftcluster import network
from ftcluster.v1 import inference_pb2 as pb
from ftcluster.v1.inference_pb2_grpc import InferenceStub


class Received(NamedTuple):
    tokens: int
    characters: int
    arrivals: list[float]  # of each message


Stream = Callable[[str, int], Awaitable[Received]]


@contextmanager
def stand_in_cluster(options: argparse.Namespace) -> Iterator[Ours]:
    address = f"{HOST}:{free_ports(1)[0]}"
    script = Path(__file__).with_name("stand_in_worker.py")
    command = [sys.executable, script, "--cpu", "--threads=1", f"--coordinator={address}"]
    command += [f"--listen={HOST}:0", "--memory=1024GiB"]  # its KV cache is never touched
    env = os.environ | {"STEP_MS": str(options.step_ms / options.stages)}
    context = 64 + options.tokens
    settings = [
        f"cluster_listen={address}",
        "local_workers=0",
        f"stages={options.stages}",
        "speculation=false",
        f"max_running={options.streams}",
        f"kv_cache_tokens={options.streams * context}",
    ]
    with ExitStack() as stack:
        for _ in range(options.stages):
            worker = subprocess.Popen(command, env=env, stderr=subprocess.DEVNULL)
            stack.callback(worker.wait)
            stack.callback(worker.kill)
        yield stack.enter_context(Ours(options, *settings))


def over_grpc(channel: grpc.aio.Channel) -> Stream:
    async def stream(prompt: str, length: int) -> Received:
        request = pb.GenerateRequest(
            prompt=prompt, max_new_tokens=length, stopping={"ignore_eos": True}
        )
        tokens, characters, arrivals = 0, 0, []
        async for response in InferenceStub(channel).GenerateStream(request):
            arrivals.append(time.perf_counter())
            for output in response.outputs:
                tokens += len(output.token_ids)
                characters += len(output.text)
        return Received(tokens, characters, arrivals)

    return stream


def over_http(port: int) -> Stream:
    """A bare client, which leaves the cores to the daemons. In HTTP/1.0 a body has no chunks."""

    async def stream(prompt: str, length: int) -> Received:
        fields = {"prompt": prompt, "max_tokens": length, "ignore_eos": True, "stream": True}
        body = json.dumps(fields | {"stream_options": {"include_usage": True}})
        reader, writer = await asyncio.open_connection(HOST, port)
        request = f"POST /v1/completions HTTP/1.0\r\ncontent-length: {len(body)}\r\n\r\n{body}"
        writer.write(request.encode())
        events = [(line, time.perf_counter()) async for line in reader if line[:7] == b"data: {"]
        writer.close()
        *chunks, last = (json.loads(line.removeprefix(b"data: ")) for line, _ in events)
        characters = sum(len(chunk["choices"][0]["text"]) for chunk in chunks)
        arrivals = [arrival for _, arrival in events[:-1]]
        return Received(last["usage"]["completion_tokens"], characters, arrivals)

    return stream


async def one_stream(stream: Stream, options: argparse.Namespace) -> dict[str, float]:
    """Each token after the first is one step."""
    tokens, _, arrivals = await stream("Once upon a time", options.tokens)
    period_ms = 1000 * (arrivals[-1] - arrivals[0]) / (tokens - 1)
    return {"% busy": 100 * options.step_ms / period_ms, "ms between tokens": period_ms}


async def many_streams(
    stream: Stream, options: argparse.Namespace, coordinator: psutil.Process
) -> dict[str, float]:
    """The CPU time is that of all the coordinator's threads, in the kernel too."""
    began, cpu_before = time.perf_counter(), sum(coordinator.cpu_times()[:2])
    prompts = (f"Story number {number} begins" for number in range(options.streams))
    received = await asyncio.gather(*(stream(prompt, options.tokens) for prompt in prompts))
    wall_s, cpu_s = time.perf_counter() - began, sum(coordinator.cpu_times()[:2]) - cpu_before
    if not all(each.tokens == options.tokens and each.characters for each in received):
        sys.exit("a stream lacks some of its tokens, or its text")
    tokens = options.streams * options.tokens
    return {
        "tokens per second of the coordinator's CPU time": tokens / cpu_s,
        "tokens per second of the clock": tokens / wall_s,
        "tokens in a message": tokens / sum(len(each.arrivals) for each in received),
    }


async def report(
    title: str, measure: Callable[[], Awaitable[dict[str, float]]], rounds: int
) -> None:
    figures = [await measure() for _ in range(rounds)]
    print(title)
    for name in figures[0]:
        values = [each[name] for each in figures]
        spread = f"{min(values):,.2f} to {max(values):,.2f}"
        print(f"{statistics.median(values):12,.2f} {name} ({spread})", flush=True)


async def run(ours: Ours, options: argparse.Namespace) -> None:
    coordinator, streams, rounds = ours.processes()[0], options.streams, options.rounds
    async with grpc.aio.insecure_channel(ours.address, network.channel_options()) as channel:
        rpc, http = over_grpc(channel), over_http(ours.port)
        print(f"SIMULATED device, with steps of {options.step_ms:g} ms. Medians, and ranges:")
        await report("1 stream over gRPC", partial(one_stream, rpc, options), rounds)
        for name, stream in {"gRPC": rpc, "HTTP": http}.items():
            measure = partial(many_streams, stream, options, coordinator)
            await report(f"{streams} streams over {name}", measure, rounds)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    add_cluster_options(parser)
    parser.set_defaults(model="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--step-ms", type=float, default=5, help="through all the stages")
    parser.add_argument("--stages", type=int, default=1)
    parser.add_argument("--streams", type=int, default=256)
    parser.add_argument("--tokens", type=int, default=1000, help="of each stream; at least 2")
    parser.add_argument("--rounds", type=int, default=3)
    options = parser.parse_args()
    with stand_in_cluster(options) as ours:
        asyncio.run(run(ours, options))


if __name__ == "__main__":
    main()
