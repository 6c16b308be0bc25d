"""Real Flower processes, bound to loopback and with their outside contacts turned off."""

import datetime
import ipaddress
import os
import signal
import socket
import subprocess
import sys
import time
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Self

from cryptography import x509
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec

OFFLINE = {
    "FLWR_TELEMETRY_ENABLED": "0",
    "FLWR_DISABLE_UPDATE_CHECK": "1",
    "FLWR_DISABLE_RUNTIME_DEPENDENCY_INSTALLATION": "1",
    "UV_OFFLINE": "1",
    "RAY_USAGE_STATS_ENABLED": "0",
    "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",
}
PEM = serialization.Encoding.PEM


def free_port() -> int:
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return int(probe.getsockname()[1])


def wait_until(condition: Callable[[], object], seconds: float, what: str) -> None:
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline, f"timed out waiting for {what}"
        time.sleep(0.05)


class Flower:
    """A SuperLink and its SuperNodes. Leaving the block ends every process that it started.

    Args:
        folder: Where the processes run, and keep their logs and keys.
        simulation: Whether the SuperLink runs Flower's simulation runtime.
        runs_apps: Whether any Flower app will be run. Polling often for one takes a tenth of a
            core, and `flower-raco coordinate` needs none.
    """

    def __init__(self, folder: Path, *, simulation: bool = False, runs_apps: bool = True) -> None:
        self.folder, self.simulation, self.port = folder, simulation, free_port()
        self.processes: dict[str, subprocess.Popen[bytes]] = {}
        home = folder / "home"
        (home / ".flwr").mkdir(parents=True)
        (home / "ray_bootstrap_config.yaml").write_text("{}")  # Stops Ray's cloud probes.
        self.env = os.environ | OFFLINE
        self.env |= {
            "HOME": str(home),
            "FLWR_HOME": str(home / ".flwr"),
            "FLWR_SUPEREXEC_TASK_POLL_INTERVAL": "0.1" if runs_apps else "10",
            "PATH": f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}",
        }
        security = "insecure = true" if simulation else f'root-certificates = "{folder}/ca.crt"'
        (home / ".flwr" / "config.toml").write_text(
            f'[superlink]\ndefault = "test"\n[superlink.test]\n'
            f'address = "127.0.0.1:{self.port}"\n{security}\n'
        )

    def __enter__(self) -> Self:
        if not self.simulation:
            self._write_certificate()
        try:
            self.start_link()
        except BaseException:
            self.__exit__()
            raise
        return self

    def __exit__(self, *_: object) -> None:
        for name in reversed(list(self.processes)):
            self.kill(name)

    @property
    def address(self) -> str:
        return f"127.0.0.1:{self.port}"

    @property
    def link_options(self) -> tuple[object, ...]:
        """For `flower-raco site init` and `flower-raco coordinate`."""
        return "--superlink", self.address, "--certificate", self.folder / "ca.crt"

    def start_link(self) -> None:
        options = ["--insecure", "--simulation"]
        if not self.simulation:
            options = ["--ssl-ca-certfile", "ca.crt", "--ssl-certfile", "ca.crt"]
            options += ["--ssl-keyfile", "server.key", "--enable-supernode-auth"]
            options += ["--database", "state.db"]
        self.start("link", "flower-superlink", "--host", "127.0.0.1", "--port", self.port, *options)
        wait_until(self._is_listening, 90, "the SuperLink")

    def log(self, name: str) -> str:
        return (self.folder / f"{name}.log").read_text()

    def start(self, name: str, *command: object) -> None:
        with (self.folder / f"{name}.log").open("a") as log:
            self.processes[name] = subprocess.Popen(
                list(map(str, command)),
                cwd=self.folder,
                env=self.env,
                stdout=log,
                stderr=subprocess.STDOUT,
                start_new_session=True,
            )

    def kill(self, name: str) -> None:
        """End a process and its descendants, some of which have process groups of their own."""
        process = self.processes.pop(name)
        for pid in [process.pid, *descendants(process.pid)]:
            with suppress(ProcessLookupError):
                os.kill(pid, signal.SIGKILL)
        process.wait()

    def call(self, *command: object, timeout: float = 600) -> subprocess.CompletedProcess[str]:
        done = subprocess.run(
            list(map(str, command)),
            cwd=self.folder,
            env=self.env,
            capture_output=True,
            text=True,
            timeout=timeout,
        )
        assert done.returncode == 0, done.stdout + done.stderr
        return done

    def flwr(self, *arguments: object, timeout: float = 600) -> str:
        done = self.call("flwr", *arguments, timeout=timeout)
        return done.stdout + done.stderr

    def register(self, site_file: Path) -> None:
        """Admit the node key that `flower-raco site init` made."""
        self.flwr("supernode", "register", site_file.with_name("node.pub"), "test")

    def serve(self, name: str, site_file: Path) -> None:
        self.start(name, "flower-raco", "site", "serve", "--site", site_file)

    def start_node(self, name: str, site_file: Path) -> None:
        self.start(
            name,
            *("flower-supernode", "--superlink", self.address),
            *("--host", "127.0.0.1", "--port", free_port(), "--root-certificates", "ca.crt"),
            *("--auth-supernode-private-key", site_file.with_name("node.key")),
            *("--node-config", f'site="{site_file}"'),
        )

    def _is_listening(self) -> bool:
        assert self.processes["link"].poll() is None, self.log("link")
        with socket.socket() as probe:
            return probe.connect_ex(("127.0.0.1", self.port)) == 0

    def _write_certificate(self) -> None:
        key = ec.generate_private_key(ec.SECP256R1())
        name = x509.Name([x509.NameAttribute(x509.NameOID.COMMON_NAME, "localhost")])
        hosts = [x509.DNSName("localhost"), x509.IPAddress(ipaddress.ip_address("127.0.0.1"))]
        now, day = datetime.datetime.now(datetime.UTC), datetime.timedelta(days=1)
        certificate = (
            x509.CertificateBuilder(name, name, key.public_key(), 1, now - day, now + day)
            .add_extension(x509.SubjectAlternativeName(hosts), critical=False)
            .add_extension(x509.BasicConstraints(ca=True, path_length=None), critical=True)
            .sign(key, hashes.SHA256())
        )
        private = serialization.PrivateFormat.PKCS8, serialization.NoEncryption()
        (self.folder / "ca.crt").write_bytes(certificate.public_bytes(PEM))
        (self.folder / "server.key").write_bytes(key.private_bytes(PEM, *private))


def descendants(root: int) -> dict[int, str]:
    """The ids of a process's children and theirs, each with its command line."""
    listing = subprocess.check_output(["ps", "-eww", "-o", "pid=,ppid=,args="], text=True)
    rows = [[*line.split(None, 2), ""] for line in listing.splitlines()]
    found: dict[int, str] = {}
    while new := {
        int(row[0]): row[2]
        for row in rows
        if int(row[1]) in {root, *found} and int(row[0]) not in found
    }:
        found |= new
    return found
