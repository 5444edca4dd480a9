"""Real Dask, SSH and SLURM servers on the loopback interface, which tests may kill."""

import contextlib
import getpass
import json
import os
import shutil
import signal
import socket
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import psutil
import pytest
import yaml

REPOSITORY_ROOT = Path(__file__).parent.parent
LOOPBACK_OPTIONS = ["--host", "127.0.0.1", "--dashboard-address", "127.0.0.1:0", "--no-dashboard"]


def wait_until(condition, timeout=60):
    """Poll `condition` and return its first true value. Fail after `timeout` seconds."""
    deadline = time.monotonic() + timeout
    while not (value := condition()):
        assert time.monotonic() < deadline, "timed out"
        time.sleep(0.05)
    return value


def find_free_port():
    with socket.create_server(("127.0.0.1", 0)) as server:
        return server.getsockname()[1]


def get_listening_hosts(pids):
    return {host for host, _ in get_listening_addresses(pids)}


def get_listening_addresses(pids):
    """Return the `(host, port)` pairs on which the processes `pids` listen."""
    connections = [
        connection for pid in pids for connection in psutil.Process(pid).net_connections()
    ]
    return {
        tuple(connection.laddr)
        for connection in connections
        if connection.status == psutil.CONN_LISTEN
    }


def find_program(name):
    """Return the path of the program `name`, or skip the test. Daemons may be in /usr/sbin."""
    return shutil.which(name) or shutil.which(name, path="/usr/sbin") or pytest.skip(f"no {name}")


def run_and_capture(*command, **options):
    return subprocess.run(command, check=True, stdout=subprocess.PIPE, text=True, **options).stdout


def write_cluster_file(directory, example, kwargs=None, **keys):
    """Copy cluster-configs/`example`, overriding `keys` and `kwargs`. None removes an entry."""

    def merge_overrides(defaults, overrides):
        return {key: value for key, value in (defaults | overrides).items() if value is not None}

    fields = merge_overrides(
        yaml.safe_load((REPOSITORY_ROOT / "cluster-configs" / example).read_text()), keys
    )
    fields["kwargs"] = merge_overrides(fields.get("kwargs", {}), kwargs or {})
    (directory / example).write_text(yaml.safe_dump(fields))
    return directory / example


def has_exited(pid):
    try:
        return psutil.Process(pid).status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


class ProcessManager:
    """Starts servers in separate process groups, logs to `directory`, and kills them on exit."""

    def __init__(self, directory):
        self.directory = directory
        self.processes = []

    def start(self, *command, env=None):
        with open(self.directory / f"process-{len(self.processes)}.log", "wb") as log:
            process = subprocess.Popen(
                [str(argument) for argument in command],
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
                cwd=self.directory,
                env=os.environ | (env or {}),
                start_new_session=True,
            )
        self.processes.append(process)
        return process

    def kill(self, process):
        """Send SIGKILL to the process group of `process`."""
        if process.returncode is None:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)
            process.wait()

    def __enter__(self):
        return self

    def __exit__(self, *exception):
        for process in reversed(self.processes):
            self.kill(process)


class DaskCluster(ProcessManager):
    """A scheduler at `address`. `scheduler` and each of `workers` is a `Popen`."""

    def __init__(self, directory, env=None, protocol="tcp"):
        super().__init__(directory)
        self.env = {"PYTHONPATH": str(REPOSITORY_ROOT), "DASK_TEMPORARY_DIRECTORY": str(directory)}
        self.env |= env or {}
        self.scheduler_file = directory / "scheduler.json"
        self.options = [*LOOPBACK_OPTIONS, "--protocol", protocol]
        self.workers = []
        self.scheduler = self._start_dask_command(
            "scheduler", "--port", 0, "--scheduler-file", self.scheduler_file
        )
        self.address = wait_until(self._read_address)

    def add_workers(
        self,
        count=1,
        *,
        threads=1,
        restart=False,
        env=None,
        wait=True,
        python=None,
        memory_limit="2GB",
    ):
        """Start `count` workers and return their `Popen`s, or with `restart` their nannies'."""
        target_count = self._count_connected_workers() + count
        nanny = "--nanny" if restart else "--no-nanny"
        options = [self.address, nanny, "--nthreads", threads, "--memory-limit", memory_limit]
        new_workers = [
            self._start_dask_command("worker", *options, env=env, python=python)
            for _ in range(count)
        ]
        self.workers += new_workers
        if wait:
            wait_until(lambda: self._count_connected_workers() >= target_count)
        return new_workers

    def _start_dask_command(self, *arguments, env=None, python=None):
        command = [python or sys.executable, "-m", "dask", *arguments, *self.options]
        return self.start(*command, env=self.env | (env or {}))

    def _count_connected_workers(self):
        scheduler_log = (self.directory / "process-0.log").read_text()
        return scheduler_log.count("Starting worker compute stream")

    def _read_address(self):
        with contextlib.suppress(OSError, ValueError):
            return json.loads(self.scheduler_file.read_text())["address"]


@pytest.fixture
def start_dask(tmp_path_factory):
    """Yield a function that starts a cluster for this test alone."""
    with contextlib.ExitStack() as stack:

        def start_cluster(workers=2, *, threads=1, restart=False, **options):
            cluster = stack.enter_context(DaskCluster(tmp_path_factory.mktemp("dask"), **options))
            cluster.add_workers(workers, threads=threads, restart=restart)
            return cluster

        yield start_cluster


@pytest.fixture(scope="session")
def dask_cluster(tmp_path_factory):
    """Yield a cluster of two single-threaded workers. It is shared, so do not kill them."""
    with DaskCluster(tmp_path_factory.mktemp("dask")) as cluster:
        cluster.add_workers(2)
        yield cluster


@pytest.fixture
def certificates(tmp_path):
    """Return the `tls` section of a cluster file, with a temporary self-signed certificate."""
    from distributed import Security

    security = Security.temporary()
    cert, key = tmp_path / "our dask.pem", tmp_path / "our dask.key"
    cert.write_text(security.tls_client_cert)
    key.write_text(security.tls_client_key)
    return {"ca_file": str(cert), "cert": str(cert), "key": str(key)}


@pytest.fixture(scope="session")
def ssh_server(tmp_path_factory):
    """Start sshd, and yield the `kwargs` for ssh.yaml to run a scheduler and two workers on it."""
    sshd, keygen = find_program("sshd"), find_program("ssh-keygen")
    directory, port = tmp_path_factory.mktemp("ssh"), find_free_port()
    for name in ("host", "user"):
        run_and_capture(keygen, "-q", "-t", "ed25519", "-N", "", "-f", directory / name)
    (directory / "known_hosts").write_text(
        f"[127.0.0.1]:{port} {(directory / 'host.pub').read_text()}"
    )
    (directory / "sshd_config").write_text(f"""
ListenAddress 127.0.0.1:{port}
HostKey {directory}/host
AuthorizedKeysFile {directory}/user.pub
AuthenticationMethods publickey
PidFile none
StrictModes no
""")
    if os.geteuid() == 0:
        os.makedirs("/run/sshd", exist_ok=True)
    with ProcessManager(directory) as servers:
        server = servers.start(sshd, "-D", "-e", "-f", directory / "sshd_config")
        assert wait_until(lambda: get_listening_hosts([server.pid])) == {"127.0.0.1"}
        yield {
            "hosts": ["127.0.0.1"] * 3,
            "remote_python": None,
            "worker_options": {"nthreads": 1, "memory_limit": "2GB"},
            "connect_options": {
                "port": port,
                "client_keys": [str(directory / "user")],
                "known_hosts": str(directory / "known_hosts"),
                "config": None,
                "agent_path": None,
            },
        }


class SlurmNode(ProcessManager):
    """A single-node SLURM cluster for a driver and a few workers. Its clients need `env`."""

    def __init__(self, directory):
        super().__init__(directory)
        self.env = {"SLURM_CONF": str(directory / "slurm.conf")}
        # The overrides that slurm.yaml needs on this node.
        self.kwargs = {"cores": 1, "memory": "1GB", "interface": None}
        self.kwargs |= {"log_directory": str(directory), "shared_temp_directory": str(directory)}

    def start_daemons(self):
        directory = self.directory
        host, user = socket.gethostname().partition(".")[0], getpass.getuser()
        names = ("mungekey", "munged", "slurmctld", "slurmd", "sbatch")
        mungekey, munged, slurmctld, slurmd, _ = map(find_program, names)
        (directory / "slurm.conf").write_text(f"""
ClusterName=test
SlurmctldHost={host}(127.0.0.1)
SlurmctldPort={find_free_port()}
SlurmdPort={find_free_port()}
SlurmUser={user}
SlurmdUser={user}
CommunicationParameters=NoInAddrAny,NoCtldInAddrAny
AuthInfo=socket={directory}/munge.socket
StateSaveLocation={directory}/state
SlurmdSpoolDir={directory}/spool
SlurmctldPidFile={directory}/slurmctld.pid
SlurmdPidFile={directory}/slurmd.pid
ProctrackType=proctrack/linuxproc
SelectType=select/cons_tres
SelectTypeParameters=CR_CPU
SchedulerParameters=batch_sched_delay=0
SlurmdParameters=config_overrides
NodeName={host} NodeAddr=127.0.0.1 CPUs=6 RealMemory=16000
PartitionName=normal Nodes=ALL Default=YES
""")
        run_and_capture(mungekey, "--create", "--keyfile", directory / "munge.key")
        files = [f"--{kind}-file={directory}/munge.{kind}" for kind in ("key", "pid", "seed")]
        self.start(munged, "--foreground", f"--socket={directory}/munge.socket", *files)
        wait_until((directory / "munge.socket").exists)
        daemons = [self.start(name, "-D", "-c", env=self.env).pid for name in (slurmctld, slurmd)]
        for pid in daemons:
            assert wait_until(lambda pid=pid: get_listening_hosts([pid])) == {"127.0.0.1"}
        wait_until(lambda: self.run_command("sinfo", "--noheader", "--format=%T") == ["idle"])

    def run_command(self, *command):
        return run_and_capture(*command, env=os.environ | self.env).split()

    def list_jobs(self, states="pending,running,completing"):
        return self.run_command("squeue", "--noheader", "--format=%i", f"--states={states}")


@pytest.fixture(scope="session")
def slurm_node():
    with tempfile.TemporaryDirectory() as directory, SlurmNode(Path(directory)) as node:
        os.chmod(directory, 0o711)  # munged requires a world-accessible socket.
        node.start_daemons()
        yield node


@pytest.fixture
def slurm(slurm_node, monkeypatch):
    """Yield the SLURM node with an empty queue, to which this process and its children submit."""
    monkeypatch.setenv("SLURM_CONF", slurm_node.env["SLURM_CONF"])
    yield slurm_node
    slurm_node.run_command("scancel", "--partition=normal")
    wait_until(lambda: not slurm_node.list_jobs())
