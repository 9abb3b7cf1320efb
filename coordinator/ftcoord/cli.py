"""The `ftcoord` command."""

import asyncio
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Annotated, TypeVar

import typer
from typer import Option

from ftcluster.commands import Version, run_command
from ftcluster.errors import UserError
from ftcluster.logs import setup_logging
from ftcluster.sizes import parse_bytes
from ftcoord.checkpoints import open_checkpoint
from ftcoord.checkpoints.outages import HubDown, wait_out
from ftcoord.config import Config
from ftcoord.config_file import load_config
from ftcoord.daemon import Daemon
from ftcoord.plan import describe_plan

app = typer.Typer(add_completion=False)

T = TypeVar("T")

_HUB_ATTEMPTS = 9  # about two minutes, for the commands that someone waits for

ConfigFile = Annotated[Path | None, Option("--config", metavar="FILE", help="A cluster.yaml.")]
Model = Annotated[
    str | None, Option("--model", metavar="NAME", help="A hub name, a folder or a GGUF file.")
]
Settings = Annotated[
    list[str] | None, Option("--set", metavar="KEY=VALUE", help="Overrides a key of the file.")
]


@app.callback(invoke_without_command=True)
def serve(
    context: typer.Context,
    file: ConfigFile = None,
    model: Model = None,
    settings: Settings = None,
    version: Version = False,
) -> None:
    """Serve a model from the workers that join. With --model alone, start one local worker."""
    setup_logging("ftcoord")
    if context.invoked_subcommand is None:
        # Not asyncio.run, whose end would wait for a download that is still on its thread.
        asyncio.new_event_loop().run_until_complete(Daemon(_load(file, model, settings)).run())
    elif file or model or settings:
        raise UserError(f"put the options after `{context.invoked_subcommand}`")


@app.command()
def plan(
    memory: Annotated[str, Option(metavar="80GiB,24GiB", help="What each worker offers.")],
    bandwidth: Annotated[
        str, Option(metavar="SIZE", help="What a worker reads from its memory in a second.")
    ] = "1000GB",
    file: ConfigFile = None,
    model: Model = None,
    settings: Settings = None,
) -> None:
    """Show the split, the memory that each stage needs and the speed, without fetching weights."""
    memories = [parse_bytes(text) for text in memory.split(",")]
    if (bytes_per_s := parse_bytes(bandwidth)) < 1:
        raise UserError("--bandwidth must be above zero, as in 800GB")
    config = _load(file, model, settings)
    print(_patiently(lambda: describe_plan(config, memories, bytes_per_s)))


@app.command()
def fetch(file: ConfigFile = None, model: Model = None, settings: Settings = None) -> None:
    """Fill the cache and exit, so that the cluster can start offline."""
    config = _load(file, model, settings)
    _patiently(lambda: open_checkpoint(config, lambda _: None))
    print(f"{config.name} is in the cache")


def _patiently(attempt: Callable[[], T]) -> T:
    try:
        return wait_out(attempt, lambda _: None, _HUB_ATTEMPTS)
    except HubDown as trouble:
        print(f"ftcoord: error: {trouble}", file=sys.stderr)
        raise SystemExit(1) from None


def _load(file: Path | None, model: str | None, settings: list[str] | None) -> Config:
    return load_config(file, settings or [], model=model)


def main() -> None:
    run_command(app, "ftcoord")
