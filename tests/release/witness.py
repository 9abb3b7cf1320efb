"""Run on the release's packages: `witness.py MODEL CACHE_DIR CONFIG...`.

It fills a worker's cache as the release did, and prints what the release made of the configs and
which flags it took.
"""

import asyncio
import json
import sys
from pathlib import Path

import grpc
import typer

import ftclient.cli
import ftcoord.cli
import ftworker.cli
from ftcluster.shards import Role, shards_for
from ftcoord.checkpoints import open_checkpoint
from ftcoord.cluster.weights import add_weights_service
from ftcoord.config_file import load_config
from ftworker.weights import WeightStore


def flags():
    def of(command, name):
        yield from (f"{name} {flag}" for each in command.params for flag in each.opts)
        for word, subcommand in getattr(command, "commands", {}).items():
            yield from of(subcommand, f"{name} {word}")

    modules = (ftclient.cli, ftcoord.cli, ftworker.cli)
    return [flag for cli in modules for flag in of(typer.main.get_command(cli.app), cli.__name__)]


def settings(path):
    return load_config(Path(path)).model_dump(mode="json", warnings=False)


async def fill_cache(model, cache_dir):
    checkpoint = open_checkpoint(load_config(None, model=model), lambda _: None)
    server = grpc.aio.server()
    add_weights_service(server, lambda: checkpoint.manifest)
    port = server.add_insecure_port("127.0.0.1:0")
    await server.start()
    store = WeightStore(grpc.insecure_channel(f"127.0.0.1:{port}"), (), Path(cache_dir))
    whole = Role(range(checkpoint.spec.layers))
    shards = shards_for(checkpoint.spec, checkpoint.manifest.tensors, whole)
    await asyncio.to_thread(store.fetch, checkpoint.manifest, shards, lambda _: None)
    await server.stop(None)


if __name__ == "__main__":
    model, cache_dir, *configs = sys.argv[1:]
    asyncio.run(fill_cache(model, cache_dir))
    read = {path: settings(path) for path in configs}
    print(json.dumps({"source": ftworker.cli.__file__, "flags": flags(), "settings": read}))
