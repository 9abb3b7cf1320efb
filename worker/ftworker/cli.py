"""The `ftworker` command."""

import gc
import logging
import os
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Annotated

import typer
from typer import Option

from ftcluster import linux
from ftcluster.commands import Version, run_command
from ftcluster.errors import UserError
from ftcluster.logs import setup_logging
from ftcluster.network import Address
from ftcluster.paths import default_cache_dir, expand_home
from ftcluster.security import Tls
from ftcluster.sizes import format_bytes, parse_bytes
from ftworker.cache import Cached, cached_checkpoints, prune

log = logging.getLogger(__name__)

app = typer.Typer(add_completion=False)

CacheDir = Annotated[Path | None, Option(help="For streamed weights and tuning.")]


@app.callback(invoke_without_command=True)
def work(
    context: typer.Context,
    gpu: Annotated[int | None, Option(min=0, help="The GPU to compute on.")] = None,
    cpu: Annotated[bool, Option("--cpu", help="Compute on the CPU.")] = False,
    coordinator: Annotated[
        str,
        Option(
            envvar="FT_COORDINATOR",
            metavar="HOST:PORT,...",
            help="Its cluster_listen, and then that of each standby.",
        ),
    ] = "127.0.0.1:8100",
    name: Annotated[str | None, Option(help="Default: the host and the device.")] = None,
    threads: Annotated[int | None, Option(min=1, max=1024, help="Default: one a core.")] = None,
    memory: Annotated[
        str | None, Option(metavar="8GiB", help="For weights and KV. Default: most that is free.")
    ] = None,
    cache_dir: CacheDir = None,
    listen: Annotated[
        str | None, Option(metavar="HOST:PORT", help="Default: the first free port from 8101.")
    ] = None,
    advertise: Annotated[
        str | None, Option(metavar="HOST:PORT", help="Where other workers reach this one.")
    ] = None,
    tls_cert: Annotated[Path | None, Option(help="This worker's certificate.")] = None,
    tls_key: Annotated[Path | None, Option(help="Its private key.")] = None,
    tls_ca: Annotated[Path | None, Option(help="The authority of the other daemons.")] = None,
    version: Version = False,
) -> None:
    """Join a cluster and run one stage of its model. The secret comes from FT_CLUSTER_TOKEN."""
    cache_dir = context.obj = expand_home(cache_dir or default_cache_dir())
    if context.invoked_subcommand:
        return
    if parent := os.environ.get("FT_PARENT_PID"):
        linux.die_with_parent(int(parent))
    setup_logging("ftworker")
    if cpu and gpu is not None:
        raise UserError("give --gpu or --cpu, not both")
    if name is not None and not (0 < len(name) <= 200 and name.isprintable()):
        raise UserError("--name must be 1 to 200 printable characters")
    tls = Tls(tls_cert, tls_key, tls_ca) if tls_cert or tls_key or tls_ca else None
    if tls:
        tls.server_credentials()
    coordinators = Address.parse_list(coordinator)
    own, advertised = (Address.parse(text) if text else None for text in (listen, advertise))
    budget = parse_bytes(memory) if memory else None

    # Importing torch takes a second, which a mistyped flag should not have to wait for.
    from ftworker.daemon import Daemon, Settings
    from ftworker.device import open_device

    linux.reuse_large_buffers()
    gc.freeze()  # or each full collection would stall a step to walk all that torch has imported

    # A thread that runs an op gets pinned, and the threads that it starts would inherit that.
    with ThreadPoolExecutor(1) as aside:
        device = aside.submit(open_device, gpu, cpu, threads, budget, cache_dir).result()
    log.info("computing on %s, in %s", device.summary, format_bytes(device.offer.memory_bytes))
    settings = Settings(name, coordinators, own, advertised, cache_dir, tls)
    raise typer.Exit(Daemon(settings, device, os.environ.get("FT_CLUSTER_TOKEN") or None).run())


@app.command()
def cache(
    context: typer.Context,
    pruning: Annotated[bool, Option("--prune", help="Delete those that no worker uses.")] = False,
    cache_dir: CacheDir = None,
) -> None:
    """List the checkpoints whose weights have been streamed to this host."""
    folder = expand_home(cache_dir or context.obj)
    try:
        found, freed = cached_checkpoints(folder), 0
        for each in found:
            is_gone = pruning and prune(each.folder)
            freed += each.size if is_gone else 0
            print(_line(each, is_gone))
    except OSError as error:
        raise UserError(
            f"cannot {'prune' if pruning else 'read'} {folder}: {error.strerror}; "
            "run this as the workers' user, with their --cache-dir"
        ) from None
    left = f"{folder} holds {format_bytes(sum(each.size for each in found) - freed)} of weights"
    print(f"freed {format_bytes(freed)}; {left}" if pruning else left)


def _line(cached: Cached, is_gone: bool) -> str:
    state = time.strftime("last used %Y-%m-%d %H:%M", time.localtime(cached.last_used))
    if is_gone:
        state = "deleted"
    elif cached.users:
        state = f"in use by {', '.join(cached.users)}"
    line = f"{cached.folder.name}  {format_bytes(cached.size):>10}  {cached.model or '-'}  {state}"
    return "".join(c if c.isprintable() else "?" for c in line)


def main() -> None:
    run_command(app, "ftworker")
