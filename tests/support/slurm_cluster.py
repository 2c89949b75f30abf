"""A real Slurm on loopback: munged, slurmctld, and a slurmd for each node. It needs root, and has no accounting."""

import os
import re
import shutil
import socket
import stat
import subprocess
import tempfile
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from pathlib import Path

import psutil
import pytest
from workspaces import wait_until

SEARCH_PATH = f"{os.environ['PATH']}:/usr/sbin"
CONFIG = """
ClusterName=test
SlurmctldHost={host}(127.0.0.1)
SlurmctldPort={ports[0]}
CommunicationParameters=NoInAddrAny,NoCtldInAddrAny
SlurmUser=root
StateSaveLocation={folder}/state
SlurmdSpoolDir={folder}/spool-%n
SlurmctldPidFile={folder}/slurmctld.pid
SlurmdPidFile={folder}/slurmd-%n.pid
MailProg=/bin/true
ProctrackType=proctrack/pgid
TaskPlugin=task/none
MpiDefault=none
SelectType=select/cons_tres
SelectTypeParameters=CR_CPU
GresTypes=gpu,scratch,shard
SlurmdParameters=config_overrides
SchedulerParameters=batch_sched_delay=0,sched_interval=1,requeue_delay=1
# A requeued job waits until its old credential has expired.
AuthInfo=socket={folder}/munge.socket,cred_expire=5
MaxArraySize={largest_array}
KillWait=60
PreemptType=preempt/partition_prio
PreemptMode=REQUEUE
"""


@dataclass(frozen=True)
class Layout:
    # By name, what slurm.conf says of each node. The partition `main` must have them all.
    nodes: dict[str, str]
    partitions: str


PLAIN = Layout(
    dict.fromkeys(["n1", "n2"], "CPUs=4 RealMemory=8000 Gres=gpu:t4:2"),
    """
PartitionName=main Nodes=n1,n2 Default=YES MaxTime=2-00:00:00 PriorityTier=1
PartitionName=short Nodes=n1,n2 MaxTime=1 PriorityTier=1
PartitionName=urgent Nodes=n1,n2 PriorityTier=2
PartitionName=paused Nodes=n1,n2 State=DOWN
""",
)
SHARDED = Layout({"s1": "CPUs=8 RealMemory=8000 Gres=gpu:t4:1,shard:8"}, "PartitionName=main Nodes=s1 Default=YES\n")
# Two sizes of one GRES type, a node whose memory is not counted, and partitions that cannot run a job but sort first.
HARSH = Layout(
    {
        "g1": "CPUs=4 RealMemory=8000 Gres=gpu:a100:2,scratch:800 Features=ib,GPU_SKU:A100_SXM4,GPU_MEM:40GB",
        "g2": "CPUs=4 RealMemory=8000 Gres=gpu:a100:2,scratch:800 Features=ib,GPU_SKU:A100_SXM4,GPU_MEM:80GB",
        "c1": "CPUs=4",
    },
    """
PartitionName=main Nodes=g1,g2,c1 Hidden=YES
PartitionName=a-down Nodes=g1,g2,c1 Default=YES State=DOWN
PartitionName=b-draining Nodes=g1,g2,c1 State=DRAIN
PartitionName=c-inactive Nodes=g1,g2,c1 State=INACTIVE
PartitionName=d-owners Nodes=g1,g2,c1 AllowAccounts=owners
PartitionName=e-premium Nodes=g1,g2,c1 AllowQos=premium
PartitionName=f-reserved Nodes=g1,g2,c1 ReqResv=YES
PartitionName=f-wide Nodes=g1,g2,c1 MinNodes=3
PartitionName=gpu Nodes=g1,g2 MaxTime=4:00:00 OverSubscribe=EXCLUSIVE
PartitionName=serial Nodes=c1 MaxTime=4:00:00
""",
)


class Cluster:
    def __init__(self, folder):
        self.env = {"SLURM_CONF": str(folder / "slurm.conf")}

    def __call__(self, *command, check=True):
        clean = {"PATH": SEARCH_PATH, **self.env}
        return subprocess.run(
            command, env=clean, capture_output=True, text=True, check=check, timeout=120
        ).stdout.strip()

    def drain(self):
        self("scancel", "--user=root")
        wait_until(lambda: not self("squeue", "--noheader"))


def _free_ports(count):
    with ExitStack() as stack:
        sockets = [stack.enter_context(socket.create_server(("127.0.0.1", 0))) for _ in range(count)]
        return [each.getsockname()[1] for each in sockets]


def _gres_lines(folder, layout):
    """Each GPU is a copy of the null device."""
    for node, facts in layout.nodes.items():
        for kind, count in re.findall(r"gpu:(\w+):(\d+)", facts):
            for device in (folder / f"{node}-{kind}-{index}" for index in range(int(count))):
                os.mknod(device, 0o666 | stat.S_IFCHR, os.makedev(1, 3))
                yield f"NodeName={node} Name=gpu Type={kind} File={device}\n"
        for count in re.findall(r"shard:(\d+)", facts):
            yield f"NodeName={node} Name=shard Count={count}\n"
        for count in re.findall(r"scratch:(\d+)", facts):
            yield f"NodeName={node} Name=scratch Count={count} Flags=CountOnly\n"


@contextmanager
def _daemon(folder, name, *command):
    with (folder / f"{name}.log").open("w") as log:
        env = {"PATH": SEARCH_PATH, "SLURM_CONF": str(folder / "slurm.conf")}
        process = subprocess.Popen(
            command, env=env, stdin=subprocess.DEVNULL, stdout=log, stderr=log, start_new_session=True
        )
    try:
        yield process
    finally:
        process.terminate()
        process.wait(60)


@contextmanager
def running_cluster(largest_array=5, layout=PLAIN):
    if os.geteuid() != 0 or not all(
        shutil.which(name, path=SEARCH_PATH) for name in ("munged", "slurmctld", "slurmd", "sbatch")
    ):
        pytest.skip("needs root, and Debian's slurmctld, slurmd, slurm-client and munge")
    with ExitStack() as stack:
        # A socket's path must be short.
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="slurm", dir="/tmp")))
        folder.chmod(0o755)
        host = socket.gethostname().partition(".")[0]
        ports = _free_ports(1 + len(layout.nodes))
        config = CONFIG.format(host=host, folder=folder, ports=ports, largest_array=largest_array)
        for port, (name, facts) in zip(ports[1:], layout.nodes.items(), strict=True):
            config += f"NodeName={name} NodeHostname={host} NodeAddr=127.0.0.1 Port={port} {facts}\n"
        (folder / "slurm.conf").write_text(config + layout.partitions)
        (folder / "gres.conf").write_text("".join(_gres_lines(folder, layout)))
        (folder / "munge.key").write_bytes(os.urandom(128))
        (folder / "munge.key").chmod(0o600)
        places = (
            f"--{name}={folder}/munge.{kind}"
            for name, kind in (("socket", "socket"), ("key-file", "key"), ("pid-file", "pid"), ("seed-file", "seed"))
        )
        daemons = [stack.enter_context(_daemon(folder, "munged", "munged", "-F", "-f", *places))]
        wait_until((folder / "munge.socket").exists)
        daemons.append(stack.enter_context(_daemon(folder, "slurmctld", "slurmctld", "-D")))
        daemons += [stack.enter_context(_daemon(folder, node, "slurmd", "-D", "-N", node)) for node in layout.nodes]
        cluster = Cluster(folder)

        def is_up():
            assert all(each.poll() is None for each in daemons), "".join(
                path.read_text() for path in folder.glob("*.log")
            )
            return cluster("sinfo", "-h", "-p", "main", "-o", "%D %T", check=False) == f"{len(layout.nodes)} idle"

        wait_until(is_up)
        listening = [
            link.laddr.ip
            for each in daemons
            for link in psutil.Process(each.pid).net_connections()
            if link.status == "LISTEN"
        ]
        assert set(listening) == {"127.0.0.1"}
        stack.callback(cluster.drain)
        yield cluster
