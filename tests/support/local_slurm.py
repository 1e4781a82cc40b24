"""Runs Slurm with two nodes on this machine.

The daemons get a network namespace that has only loopback, so nothing can reach them or the jobs' ports. They also get
a process namespace, so every daemon and job ends when its first process does.
"""

import contextlib
import os
import shutil
import subprocess
import tempfile
import time
from pathlib import Path

PROGRAMS = ("slurmctld", "slurmd", "sbatch", "munged", "unshare", "nsenter", "ip")
CONFIG = """
ClusterName=local
SlurmctldHost=localhost(127.0.0.1)
SlurmUser=root
AuthInfo=socket={folder}/munge.socket,cred_expire=10
StateSaveLocation={folder}/state
SlurmdSpoolDir={folder}/%n
SlurmctldPidFile={folder}/slurmctld.pid
SlurmdPidFile={folder}/%n.pid
SlurmctldLogFile={folder}/slurmctld.log
SlurmdLogFile={folder}/%n.log
SlurmdParameters=config_overrides
ProctrackType=proctrack/linuxproc
TaskPlugin=task/none
MpiDefault=none
MailProg=/bin/true
SelectType=select/cons_tres
SelectTypeParameters=CR_CPU
SchedulerParameters=batch_sched_delay=0,sched_interval=1
PreemptType=preempt/partition_prio
PreemptMode=REQUEUE
KillWait=120
MinJobAge=3600
NodeName=node1 NodeHostname=localhost NodeAddr=127.0.0.1 Port=17001 CPUs=16 RealMemory=131072
NodeName=node2 NodeHostname=localhost NodeAddr=127.0.0.1 Port=17002 CPUs=16 RealMemory=131072
PartitionName=usual Nodes=ALL Default=YES PriorityTier=1
PartitionName=graceful Nodes=ALL PriorityTier=1 GraceTime=120
PartitionName=urgent Nodes=ALL PriorityTier=2 PreemptMode=OFF
"""
DAEMONS = """
set -e
ip link set lo up
ip address add 127.0.0.2/8 dev lo # With only 127.0.0.1, getaddrinfo takes the machine to have no IPv4.
hostname localhost
mungekey --keyfile=munge.key
munged --force --key-file="$PWD/munge.key" --socket="$PWD/munge.socket" --pid-file="$PWD/munge.pid" \
  --log-file="$PWD/munge.log" --seed-file="$PWD/munge.seed"
slurmctld
slurmd -N node1
slurmd -N node2
echo started
read -r # This ends when the test closes the pipe, or dies.
"""


def why_slurm_cannot_run():
    if missing := [program for program in PROGRAMS if not shutil.which(program)]:
        return f"{missing[0]} is missing: apt-get install slurm-wlm munge iproute2"
    if os.geteuid() or subprocess.run(["unshare", "--net", "--pid", "--fork", "true"]).returncode:
        return "it needs root, and the right to create namespaces"
    return None


class LocalSlurm:
    def __init__(self, pid, environment):
        self._enter, self._environment = ["nsenter", f"--target={pid}", "--net", "--uts"], environment

    def run(self, *command, **variables):
        words = [*self._enter, *map(str, command)]
        result = subprocess.run(words, env=self._environment | variables, capture_output=True, text=True, timeout=120)
        assert result.returncode == 0, result.stderr
        return result.stdout.strip()

    def submit(self, folder, *arguments, **variables):
        return self.run("sbatch", "--parsable", f"--chdir={folder}", "--gres=none", *arguments, **variables)

    def states(self, job):
        """Return the states of a job, or of the tasks of an array."""
        return set(self.run("squeue", "--noheader", "--states=all", f"--jobs={job}", "--format=%T").split())

    def restarts(self, job):
        return int(self.run("squeue", "--noheader", "--states=all", f"--jobs={job}", "--Format=RestartCnt"))

    def wait_for_end(self, job):
        wait_for(lambda: self.states(job) <= {"COMPLETED", "FAILED", "CANCELLED"}, pause=1)
        return self.states(job)


def wait_for(condition, seconds=1200, pause=0.1):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline, "Slurm or its job took too long"
        time.sleep(pause)


@contextlib.contextmanager
def local_slurm():
    with tempfile.TemporaryDirectory() as folder:  # A socket's path must be short.
        config = Path(folder, "slurm.conf")
        config.write_text(CONFIG.format(folder=folder))
        environment = os.environ | {"SLURM_CONF": str(config), "CUDA_VISIBLE_DEVICES": ""}
        command = [
            "unshare",
            "--net",
            "--uts",
            "--pid",
            "--fork",
            "--kill-child",
            "--mount-proc",
            "bash",
            "-c",
            DAEMONS,
        ]
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
        with subprocess.Popen(command, cwd=folder, env=environment, text=True, **pipes) as daemons:
            assert daemons.stdout.readline() == "started\n"
            slurm = LocalSlurm(daemons.pid, environment)
            wait_for(lambda: slurm.run("sinfo", "--noheader", "--partition=usual", "--format=%D %t") == "2 idle", 60)
            yield slurm
