"""Workers that the coordinator starts, and restarts, on its own host."""

import asyncio
import logging
import os
import socket
import sys
import time

from ftcluster.errors import UserError
from ftcluster.network import Address
from ftcoord.config import Config

log = logging.getLogger(__name__)

_LONGEST_PAUSE_S = 30.0


def worker_arguments(config: Config, coordinator: Address) -> list[str]:
    """The flags of a worker that the coordinator launches. The token goes in the environment."""
    arguments = ["--coordinator", str(coordinator), "--cache-dir", str(config.cache_dir)]
    for name in ("cert", "key", "ca") if config.tls else ():
        if path := getattr(config.tls, name):
            arguments += [f"--tls-{name}", str(path)]
    return arguments


async def run_local_worker(config: Config, coordinator: Address, index: int) -> None:
    if coordinator.is_wildcard:
        coordinator = coordinator._replace(host=socket.gethostname() if config.tls else "127.0.0.1")
    command = [sys.executable, "-m", "ftworker", *worker_arguments(config, coordinator)]
    environment = {
        "FT_CLUSTER_TOKEN": config.cluster_token or "",
        "LOCAL_RANK": str(index),
        "LOCAL_WORLD_SIZE": str(config.local_workers),
    }
    await keep_running(f"local worker {index}", command, environment)


async def keep_running(name: str, command: list[str], environment: dict[str, str]) -> None:
    """Restart a child until it exits with status 0, or this task is cancelled."""
    environment = os.environ | environment | {"FT_PARENT_PID": str(os.getpid()), "HF_TOKEN": ""}
    pause_s, first = 0.0, True
    while True:
        began = time.monotonic()
        # In a session of its own, so that Ctrl-C reaches only the coordinator, which drains.
        process = await asyncio.create_subprocess_exec(
            *command, env=environment, stdin=asyncio.subprocess.DEVNULL, start_new_session=True
        )
        try:
            status = await process.wait()
        finally:
            if process.returncode is None:
                process.kill()
                await process.wait()
        if status == 0:
            return
        if status == 2 and first:
            raise UserError(f"{name} cannot start; its own error is above")
        lasted = time.monotonic() - began > _LONGEST_PAUSE_S
        pause_s = 0 if lasted else min(pause_s + 1, _LONGEST_PAUSE_S)
        first = False
        log.warning("%s ended with status %d; starting it again", name, status)
        await asyncio.sleep(pause_s)
