"""Chooses the worker's device and its share of the machine, and proves the kernels on it."""

import logging
import os
from dataclasses import dataclass
from pathlib import Path

import torch

from ftcluster import linux
from ftcluster.errors import UserError
from ftcluster.sizes import format_bytes
from ftcluster.v1 import cluster_pb2 as wire
from ftops.check import set_aside_wrong_kernels
from ftops.cpu import CpuOps
from ftops.cuda import CudaOps
from ftops.ops import Ops
from ftops.speed import measure
from ftworker.cores import local_rank, share_of_cores

log = logging.getLogger(__name__)

# The rest is left for a step's own tensors, and on a CPU for everything else that runs there.
_SHARE_OF_GPU_MEMORY, _SHARE_OF_HOST_MEMORY = 0.9, 0.75


@dataclass(frozen=True)
class Device:
    ops: Ops
    label: str  # as in the worker's default name
    summary: str
    offer: wire.Hello  # the fields that describe the device


def open_device(
    gpu: int | None,
    cpu: bool,
    threads: int | None,
    memory: int | None,
    cache_dir: Path | None = None,
) -> Device:
    torch.set_num_threads(1)  # the kernels have their own threads
    if gpu is None and not cpu and _has_gpu():
        rank = local_rank()
        gpu = rank.number % max(1, torch.cuda.device_count()) if rank else 0

    ops: Ops
    if gpu is None:
        count, cores, duty = share_of_cores(threads)
        ops = CpuOps(count, cores)
        label, hardware = "cpu", f"{linux.processor_name()}, {ops.name}, {count} threads"
        hardware += f" for {duty:.0%} of the time" if duty < 1 else ""
        summary = f"the CPU, with {ops.name} kernels on {count} thread{'s' * (count > 1)}"
        uuid = ""
        pools = {k: int(v * _SHARE_OF_HOST_MEMORY) for k, v in linux.memory_pools().items()}
    else:
        ops = CudaOps(gpu, cache_dir)
        card = torch.cuda.get_device_properties(gpu)
        label, hardware, summary = f"gpu{gpu}", card.name, f"GPU {gpu}, {card.name}"
        uuid = str(card.uuid)
        pools, duty = {uuid: int(ops.gpu.free_memory() * _SHARE_OF_GPU_MEMORY)}, 1
    if memory == 0:
        raise UserError("--memory must be more than 0")
    if memory and gpu is None and memory > (free := linux.available_memory()):
        log.warning("--memory is more than the %s that is free here", format_bytes(free))

    set_aside_wrong_kernels(ops)
    wrong = ", ".join(sorted(ops.tuner.wrong))
    warning = f" (WRONG on this card, not used: {wrong})" if wrong else ""
    speed = measure(ops, torch.bfloat16)
    offer = wire.Hello(
        device=str(ops.device),
        card=uuid,
        kernels=ops.name + warning,
        hardware=hardware + warning,
        shared_memory="" if memory else list(pools)[-1],
        memory_pools={} if memory else pools,
        memory_bytes=memory or min(pools.values()),
        host_bytes=linux.available_memory(),
        bytes_per_s=speed.bytes_per_s * duty,  # its best pass ran between two of the quota's stops
        flops_per_s=speed.flops_per_s * duty,
    )
    return Device(ops, label, summary, offer)


def _has_gpu() -> bool:
    """A card that torch cannot use counts too, so that the user learns why and can mend it."""
    if "CUDA_VISIBLE_DEVICES" in os.environ:
        return torch.cuda.is_available()
    return torch.cuda.is_available() or linux.has_nvidia_card()
