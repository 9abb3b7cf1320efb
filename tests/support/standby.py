"""Two coordinators, and workers that know both.

with Pair(tmp_path, model, workers=2) as pair:
    first, standby = pair.clusters
    first.coordinator.end()
    standby.wait_ready()
"""

from contextlib import ExitStack

import grpc

from tests.support.cluster import Cluster, wait_for


class Pair:
    """The first Cluster holds all the workers' processes, wherever they have joined."""

    def __init__(self, folder, model, *, workers=0, standby=None, **settings):
        """`standby` has the settings in which the second differs."""
        settings = {"wait": False, "stages": workers or "auto"} | settings
        self.clusters = [
            Cluster(folder / "first", model, **settings),
            Cluster(folder / "standby", **{"model": model} | settings | (standby or {})),
        ]
        self.folder = folder
        self.address = ",".join(cluster.address for cluster in self.clusters)
        listed = ",".join(cluster.settings["cluster_listen"] for cluster in self.clusters)
        self.flag, self._count = f"--coordinator={listed}", workers

    def __enter__(self):
        with ExitStack() as stack:
            for cluster in self.clusters:
                stack.enter_context(cluster)
            self.wait_open()
            for index in range(self._count):
                self.start_worker(f"w{index}")
            if self._count:
                self.clusters[0].wait_ready()
            self._stack = stack.pop_all()
        return self

    def __exit__(self, *failure):
        self._stack.__exit__(*failure)

    def start_worker(self, name):
        return self.clusters[0].start_worker(name, self.flag)

    def wait_open(self):
        """Restart any coordinator that has ended, and wait until both have their checkpoints."""
        for cluster in self.clusters:
            if cluster.coordinator.poll() is not None:
                cluster.start_coordinator()
        for cluster in self.clusters:
            cluster.wait_until(lambda status: status.layers)

    def roles(self):
        """The Cluster that serves, and then the other, once only one does."""

        def sorted_out():
            ready = [_is_ready(cluster) for cluster in self.clusters]
            return sum(ready) == 1 and (self.clusters if ready[0] else self.clusters[::-1])

        return wait_for(sorted_out, "one coordinator to serve")


def _is_ready(cluster):
    try:
        return cluster.status().ready
    except grpc.RpcError:
        return False
