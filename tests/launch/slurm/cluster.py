"""A private one-node SLURM with fake GPUs.

It lives in a network namespace that has only loopback, so it can reach and be reached by nothing else. Commands join
that namespace through `Cluster.run`.
"""

import getpass
import os
import secrets
import shutil
import socket
import subprocess
import tempfile
import time
from contextlib import contextmanager, suppress
from pathlib import Path

import psutil

from tests.support import command, environment, require, wait_until

SEARCH_PATH = os.pathsep.join([os.environ["PATH"], "/usr/sbin", "/sbin"])
PROGRAMS = ("munged", "slurmctld", "slurmd", "sbatch", "slurmdbd", "mariadbd", "unshare", "nsenter", "ip")
GPUS = 4

CONFIGURATION = """
ClusterName=fatbench
SlurmctldHost={host}(127.0.0.1)
CommunicationParameters=NoCtldInAddrAny,NoInAddrAny
SlurmUser={user}
SlurmdUser={user}
AuthInfo=socket={home}/munge.socket,cred_expire=5
StateSaveLocation={home}/state
SlurmdSpoolDir={home}/spool
SlurmctldPidFile={home}/slurmctld.pid
SlurmdPidFile={home}/slurmd.pid
MailProg=/bin/true
ProctrackType=proctrack/linuxproc
SelectType=select/cons_tres
SelectTypeParameters=CR_CPU_Memory
DefMemPerCPU=100
SlurmdParameters=config_overrides
SchedulerParameters=batch_sched_delay=0,sched_interval=1,bf_interval=1
KillWait=5
ReturnToService=2
PreemptType=preempt/partition_prio
PreemptMode=REQUEUE
GresTypes=gpu
NodeName=node NodeHostname={host} NodeAddr=127.0.0.1 CPUs=8 RealMemory=16000 Gres=gpu:{gpus}
PartitionName=gpu Nodes=node Default=YES PriorityTier=1 State=UP
PartitionName=urgent Nodes=node PriorityTier=2 PreemptMode=OFF State=UP
"""
ACCOUNTING = """
AccountingStorageType=accounting_storage/slurmdbd
AccountingStorageHost=127.0.0.1
AccountingStoragePass={home}/munge.socket
AccountingStorageEnforce=limits
"""
DATABASE_DAEMON = """
AuthInfo=socket={home}/munge.socket
DbdHost=localhost
DbdAddr=127.0.0.1
CommunicationParameters=NoInAddrAny
SlurmUser={user}
PidFile={home}/slurmdbd.pid
StorageType=accounting_storage/mysql
StorageHost=127.0.0.1
StorageUser=slurm
StoragePass={password}
"""


class Cluster:
    def __init__(self, home):
        self.home, self.user, self.daemons = home, getpass.getuser(), []
        self.join = []
        self.read_environment()

    def read_environment(self):
        inherited = {key: value for key, value in environment().items() if not key.startswith(("SLURM", "SBATCH"))}
        self.environment = inherited | {"PATH": SEARCH_PATH, "SLURM_CONF": str(self.home / "slurm.conf")}

    def popen(self, *arguments, **options):
        options = {"stdin": subprocess.DEVNULL, "stdout": subprocess.PIPE, "stderr": subprocess.PIPE} | options
        return subprocess.Popen([*self.join, *map(str, arguments)], env=self.environment, text=True, **options)

    def run(self, *arguments, check=True):
        process = self.popen(*arguments)
        out, err = process.communicate(timeout=600)
        assert process.returncode == 0 or not check, err
        return subprocess.CompletedProcess(arguments, process.returncode, out, err)

    def bench(self, name, *arguments, check=True):
        return self.run(*command(name, *arguments), check=check)

    def jobs(self, *filters):
        return self.run("squeue", "--noheader", "--array", "--format=%i", *filters).stdout.split()

    def wait_until_empty(self, seconds=400):
        # The pause spares the processor, since every poll starts two processes.
        wait_until(lambda: not self.jobs() or time.sleep(0.4), "the queue to empty", seconds)

    def clear(self):
        self.run("scancel", f"--user={self.user}")
        self.wait_until_empty()

    def limit_submissions(self, jobs):
        """-1 lifts the limit."""
        self.run("sacctmgr", "-i", "modify", "user", self.user, "set", f"MaxSubmitJobs={jobs}")

    def start(self, accounting):
        home = self.home
        values = {"home": home, "user": self.user, "host": socket.gethostname().partition(".")[0], "gpus": GPUS}
        (home / "slurm.conf").write_text((CONFIGURATION + ACCOUNTING * accounting).format(**values))
        for index in range(GPUS):
            (home / f"gpu{index}").symlink_to(os.devnull)
        (home / "gres.conf").write_text(f"Name=gpu File={home}/gpu[0-{GPUS - 1}]\n")
        self._enter_namespace()

        self.run("mungekey", "--create", f"--keyfile={home}/munge.key")
        files = [f"--{kind}-file={home}/munge.{kind}" for kind in ("key", "pid", "seed")]
        self._daemon("munged", "--foreground", "--force", "--origin=127.0.0.1", f"--socket={home}/munge.socket", *files)
        wait_until((home / "munge.socket").exists, "munge", 60)
        if accounting:
            self._start_accounting(values)
        self._daemon("slurmctld", "-D")
        self._await_port(6817)
        self._daemon("slurmd", "-D", "-N", "node")
        wait_until(lambda: self.run("sinfo", "-h", "-p", "gpu", "-o", "%t").stdout.strip() == "idle", "the node", 60)

    def stop(self):
        if not self.join:
            return
        namespace = Path(f"/proc/{self.daemons[0].pid}/ns/net").readlink()
        assert namespace != Path("/proc/self/ns/net").readlink()
        # By namespace, since SLURM loses track of a job's process once its parent has died.
        for process in psutil.process_iter():
            with suppress(OSError, psutil.Error):
                if Path(f"/proc/{process.pid}/ns/net").readlink() == namespace:
                    process.kill()
        for daemon in self.daemons:
            daemon.wait()

    def _enter_namespace(self):
        as_user = os.geteuid() != 0
        # Name resolution fails while 127.0.0.1 is the only address.
        script = "ip link set lo up && ip address add 127.0.0.2/8 dev lo && echo ready && exec sleep infinity"
        own_user = ["--user", "--map-current-user", "--keep-caps"] * as_user
        holder = self.popen("unshare", "--net", *own_user, "sh", "-c", script)
        require(holder.stdout.readline() == "ready\n", "a network namespace cannot be made here")
        self.daemons.append(holder)
        self.join = ["nsenter", f"--target={holder.pid}", "--net", *["--user", "--preserve-credentials"] * as_user]

    def _start_accounting(self, values):
        home, password = self.home, secrets.token_hex(8)
        database = "--no-defaults", f"--user={self.user}", f"--datadir={home}/db", "--innodb-log-file-size=8M"
        self.run("mariadb-install-db", *database, "--skip-test-db")
        account = "slurm@'127.0.0.1'"
        (home / "init.sql").write_text(
            f"CREATE USER {account} IDENTIFIED BY '{password}';\nGRANT ALL ON *.* TO {account};\n"
        )
        places = f"--socket={home}/db.socket", f"--pid-file={home}/db.pid", f"--init-file={home}/init.sql"
        self._daemon("mariadbd", *database, *places, "--bind-address=127.0.0.1", "--skip-name-resolve")
        wait_until(lambda: "ready for connections" in (home / "mariadbd.log").read_text(), "the database", 60)
        (home / "slurmdbd.conf").touch(0o600)
        (home / "slurmdbd.conf").write_text(DATABASE_DAEMON.format(password=password, **values))
        self._daemon("slurmdbd", "-D")
        self._await_port(6819)
        for entity in (
            ["cluster", "fatbench"],
            ["account", "lab"],
            ["user", self.user, "account=lab", "defaultaccount=lab"],
        ):
            self.run("sacctmgr", "-i", "add", *entity, check=False)

    def _daemon(self, name, *arguments):
        with (self.home / f"{name}.log").open("w") as log:
            self.daemons.append(self.popen(name, *arguments, stdout=log, stderr=log, cwd=self.home))

    def _await_port(self, port):
        wait_until(lambda: self.run("ss", "-Hltn", f"sport = :{port}").stdout, f"port {port}", 60)


@contextmanager
def private_cluster(*, accounting):
    missing = [program for program in PROGRAMS if not shutil.which(program, path=SEARCH_PATH)]
    require(not missing, f"SLURM's test cluster needs {', '.join(missing)} (see docs/development.md)")
    # Not pytest's folder, whose path is too long for a socket.
    with tempfile.TemporaryDirectory(prefix="slurm-", ignore_cleanup_errors=True) as home:
        cluster = Cluster(Path(home))
        try:
            cluster.start(accounting)
            yield cluster
        finally:
            cluster.stop()
