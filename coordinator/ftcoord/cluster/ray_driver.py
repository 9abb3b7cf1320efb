"""The Ray job that holds the workers: one actor for each, which runs `ftworker` as its child."""

import logging
import os
import subprocess
import sys
import time
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import ray
from ray.util.placement_group import PlacementGroup
from ray.util.scheduling_strategies import PlacementGroupSchedulingStrategy

from ftcluster import linux
from ftcluster.errors import UserError, exit_on_user_error
from ftcluster.logs import setup_logging
from ftcluster.network import Address
from ftcoord.cluster.ray import Launch
from ftcoord.config import RayConfig

log = logging.getLogger("ftcoord")

Resources = dict[str, float]

_HANDED_ON = (
    "FT_CLUSTER_TOKEN",
    "FT_LOG_FORMAT",
    "FT_LOG_LEVEL",
    "FT_KERNELS",
    "FT_STREAM_WEIGHTS",
)
_PAUSE_AFTER_CRASH_S, _PAUSE_AFTER_MISTAKE_S = 1, 30


class Ftworker:
    def run(self, arguments: list[str], environment: dict[str, str]) -> str | None:
        """Return nothing once the worker is drained, or its error if it could never start.

        On any other end the actor dies too, and Ray restarts it, as it does after a node's loss.
        """
        with subprocess.Popen(
            [sys.executable, "-m", "ftworker", *arguments],
            env=os.environ | environment | {"FT_PARENT_PID": str(os.getpid())},
            stdin=subprocess.DEVNULL,
            stderr=subprocess.PIPE,
            text=True,
            errors="replace",
        ) as worker:
            line = ""
            for line in worker.stderr or ():
                print(line, end="", file=sys.stderr, flush=True)
        if worker.returncode == 0:
            return None
        mistake = worker.returncode == 2
        if mistake and not ray.get_runtime_context().was_current_actor_reconstructed:
            return line.removeprefix("ftworker: error: ")
        time.sleep(_PAUSE_AFTER_MISTAKE_S if mistake else _PAUSE_AFTER_CRASH_S)
        os._exit(1)


class _Placed(NamedTuple):
    name: str
    actor: object  # Ray ends an actor whose handle is dropped
    group: PlacementGroup


def resources_for(config: RayConfig, nodes: Sequence[Resources]) -> Resources:
    """What a worker reserves: a GPU, or else the most CPUs that leave as many for each other."""
    if config.device == "gpu" or (config.device == "auto" and any(n.get("GPU") for n in nodes)):
        return {"GPU": 1, "CPU": config.cpus or 1}
    most = int(max(node.get("CPU", 0) for node in nodes))
    shares = (n for n in range(most, 1, -1) if _room({"CPU": n}, nodes) >= config.workers)
    return {"CPU": config.cpus or next(shares, 1)}


def _room(needs: Resources, nodes: Sequence[Resources]) -> int:
    return sum(int(min(node.get(kind, 0) // n for kind, n in needs.items())) for node in nodes)


def _strategies(launch: Launch, needs: Resources) -> Iterator[PlacementGroupSchedulingStrategy]:
    """As many workers as make a stage go to one node, where one has room for them."""
    for first in range(0, launch.ray.workers, launch.ranks):
        count = min(launch.ranks, launch.ray.workers - first)
        group = ray.util.placement_group([needs] * count, strategy="PACK")
        yield from (PlacementGroupSchedulingStrategy(group, index) for index in range(count))


def _reachable(coordinator: Address, hosts: set[str]) -> Address:
    own = ray.util.get_node_ip_address()
    others = sorted(host for host in hosts - {own} if not Address(host, 0).is_loopback)
    if coordinator.is_loopback and others:
        raise UserError(
            f"Ray's node {others[0]} cannot reach {coordinator}: "
            "set cluster_listen: 0.0.0.0:8100, and FT_CLUSTER_TOKEN"
        )
    return coordinator._replace(host=own) if coordinator.is_wildcard else coordinator


def drive(launch: Launch) -> None:
    """Start the workers, and return when all have been drained."""
    config = launch.ray
    try:
        ray.init(config.address, logging_level=logging.ERROR)
    except (ConnectionError, RuntimeError, ValueError) as error:
        raise UserError(f"cannot join Ray at {config.address}: {error}") from None
    alive = [node for node in ray.nodes() if node["Alive"]]
    coordinator = _reachable(launch.coordinator, {node["NodeManagerAddress"] for node in alive})
    nodes = [node["Resources"] for node in alive]
    needs = resources_for(config, nodes)
    each = " and ".join(f"{count} {kind}" for kind, count in needs.items())
    log.info("asking Ray for %d workers, with %s each", config.workers, each)
    if (room := _room(needs, nodes)) < config.workers:
        log.warning("Ray's nodes have room for only %d of them: add nodes, or lower ray.*", room)

    # Ray shows an actor only the GPU that it has reserved.
    device = ["--gpu=0"] if "GPU" in needs else ["--cpu", f"--threads={needs['CPU']}"]
    # Of two --coordinator flags, the later counts.
    arguments = [*launch.arguments, f"--coordinator={coordinator}", *device]
    environment = {key: os.environ[key] for key in _HANDED_ON if key in os.environ}
    actor_class: Any = ray.remote(
        num_cpus=needs["CPU"], num_gpus=needs.get("GPU", 0), max_restarts=-1, max_task_retries=-1
    )(Ftworker)
    running: dict[Any, _Placed] = {}
    for index, strategy in enumerate(_strategies(launch, needs)):
        name, actor = f"ray{index}", actor_class.options(scheduling_strategy=strategy).remote()
        end = actor.run.remote([*arguments, f"--name={name}"], environment)
        running[end] = _Placed(name, actor, strategy.placement_group)

    while running:
        [ended], _ = ray.wait(list(running))
        name, _, group = running.pop(ended)
        if mistake := ray.get(ended):
            raise UserError(f"worker {name}: {mistake}")
        if all(other.group is not group for other in running.values()):
            ray.util.remove_placement_group(group)


if __name__ == "__main__":
    linux.die_with_parent(int(os.environ["FT_PARENT_PID"]))
    with exit_on_user_error("ftcoord"):
        setup_logging("ftcoord")
        drive(Launch.model_validate_json(sys.argv[1]))
