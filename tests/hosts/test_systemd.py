"""The units, set up as docs/deployment.md says, under a real systemd in namespaces of its own."""

import json
import subprocess
import sys
from contextlib import contextmanager
from pathlib import Path

import psutil
import pytest
import torch

import ftclient
from ftcluster import cgroups
from tests.hosts.containers import READ_ONLY, child_group, needs_root, script
from tests.support.checkpoints import reference_greedy
from tests.support.cluster import BIN, PATIENCE_S, Daemon, wait_for
from tests.support.network import in_own_network

ROOT = Path(__file__).parents[2]
SYSTEMD = Path("/lib/systemd/systemd")
PACKAGES = [ROOT / name for name in ("proto", "coordinator", "worker", "cuda_ops", "client")]
PACKAGES.append(Path(torch.__file__).parents[1])

# It can write to nothing of the real host's, and knows of no units but the test's.
HOST = f"""
{READ_ONLY}
mount --bind --read-only /proc/sys /proc/sys
for folder in /run /opt /var /dev; do mount -t tmpfs -o mode=755 x $folder; done
mknod -m 666 /dev/null c 1 3; mknod -m 666 /dev/urandom c 1 9
umount --recursive /sys/fs/cgroup; mount -t cgroup2 x /sys/fs/cgroup
mkdir -p /run/etc /run/work /var/tmp /var/log /opt/python /opt/packages /opt/ftcluster/bin
mount -t overlay -o lowerdir=/etc,upperdir=/run/etc,workdir=/run/work x /etc
mount -t tmpfs -o mode=755 x /etc/systemd/system

# In place of pip's install, since the units hide the home folders and /tmp.
mount --bind {sys.base_prefix} /opt/python
mount -t overlay -o lowerdir={":".join(map(str, PACKAGES))} x /opt/packages
for program in ftcoord ftworker; do
  echo '#!/bin/sh
export PYTHONHOME=/opt/python LD_LIBRARY_PATH=/opt/python/lib PYTHONPATH=/opt/packages
exec /opt/python/bin/{Path(sys.executable).resolve().name} -m '$program' "$@"
' > /opt/ftcluster/bin/$program
done
chmod +x /opt/ftcluster/bin/*
cp -r "$MODEL" /opt/model; chmod -R a+rX /opt/model

useradd --system ftcluster
cp {ROOT}/cluster_configs/systemd/* /etc/systemd/system/
mkdir -p /etc/ftcluster
sed -i 's/--gpu %i/--cpu/' /etc/systemd/system/ftworker@.service

cd /etc/systemd/system
for target in sysinit basic multi-user network-online; do echo '[Unit]' > $target.target; done
mkdir service.d; printf '[Service]\\nStandardOutput=append:/var/log/daemons\\n' > service.d/log.conf
mount -t tmpfs x /tmp
export container=test SYSTEMD_UNIT_PATH=$PWD SYSTEMD_GENERATOR_PATH=/nowhere
"""


@contextmanager
def booted(folder, model):
    """Yield a function that runs a script on that host."""
    needs_root()
    groups = cgroups.folders("no controller of version 1")
    if not (groups and SYSTEMD.exists()):
        pytest.skip("needs systemd, and control groups of version 2")
    with child_group(groups[-1]) as group:
        command = [*script(f"echo $$ > {group}/cgroup.procs"), "unshare", "--kill-child"]
        command += ["--pid", "--mount-proc", "--cgroup", "--ipc", "--uts", *script(HOST)]
        command += ["setpriv", "--bounding-set=-sys_module,-sys_time,-sys_boot,-syslog"]
        command += [SYSTEMD, "--system", "--unit=multi-user.target"]
        host = Daemon(command, folder / "systemd.log", {"MODEL": str(model)})

        def init():
            assert host.poll() is None, host.log
            children = psutil.Process(host.pid).children()
            return next((each.pid for each in children if each.name() == "systemd"), None)

        def run(text):
            enter = ["nsenter", f"--target={pid}", "--mount", "--pid", "--cgroup", "sh", "-ec"]
            return subprocess.check_output([*enter, text], text=True, timeout=PATIENCE_S).strip()

        try:
            pid = wait_for(init, "systemd to start")
            wait_for(Path(f"/proc/{pid}/root/run/systemd/private").exists, lambda: host.log)
            try:
                yield run
            finally:
                print(run("cat /var/log/daemons || true"))
        finally:
            host.end()


@pytest.mark.slow
@in_own_network
def test_the_units_serve_restart_and_stop(tmp_path, tiny_llama):
    with booted(tmp_path, tiny_llama) as run:

        def shows(unit, key):
            return run(f"systemctl show --value --property={key} {unit}")

        def served():
            status = [BIN / "ftctl", "status", "--wait", "--json"]
            [worker] = json.loads(subprocess.check_output(status, timeout=PATIENCE_S))["workers"]
            with ftclient.Client() as client:
                output = client.generate([3, 1, 4], max_new_tokens=12, ignore_eos=True).outputs[0]
            assert list(output.token_ids) == reference_greedy(tiny_llama, [3, 1, 4], 12)[0]
            return worker

        run(
            "cd /etc/ftcluster; echo 'modle: /opt/model' > cluster.yaml;"
            "echo FT_CLUSTER_TOKEN=t | tee coordinator.env > worker.env; chmod 600 *.env;"
            "printf 'FT_COORDINATOR=localhost:8100\\nFT_STREAM_WEIGHTS=1\\n' >> worker.env;"
            "systemctl enable --now ftcoord ftworker@0"
        )
        wait_for(lambda: shows("ftcoord", "ActiveState") == "failed", "the mistake to be found")
        assert (shows("ftcoord", "ExecMainStatus"), shows("ftcoord", "NRestarts")) == ("2", "0")
        run("sed -i s/modle/model/ /etc/ftcluster/cluster.yaml; systemctl start ftcoord")
        assert served()["weight_bytes_received"]

        prune = (
            "/opt/ftcluster/bin/ftworker cache --prune --cache-dir /var/cache/ftcluster/ftcluster"
        )
        assert "/opt/model  in use by" in run(f"runuser -u ftcluster -- {prune}")
        run("systemctl kill --signal=KILL ftworker@0")
        wait_for(lambda: shows("ftworker@0", "NRestarts") == "1", "the worker to be started again")
        assert not served()["weight_bytes_received"]

        run("systemctl stop ftcoord; systemctl stop ftworker@0")
        assert (shows("ftcoord", "Result"), shows("ftworker@0", "Result")) == ("success", "success")
        assert "/opt/model  deleted" in run(f"runuser -u ftcluster -- {prune}")
