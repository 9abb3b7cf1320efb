"""The Kubernetes manifests and systemd units, as far as they can be checked without either."""

import json
import shutil
import subprocess
from contextlib import ExitStack, closing
from http.client import HTTPConnection
from pathlib import Path
from socket import create_connection

import kubernetes_validate
import pytest
import yaml

import ftclient
from tests.support.checkpoints import reference_greedy
from tests.support.cluster import BIN, Daemon, wait_for
from tests.support.network import HUB, Host, in_own_network

CONFIGS = Path(__file__).parents[2] / "cluster_configs"
KUBERNETES = CONFIGS / "kubernetes"
OBJECTS = {
    (each["kind"], each["metadata"]["name"]): each
    for file in yaml.safe_load((KUBERNETES / "kustomization.yaml").read_text())["resources"]
    for each in yaml.safe_load_all((KUBERNETES / file).read_text())
}
SECRET = {"cluster-token": "for-workers", "api-key": "for-clients"}


@pytest.mark.parametrize("key", OBJECTS, ids="-".join)
def test_every_manifest_meets_its_schema(key):
    version = kubernetes_validate.latest_version()
    kubernetes_validate.validate(OBJECTS[key], version, strict=True)


class Pod:
    """What the kubelet would do with a workload's one container."""

    def __init__(self, workload, name, address):
        self._name, self._address = name, address
        [self._container] = workload["spec"]["template"]["spec"]["containers"]

    def start(self, folder, prefix=(), flags=()):
        env = {each["name"]: self._value(each) for each in self._container["env"]}
        env["FT_COORDINATOR"] = env.get("FT_COORDINATOR", "").replace("ftcoord:", f"{HUB}:")
        program, *arguments = (
            word.replace("$(POD_NAME)", self._name).replace("/etc/ftcluster", str(KUBERNETES))
            for word in self._container["command"]
        )
        env["XDG_CACHE_HOME"] = str(folder / self._name)
        command = [*prefix, BIN / program, *arguments, *flags]
        return Daemon(command, folder / f"{self._name}.log", env)

    def _value(self, variable):
        match variable:
            case {"valueFrom": {"secretKeyRef": {"key": key, "optional": True}}}:
                return SECRET.get(key, "")
            case {"valueFrom": {"secretKeyRef": {"key": key}}}:
                return SECRET[key]
            case {"valueFrom": {"fieldRef": {"fieldPath": "metadata.name"}}}:
                return self._name
        return variable["value"]

    def passes(self, kind):
        probe = self._container[f"{kind}Probe"]
        check = probe.get("httpGet") or probe["tcpSocket"]
        ports = {port["name"]: port["containerPort"] for port in self._container["ports"]}
        try:
            if "path" not in check:
                create_connection((self._address, ports[check["port"]])).close()
                return True
            with closing(HTTPConnection(self._address, ports[check["port"]])) as connection:
                connection.request("GET", check["path"])
                return connection.getresponse().status == 200
        except ConnectionRefusedError:
            return False


@pytest.mark.slow
@in_own_network
def test_the_manifests_commands_form_a_cluster_that_their_probes_follow(tmp_path, tiny_llama):
    with ExitStack() as stack:
        coordinator = Pod(OBJECTS["Deployment", "ftcoord"], "ftcoord", HUB)
        stack.callback(coordinator.start(tmp_path, flags=["--model", tiny_llama]).end)
        wait_for(lambda: coordinator.passes("startup"), "the coordinator's startup probe")
        assert coordinator.passes("liveness") and not coordinator.passes("readiness")

        pods = []
        for number, host in enumerate([Host(1), Host(2)]):
            pods.append(Pod(OBJECTS["StatefulSet", "ftworker"], f"ftworker-{number}", host.address))
            stack.callback(pods[-1].start(tmp_path, host.prefix(hiding=tiny_llama)).end)
        wait_for(lambda: all(pod.passes("startup") for pod in pods), "the workers' startup probes")
        wait_for(lambda: coordinator.passes("readiness"), "the readiness probe")

        client = stack.enter_context(ftclient.Client(f"{HUB}:8001", api_key=SECRET["api-key"]))
        assert {worker.name for worker in client.status().workers} == {"ftworker-0", "ftworker-1"}
        output = client.generate([3, 1, 4], max_new_tokens=12, ignore_eos=True).outputs[0]
        assert list(output.token_ids) == reference_greedy(tiny_llama, [3, 1, 4], 12)[0]
        for line in (tmp_path / "ftworker-0.log").read_text().splitlines():
            assert json.loads(line)["program"] == "ftworker"


@pytest.mark.skipif(not shutil.which("systemd-analyze"), reason="needs systemd-analyze")
@pytest.mark.parametrize("unit", sorted(CONFIGS.glob("systemd/*")), ids=lambda path: path.name)
def test_systemd_finds_no_fault_in_a_unit(unit, tmp_path):
    copy = tmp_path / unit.name.replace("@", "@0")
    copy.write_text(unit.read_text().replace("/opt/ftcluster/bin", str(BIN)))
    result = subprocess.run(["systemd-analyze", "verify", copy], capture_output=True, text=True)
    # An unknown key is only a warning, and the host's own units may draw warnings too.
    assert result.returncode == 0 and copy.name not in result.stderr, result.stderr
