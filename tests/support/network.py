"""Several hosts on one machine. A test gets a network of its own, which reaches nothing else."""

import functools
import os
import shutil
import subprocess
import sys

import pytest

HUB = "198.18.0.1"  # the test's own address, and so the coordinator's


def in_own_network(test):
    """Run a test again in new network and mount namespaces, which vanish with its processes."""

    @functools.wraps(test)
    def wrapper(*arguments, **fixtures):
        if "IN_OWN_NETWORK" in os.environ:
            run("mount -t tmpfs none /run; ip link set lo up; ip link add hub type bridge")
            run(f"ip address add {HUB}/24 dev hub; ip link set hub up")
            test(*arguments, **fixtures)
            return
        name = os.environ["PYTEST_CURRENT_TEST"].rpartition(" ")[0]
        command = ["unshare", "--net", "--mount", sys.executable, "-m", "pytest", "-q", name]
        assert subprocess.run(command, env=os.environ | {"IN_OWN_NETWORK": "1"}).returncode == 0

    reason = "needs a root that may make namespaces, iproute2 and nftables"
    return pytest.mark.skipif(not _can_make_networks(), reason=reason)(wrapper)


@functools.cache
def _can_make_networks():
    if not all(map(shutil.which, ("unshare", "ip", "nft"))):
        return False
    probe = subprocess.run(["unshare", "--net", "--mount", "true"], capture_output=True)
    return probe.returncode == 0


def run(script):
    subprocess.run(["sh", "-ec", script], check=True)


class Host:
    def __init__(self, number):
        self.name, self.address = f"host{number}", f"198.18.0.{10 + number}"
        run(
            f"ip netns add {self.name};"
            f"ip link add to-{self.name} type veth peer name eth0 netns {self.name};"
            f"ip link set to-{self.name} master hub up;"
            f"ip -n {self.name} address add {self.address}/24 dev eth0;"
            f"ip -n {self.name} link set eth0 up; ip -n {self.name} link set lo up"
        )

    def prefix(self, hiding):
        """What to put before a command to run it here, where the folder `hiding` is empty."""
        script = 'mount -t tmpfs none "$0" && exec "$@"'
        return ["ip", "netns", "exec", self.name, "sh", "-c", script, hiding]

    def cut_off(self, address="198.18.0.0/24"):
        """Silently drop every packet to and from an address, or all of them."""
        self._nft(
            "table ip cut {\n"
            f"chain rx {{ type filter hook input priority 0; ip saddr {address} drop; }}\n"
            f"chain tx {{ type filter hook output priority 0; ip daddr {address} drop; }}\n"
            "}\n"
        )

    def reconnect(self):
        self._nft("flush ruleset\n")

    def _nft(self, rules):
        command = ["ip", "netns", "exec", self.name, "nft", "-f", "-"]
        subprocess.run(command, input=rules, text=True, check=True)
