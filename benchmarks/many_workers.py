"""How long a real coordinator takes to assign layers to many workers that join at once.

    python benchmarks/many_workers.py [--workers 64]

The workers are simulated: each speaks the control protocol over its own connection, at a speed of
its own, and loads nothing. The model is a tiny one of 128 layers.
"""

import argparse
import asyncio
import random
import subprocess
import sys
import tempfile
import time

import grpc
import transformers
from servers import HOST, free_ports

from ftcluster import codec, network
from ftcluster.v1 import cluster_pb2 as wire
from ftcluster.v1.cluster_pb2_grpc import MembershipStub


async def join_until_assigned(address: str, index: int, preparing: set[int]) -> None:
    """Join, and return if this is the last of the plan's workers to be assigned its layers."""
    speed = random.Random(index).uniform(1, 3)
    hello = wire.Hello(
        version=codec.VERSION,
        name=f"w{index}",
        address=f"{HOST}:{index + 1}",
        device="cpu",
        memory_bytes=8 << 30,
        bytes_per_s=speed * 1e10,
        flops_per_s=speed * 1e11,
    )
    async with grpc.aio.insecure_channel(address, network.channel_options()) as channel:
        call = MembershipStub(channel).Join()
        await call.write(wire.WorkerMessage(hello=hello))
        async for order in call:
            if order.HasField("prepare"):
                preparing.add(index)
                await call.write(wire.WorkerMessage(prepared={"epoch": order.prepare.epoch}))
            elif order.HasField("assign"):
                preparing.remove(index)
                if not preparing:
                    return


async def seconds_to_assign(address: str, count: int) -> float:
    began, preparing = time.perf_counter(), set()
    workers = [
        asyncio.create_task(join_until_assigned(address, n, preparing)) for n in range(count)
    ]
    await next(asyncio.as_completed(workers))
    return time.perf_counter() - began


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--workers", type=int, default=64)
    count = parser.parse_args().workers
    config = transformers.GPT2Config(n_layer=max(128, count), n_embd=16, n_head=2)
    with tempfile.TemporaryDirectory() as folder:
        transformers.GPT2LMHeadModel(config).save_pretrained(folder)
        for stages in (count, "auto"):
            address = f"{HOST}:{free_ports(1)[0]}"
            settings = [f"stages={stages}", f"cluster_listen={address}", f"listen={HOST}:0"]
            command = [sys.executable, "-m", "ftcoord", f"--model={folder}"]
            command += [f"--set={each}" for each in (*settings, "http=null", "local_workers=0")]
            with subprocess.Popen(command, stderr=subprocess.DEVNULL) as coordinator:
                try:
                    with grpc.insecure_channel(address) as channel:
                        grpc.channel_ready_future(channel).result(60)
                    seconds = asyncio.run(asyncio.wait_for(seconds_to_assign(address, count), 60))
                finally:
                    coordinator.kill()
            print(f"stages: {stages}: {count} workers joined, and had a plan after {seconds:.2f} s")


if __name__ == "__main__":
    main()
