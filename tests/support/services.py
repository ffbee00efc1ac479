"""Real Postgres and Temporal servers on loopback, for the tests and the fleet benchmark."""

import os
import pwd
import secrets
import shutil
import signal
import socket
import subprocess
import sys
import tempfile
import time
from contextlib import ExitStack, contextmanager
from pathlib import Path

# Postgres refuses to run as root, and the user it runs as instead cannot enter root's home.
AS_ROOT = os.geteuid() == 0
PREFIX = Path("/opt/loopwright-services" if AS_ROOT else Path.home() / ".cache/loopwright-services")
SCRATCH = "/tmp" if AS_ROOT else None
PACKAGES = {"initdb": "postgresql", "temporal": "temporalio-cli"}


def program(name):
    """Return the path of a server's program, installing it from conda-forge if it is missing."""
    prefix = PREFIX / PACKAGES[name]
    debian = sorted(Path("/usr/lib/postgresql").glob("*/bin"), reverse=True)
    folders = os.pathsep.join(map(str, [prefix / "bin", *debian, os.environ["PATH"]]))
    if found := shutil.which(name, path=folders):
        return Path(found).resolve()
    conda = next(filter(None, map(shutil.which, ["micromamba", "mamba", "conda"])), None)
    if conda is None:
        raise SystemExit(
            f"{name} is missing. Put it on PATH, or install micromamba so that it can be fetched "
            f"from conda-forge ({PACKAGES[name]})."
        )
    print(f"Installing {PACKAGES[name]} in {prefix}", file=sys.stderr)
    channel = ["--override-channels", "-c", "conda-forge"]
    subprocess.run([conda, "create", "-qy", "-p", prefix, *channel, PACKAGES[name]], check=True)
    return prefix / "bin" / name


def pgbouncer():
    """Return the path of PgBouncer, which conda-forge lacks. Debian's is unpacked, not started."""
    prefix = PREFIX / "pgbouncer"
    folders = os.pathsep.join([str(prefix / "usr/sbin"), "/usr/sbin", os.environ["PATH"]])
    if not shutil.which("pgbouncer", path=folders):
        if not shutil.which("apt-get"):
            raise SystemExit("pgbouncer is missing. Put it on PATH.")
        print(f"Installing pgbouncer in {prefix}", file=sys.stderr)
        with tempfile.TemporaryDirectory() as folder:
            download = ["apt-get", "-qq", "download", "pgbouncer", "libevent-2.1-7", "libc-ares2"]
            if subprocess.run(download, cwd=folder, capture_output=True).returncode:
                subprocess.run(["apt-get", "-qq", "update"], check=True)
                subprocess.run(download, cwd=folder, check=True)
            prefix.mkdir(parents=True, exist_ok=True)
            for package in Path(folder).glob("*.deb"):
                subprocess.run(["dpkg", "-x", package, prefix], check=True)
    return shutil.which("pgbouncer", path=folders)


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


class Server:
    """A server process with a scratch folder of its own. Both are gone after the `with` block."""

    def __init__(self):
        self.port = free_port()
        self.process = None

    def __enter__(self):
        self.folder = Path(tempfile.mkdtemp(prefix="loopwright-server-", dir=SCRATCH))
        try:
            self.prepare()
            self.start()
        except BaseException:
            self.__exit__()
            raise
        return self

    def __exit__(self, *_):
        self.stop()
        shutil.rmtree(self.folder)

    def prepare(self):
        pass

    def launch(self, command, probe, **options):
        log = self.folder / "log"
        with log.open("a") as output:
            self.process = subprocess.Popen(
                command, stdout=output, stderr=output, start_new_session=True, **options
            )
        deadline = time.monotonic() + 120
        while subprocess.run(probe, capture_output=True).returncode:
            if self.process.poll() is not None or time.monotonic() > deadline:
                raise RuntimeError(f"{command[0]} did not start:\n{log.read_text()}")
            time.sleep(0.1)

    def stop(self, how=signal.SIGINT):
        if self.process is not None:
            self.process.send_signal(how)
            self.process.wait()
            self.process = None


class Postgres(Server):
    def __init__(self, *, syncs=True):
        super().__init__()
        self.syncs = syncs

    def prepare(self):
        self.bin = program("initdb").parent
        self.password = secrets.token_hex(12)
        self.url = f"postgresql://tester:{self.password}@127.0.0.1:{self.port}/postgres"
        self.options = {"cwd": self.folder}
        if AS_ROOT:
            nobody = pwd.getpwnam("nobody")
            os.chown(self.folder, nobody.pw_uid, nobody.pw_gid)
            self.options |= {"user": nobody.pw_uid, "group": nobody.pw_gid, "extra_groups": []}
        (self.folder / "password").write_text(self.password)
        (self.folder / "password").chmod(0o644)
        settings = "-D data -U tester --pwfile password -A scram-sha-256 -E UTF8 --no-locale -N"
        subprocess.run(
            [self.bin / "initdb", *settings.split()],
            check=True,
            stdout=subprocess.DEVNULL,
            **self.options,
        )

    def start(self):
        address = ["-h", "127.0.0.1", "-p", str(self.port)]
        command = [self.bin / "postgres", "-D", "data", "-k", "", *address]
        command += ["-c", f"fsync={self.syncs}"]
        self.launch(command, [self.bin / "pg_isready", *address], **self.options)

    def crash(self):
        """Stop at once, with no checkpoint, so that the next start must recover."""
        self.stop(signal.SIGQUIT)


class PgBouncer(Server):
    """A pooler in transaction mode before a `Postgres`. Its clients take turns on two sessions."""

    def __init__(self, postgres):
        super().__init__()
        self.postgres = postgres
        self.url = postgres.url.replace(f":{postgres.port}/", f":{self.port}/")

    def start(self):
        (self.folder / "users").write_text(f'"tester" "{self.postgres.password}"\n')
        (self.folder / "settings").write_text(
            f"[databases]\n* = host=127.0.0.1 port={self.postgres.port}\n[pgbouncer]\n"
            f"listen_addr = 127.0.0.1\nlisten_port = {self.port}\nunix_socket_dir =\n"
            "auth_type = scram-sha-256\nauth_file = users\npool_mode = transaction\n"
            "default_pool_size = 2\nserver_round_robin = 1\n"
        )
        if AS_ROOT:
            os.chown(self.folder, self.postgres.options["user"], self.postgres.options["group"])
        command = [pgbouncer(), "settings"]
        libraries = os.pathsep.join(map(str, PREFIX.glob("pgbouncer/usr/lib/*-linux-*")))
        options = {"cwd": self.folder, "env": os.environ | {"LD_LIBRARY_PATH": libraries}}
        probe = [self.postgres.bin / "pg_isready", "-h", "127.0.0.1", "-p", str(self.port)]
        self.launch(command, probe, **self.postgres.options | options)

    def stop(self, how=signal.SIGKILL):  # it would wait for its clients
        super().stop(how)


class Temporal(Server):
    def start(self):
        temporal = program("temporal")
        self.address = f"127.0.0.1:{self.port}"
        settings = f"server start-dev --headless --ip 127.0.0.1 --port {self.port}"
        probe = f"operator namespace describe --namespace default --address {self.address}"
        quiet = os.environ | {"TEMPORAL_VERSION_CHECK_DISABLED": "1"}  # it would contact its makers
        self.launch([temporal, *settings.split()], [temporal, *probe.split()], env=quiet)


@contextmanager
def servers():
    """Start both servers, and yield the environment variables that name them."""
    with ExitStack() as stack:
        postgres = stack.enter_context(Postgres(syncs=False))
        temporal = stack.enter_context(Temporal())
        yield {
            "DATABASE_URL": postgres.url,
            "TEMPORAL_ADDRESS": temporal.address,
            "LOOPWRIGHT_TEST_SERVICES": "1",
        }


def setting(name):
    # A developer's own DATABASE_URL may well name a server that tests must keep away from.
    if "LOOPWRIGHT_TEST_SERVICES" not in os.environ:
        raise RuntimeError("This test needs servers. Run it with scripts/test-services.")
    return os.environ[name]


def sql(url, statement):
    """Run a statement, and return its rows if it has any."""
    import psycopg

    with psycopg.connect(url, autocommit=True) as connection:
        cursor = connection.execute(statement)
        return cursor.fetchall() if cursor.description else None


def empty_database():
    """Return the URL of a new, empty schema on the shared server."""
    url, schema = setting("DATABASE_URL"), f"test_{secrets.token_hex(6)}"
    sql(url, f"CREATE SCHEMA {schema}")
    return f"{url}?options=-csearch_path%3D{schema}"
