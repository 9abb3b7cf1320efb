"""Chooses the worker's device and its share of the machine, and proves the kernels on it."""

import os
from dataclasses import dataclass
from pathlib import Path

import torch

from ftcluster import linux
from ftcluster.errors import UserError
from ftcluster.v1 import cluster_pb2 as wire
from ftops.check import set_aside_wrong_kernels
from ftops.cpu import CpuOps
from ftops.cuda import CudaOps
from ftops.ops import Ops
from ftops.speed import measure

# The rest is left for a step's own tensors, and on a CPU for everything else that runs there.
_SHARE_OF_GPU_MEMORY, _SHARE_OF_HOST_MEMORY = 0.9, 0.75

# A worker's rank among those on its host, and their number: from ftcoord or torchrun, Open MPI,
# MPICH and Slurm.
_LAUNCHERS = (
    ("LOCAL_RANK", "LOCAL_WORLD_SIZE"),
    ("OMPI_COMM_WORLD_LOCAL_RANK", "OMPI_COMM_WORLD_LOCAL_SIZE"),
    ("MPI_LOCALRANKID", "MPI_LOCALNRANKS"),
    ("SLURM_LOCALID", "SLURM_NTASKS_PER_NODE"),
)


@dataclass(frozen=True)
class Device:
    ops: Ops
    label: str  # as in the worker's default name
    summary: str
    offer: wire.Hello  # the fields that describe the device


def local_rank() -> tuple[int, int] | None:
    """This worker's place among those that a launcher started on this host."""
    for variables in _LAUNCHERS:
        rank, size = (os.environ.get(variable, "") for variable in variables)
        if rank.isdecimal():
            return int(rank), int(size) if size.isdecimal() else 0
    return None


def open_device(
    gpu: int | None,
    cpu: bool,
    threads: int | None,
    memory: int | None,
    cache_dir: Path | None = None,
) -> Device:
    torch.set_num_threads(1)  # the kernels have their own threads
    if gpu is None and not cpu and _has_gpu():
        gpu = (local_rank() or (0, 0))[0] % max(1, torch.cuda.device_count())

    ops: Ops
    if gpu is None:
        count, cores = _share_of_cores(threads)
        ops = CpuOps(count, cores)
        label, hardware = "cpu", f"{linux.processor_name()}, {ops.name}, {count} threads"
        summary = f"the CPU, with {ops.name} kernels on {count} thread{'s' * (count > 1)}"
        shared, free = linux.machine_id(), linux.available_memory() * _SHARE_OF_HOST_MEMORY
    else:
        ops = CudaOps(gpu, cache_dir)
        card = torch.cuda.get_device_properties(gpu)
        label, hardware, summary = f"gpu{gpu}", card.name, f"GPU {gpu}, {card.name}"
        shared, free = str(card.uuid), ops.gpu.free_memory() * _SHARE_OF_GPU_MEMORY
    if memory == 0:
        raise UserError("--memory must be more than 0")

    set_aside_wrong_kernels(ops)
    wrong = ", ".join(sorted(ops.tuner.wrong))
    warning = f" (WRONG on this card, not used: {wrong})" if wrong else ""
    speed = measure(ops, torch.bfloat16)
    offer = wire.Hello(
        device=str(ops.device),
        kernels=ops.name + warning,
        hardware=hardware + warning,
        shared_memory="" if memory else shared,
        memory_bytes=memory or int(free),
        host_bytes=linux.available_memory(),
        bytes_per_s=speed.bytes_per_s,
        flops_per_s=speed.flops_per_s,
    )
    return Device(ops, label, summary, offer)


def _has_gpu() -> bool:
    """A card that torch cannot use counts too, so that the user learns why and can mend it."""
    if "CUDA_VISIBLE_DEVICES" in os.environ:
        return torch.cuda.is_available()
    return torch.cuda.is_available() or linux.has_nvidia_card()


def _share_of_cores(threads: int | None) -> tuple[int, list[int] | None]:
    """How many threads to run, and the cores to pin them to if this worker has those alone."""
    cores, alone = linux.usable_cores(), False
    quota = linux.cpu_quota() or len(cores)
    if place := local_rank():
        rank, size = place
        # The coordinator hands down its own cores. Other launchers bind each rank to a share.
        if "FT_PARENT_PID" not in os.environ and linux.is_bound_to_cores():
            alone = True
        elif size:
            alone, quota = size <= len(cores), max(1, quota // size)
            cores = cores[rank * len(cores) // size : (rank + 1) * len(cores) // size]
    count = threads or max(1, min(len(cores), quota))
    return count, cores if alone and count == len(cores) else None
