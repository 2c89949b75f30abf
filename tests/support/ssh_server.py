"""A real sshd on loopback, behind a relay that can cut the link. The box is this machine, with a home of its own."""

import getpass
import os
import select
import shlex
import shutil
import socket
import subprocess
import sys
import threading
from contextlib import contextmanager, suppress
from pathlib import Path

import psutil
import pytest
from environments import UV
from workspaces import wait_until

SEARCH_PATH = f"{os.environ['PATH']}:/usr/sbin"
HOST = "box"
# Of the tests' own environment, a box gets only what makes a test fast and safe, and what leads to the packages.
_SHARED = ("JAX_", "LAUNCH_", "SLURM_", "UV_", "PIP_", "HF_", "SSL_", "OPENBLAS_", "TMPDIR", "XDG_CONFIG_HOME")


class Relay:
    """Passes TCP connections on to the server."""

    def __init__(self, server_port):
        self._listener, self._server_port = socket.create_server(("127.0.0.1", 0)), server_port
        self.port = self._listener.getsockname()[1]
        self.connections = self.bytes_to_box = 0
        self.is_up, self.is_silent = True, False
        # The link is cut as soon as this many more bytes have passed, either way.
        self.bytes_until_cut = None
        self._threads = [threading.Thread(target=self._accept)]
        self._threads[0].start()

    def _accept(self):
        with suppress(OSError):
            while True:
                client, _ = self._listener.accept()
                self._threads.append(threading.Thread(target=self._pass_on, args=[client]))
                self._threads[-1].start()

    def _pass_on(self, client):
        with client, suppress(OSError), socket.create_connection(("127.0.0.1", self._server_port)) as server:
            self.connections += 1
            other = {client: server, server: client}
            for each in other:
                each.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            while self.is_up:
                for source in select.select([] if self.is_silent else list(other), [], [], 0.02)[0]:
                    if not (data := source.recv(2**18)) or not self._may_pass(len(data)):
                        return
                    self.bytes_to_box += len(data) * (source is client)
                    other[source].sendall(data)

    def _may_pass(self, count):
        if self.bytes_until_cut is not None:
            self.bytes_until_cut -= count
            if self.bytes_until_cut < 0:
                self.is_up, self.bytes_until_cut = False, None
        return self.is_up

    def cut(self):
        """Drops every connection, and each new one until `mend`."""
        self.is_up = False
        wait_until(lambda: not any(thread.is_alive() for thread in self._threads[1:]))

    def mend(self):
        self.is_up, self.is_silent, self.bytes_until_cut = True, False, None

    def close(self):
        self._listener.shutdown(socket.SHUT_RDWR)
        self._listener.close()
        self._threads[0].join()
        self.cut()


class Box:
    def __init__(self, folder, workspace, relay):
        self.path, self.relay, self._workspace = folder, relay, workspace
        self.home, self.config = folder / "home", folder / "ssh_config"
        self.folder = self.home / ".local/share/launch"
        # With this Python, launch has nothing to install.
        self.settings = {"host": HOST, "ssh_config": str(self.config), "python": sys.executable}
        self.write_profile()
        self.write_config()

    def write_profile(self, **variables):
        """It prints, as many do. The workspace's made-up programs are the box's too."""
        workspace = self._workspace
        shared = {name: value for name, value in workspace.env.items() if name.startswith(_SHARED)}
        base_python = Path(sys.base_prefix, "bin")
        path = [workspace.path / "bin", self.home / "bin", base_python, "/usr/bin", "/bin"]
        cache = subprocess.check_output([UV, "cache", "dir"], text=True).strip()
        shared |= {"PATH": os.pathsep.join(map(str, path)), "UV_CACHE_DIR": cache} | variables
        lines = [f"export {name}={shlex.quote(str(value))}" for name, value in shared.items()]
        lines += [f"[ -e {shlex.quote(str(workspace.path))}/bin/nvidia-smi ] || export CUDA_VISIBLE_DEVICES="]
        self.home.mkdir(exist_ok=True)
        (self.home / ".bash_profile").write_text("\n".join([*lines, "echo Welcome; read -r answer; true\n"]))

    def write_config(self, **options):
        given = {
            "HostName": "127.0.0.1",
            "Port": self.relay.port,
            "User": getpass.getuser(),
            "IdentityFile": self.path / "user-key",
            "IdentitiesOnly": "yes",
            "IdentityAgent": "none",
            "UserKnownHostsFile": self.path / "known_hosts",
            "GlobalKnownHostsFile": os.devnull,
            "HostKeyAlias": HOST,
            # The default takes a tenth of a second on a busy machine.
            "KexAlgorithms": "curve25519-sha256",
        }
        self.config.write_text("".join(f'{name} "{value}"\n' for name, value in (given | options).items()))

    def new_key(self, name):
        """Returns its public half."""
        subprocess.run(["ssh-keygen", "-q", "-t", "ed25519", "-N", "", "-f", self.path / name], check=True)
        return (self.path / f"{name}.pub").read_text()


@contextmanager
def running_box(workspace, folder):
    if not (sshd := shutil.which("sshd", path=SEARCH_PATH)):
        pytest.skip("the SSH tests need sshd: install openssh-server")
    if os.geteuid() == 0:
        Path("/run/sshd").mkdir(exist_ok=True)
    folder.mkdir(exist_ok=True)
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    relay = Relay(port)
    try:
        box = Box(folder, workspace, relay)
        (folder / "known_hosts").write_text(f"{HOST} {box.new_key('host-key')}")
        (folder / "authorized_keys").write_text(box.new_key("user-key"))
        options = {
            "ListenAddress": f"127.0.0.1:{port}",
            "AuthorizedKeysFile": folder / "authorized_keys",
            "SetEnv": f"HOME={box.home}",
            "LogLevel": "ERROR",
            **dict.fromkeys(["StrictModes", "PasswordAuthentication", "KbdInteractiveAuthentication"], "no"),
            "PidFile": "none",
        }
        command = [sshd, "-D", "-e", "-f", os.devnull, "-h", folder / "host-key"]
        with (folder / "sshd.log").open("w") as log:
            server = psutil.Popen([*command, *(f"-o{name}={value}" for name, value in options.items())], stderr=log)
        try:
            wait_until(lambda: server.poll() is not None or server.net_connections())
            assert server.poll() is None, (folder / "sshd.log").read_text()
            yield box
        finally:
            relay.mend()
            workspace.cancel_all()
            server.terminate()
            server.wait()
    finally:
        relay.close()
