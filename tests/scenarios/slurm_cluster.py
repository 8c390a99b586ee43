"""A real Slurm with two nodes and two users, all in namespaces whose only network is their own loopback.

Each node has its own name, process ids, boot id and /var/tmp. All share /srv, which has the homes and gputrace.
"""

import os
import shutil
import subprocess
import time
from pathlib import Path

from harness import BUILD, PATIENCE, SOURCES

NODES = ["node1", "node2"]
USERS = {"ada": 61001, "ben": 61002}
SCRIPTS = "/srv/gputrace/share/gputrace/slurm"
ENVIRONMENT = {"PATH": "/srv/gputrace/bin:/usr/sbin:/usr/bin:/sbin:/bin", "SLURM_CONF": "/srv/slurm/slurm.conf"}

CONFIGURATION = f"""
ClusterName=test
SlurmctldHost=head(127.0.0.1)
SlurmUser=root
AuthInfo=socket=/srv/slurm/munge.socket
StateSaveLocation=/srv/slurm/state
SlurmdSpoolDir=/srv/slurm/%n
SlurmctldPidFile=/srv/slurm/head.pid
SlurmdPidFile=/srv/slurm/%n.pid
SlurmctldLogFile=/srv/slurm/head.log
SlurmdLogFile=/srv/slurm/%n.log
ProctrackType=proctrack/linuxproc
MpiDefault=none
SelectType=select/cons_tres
SelectTypeParameters=CR_CPU
SlurmdParameters=config_overrides
SchedulerParameters=batch_sched_delay=0,sched_min_interval=0,sched_interval=2
KillWait=3
MessageTimeout=60
TaskProlog={SCRIPTS}/task-prolog.sh
Epilog={SCRIPTS}/epilog.sh
NodeName=node1 NodeAddr=127.0.0.1 Port=17001 CPUs=16
NodeName=node2 NodeAddr=127.0.0.1 Port=17002 CPUs=16
PartitionName=all Nodes=ALL Default=YES
"""

# The simulator is loaded by its full path, so users must be able to reach that.
START_HEAD = """
set -e
hostname head
ip link set lo up
# Slurm resolves nothing on a host whose only address is 127.0.0.1.
ip address add 127.0.0.2/8 dev lo
mount --bind "$1" /srv
for name in passwd group hosts; do mount --bind /srv/etc/$name /etc/$name; done
if [ -n "$3" ]; then
  mount --bind "$2" /mnt
  mount -t tmpfs -o mode=755 none "$3"
  mkdir -p "$2"
  mount --bind /mnt "$2"
fi
mungekey --create --keyfile /srv/slurm/munge.key
munged --foreground --force --key-file /srv/slurm/munge.key --socket /srv/slurm/munge.socket \
  --pid-file /srv/slurm/munge.pid --seed-file /srv/slurm/munge.seed &
until [ -S /srv/slurm/munge.socket ]; do sleep 0.1; done
touch /srv/slurm/ready
exec slurmctld -D
"""

START_NODE = """
set -e
hostname "$1"
mount --bind "/srv/disks/$1" /var/tmp
echo "boot-of-$1" >"/srv/slurm/$1.boot"
mount --bind "/srv/slurm/$1.boot" /proc/sys/kernel/random/boot_id
slurmd -D -N "$1" &
wait
"""

# Each node simulates its own GPUs, and a step's ranks meet in a folder of the step's.
ON_GPUS = f"""#!/bin/sh
cd "$(mkdir -p "$HOME/steps" && echo "$HOME/steps")" || exit
step=$SLURM_JOB_ID.${{SLURM_STEP_ID:-batch}}.${{SLURM_RESTART_COUNT:-0}}
mkdir -p "$step" && cd "$step" || exit
export PYTHONPATH=/srv/site-packages TEST_RANK=$SLURM_PROCID TEST_SIZE=${{SLURM_STEP_NUM_TASKS:-1}}
exec {BUILD}/simulator/simulate --node "${{SLURMD_NODENAME#node}}" --state state -- /usr/bin/python3 "$@"
"""


class Cluster:
    def __init__(self, folder):
        self.root = folder / "srv"
        self.lay_out()
        closed = [path for path in BUILD.parents if not path.stat().st_mode & 0o001]
        arguments = [self.root, BUILD, closed[-1] if closed else ""]
        with open(folder / "daemons.log", "w") as log:
            options = {"env": ENVIRONMENT, "stdout": log, "stderr": log, "cwd": "/"}
            namespaces = ["unshare", "--mount", "--net", "--uts", "sh", "-c"]
            self.head = subprocess.Popen([*namespaces, START_HEAD, "-", *arguments], **options)
            self.wait_until((self.root / "slurm/ready").exists)
            namespaces = ["unshare", "--mount", "--uts", "--pid", "--fork", "--kill-child", "--mount-proc", "sh", "-c"]
            self.nodes = [
                subprocess.Popen([*self.enter(), *namespaces, START_NODE, "-", node], **options) for node in NODES
            ]
        self.wait_until(lambda: self.node_states() == ["idle", "idle"])

    def lay_out(self):
        for name in ("etc", "slurm/state", *(f"{kind}/{node}" for kind in ("slurm", "disks") for node in NODES)):
            (self.root / name).mkdir(parents=True)
        for node in NODES:
            (self.root / "disks" / node).chmod(0o1777)
        subprocess.run(
            ["cmake", "--install", BUILD, "--prefix", self.root / "gputrace"], check=True, capture_output=True
        )
        shutil.copytree(SOURCES / "python/site-packages", self.root / "site-packages")
        (self.root / "gputrace/bin/on-gpus").write_text(ON_GPUS)
        (self.root / "gputrace/bin/on-gpus").chmod(0o755)
        (self.root / "slurm/slurm.conf").write_text(CONFIGURATION)
        (self.root / "etc/hosts").write_text(f"127.0.0.1 localhost head {' '.join(NODES)}\n")
        passwd, group = (Path("/etc", name).read_text() for name in ("passwd", "group"))
        for user, number in USERS.items():
            passwd += f"{user}:x:{number}:{number}::/srv/home/{user}:/bin/sh\n"
            group += f"{user}:x:{number}:\n"
            self.make_folder(user, f"/srv/home/{user}")
        (self.root / "etc/passwd").write_text(passwd)
        (self.root / "etc/group").write_text(group)

    def outside(self, path):
        """Where the test sees a path of the cluster's."""
        return self.root / Path(path).relative_to("/srv")

    def make_folder(self, user, path):
        self.outside(path).mkdir(parents=True)
        os.chown(self.outside(path), USERS[user], USERS[user])

    def enter(self, folder="/"):
        return ["nsenter", f"--target={self.head.pid}", "--mount", "--net", "--uts", "env", "-C", folder]

    def run(self, *command, user=None, folder="/", check=True):
        switch = ["setpriv", f"--reuid={user}", f"--regid={user}", "--init-groups"] if user else []
        result = subprocess.run(
            [*self.enter(folder), *switch, *map(str, command)],
            env=ENVIRONMENT | {"HOME": f"/srv/home/{user}"},
            stdin=subprocess.DEVNULL,
            capture_output=True,
            text=True,
            timeout=PATIENCE,
        )
        assert not check or result.returncode == 0, result.stderr
        return result

    def node_states(self):
        return self.run("sinfo", "--noheader", "--Node", "--format=%T", check=False).stdout.split()

    def state_of(self, job):
        return self.run("squeue", "--noheader", "--states=all", "--format=%T", f"--jobs={job}").stdout.split()

    def wait_for(self, job):
        """Until its epilogs have run."""
        self.wait_until(lambda: not {"PENDING", "RUNNING", "COMPLETING"} & set(self.state_of(job)))
        return self.state_of(job)

    def left_on_nodes(self, job):
        return sorted(self.root.glob(f"disks/*/gputrace-slurm-*/{job}.*"))

    def wait_until(self, condition):
        deadline = time.monotonic() + PATIENCE
        while not condition():
            assert self.head.poll() is None and time.monotonic() < deadline, (
                self.root.parent / "daemons.log"
            ).read_text()[-3000:]
            time.sleep(0.2)

    def close(self):
        for process in (*self.nodes, self.head):
            process.kill()
            process.wait(PATIENCE)
