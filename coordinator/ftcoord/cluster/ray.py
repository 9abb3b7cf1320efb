"""Workers on an existing Ray cluster.

Ray's driver is a child process, ray_driver.py. Ray ends a driver whose cluster has gone, which
the coordinator must survive, and ends the actors of a driver that has gone, which is how the
workers end with the coordinator.
"""

import socket
import sys
from importlib.util import find_spec

from pydantic import BaseModel

from ftcluster.errors import UserError
from ftcluster.network import Address
from ftcoord.cluster.local import keep_running, worker_arguments
from ftcoord.config import Config, RayConfig


class Launch(BaseModel):
    """What the driver is told. It goes on a command line, so it holds no secret."""

    ray: RayConfig
    ranks: int  # workers in a stage
    coordinator: Address
    arguments: list[str]  # for each worker


async def run_ray_workers(config: Config, coordinator: Address) -> None:
    assert config.ray is not None
    if find_spec("ray") is None:
        raise UserError("the ray key needs Ray: install the version that your Ray cluster runs")
    if coordinator.is_wildcard and config.tls:  # a certificate names a host
        coordinator = coordinator._replace(host=socket.gethostname())
    launch = Launch(
        ray=config.ray,
        ranks=config.tensor_parallel,
        coordinator=coordinator,
        arguments=worker_arguments(config, coordinator),
    )
    command = [sys.executable, "-m", "ftcoord.cluster.ray_driver", launch.model_dump_json()]
    environment = {
        "FT_CLUSTER_TOKEN": config.cluster_token or "",
        # The workers' records reach the coordinator's log as they are, as local workers' do.
        "RAY_DISABLE_WORKER_LOG_PREFIX": "1",
        "RAY_DEDUP_LOGS": "0",
    }
    await keep_running("the Ray driver", command, environment)
