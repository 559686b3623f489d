"""Ray, only ever in network namespaces with no route out: by itself it calls the clouds' metadata addresses."""

import contextlib
import functools
import os
import secrets
import shutil
import signal
import subprocess
import sys
import tempfile
from pathlib import Path

# With its own process ids, all that is started in the namespace ends with it.
AS_ROOT = [] if os.geteuid() == 0 else ["--map-root-user"]
UNSHARE = ["unshare", *AS_ROOT, "--net", "--pid", "--fork", "--kill-child", "--mount-proc"]
HEAD, OTHER = "10.77.0.1", "10.77.0.2"
ADDRESS = f"{HEAD}:6379"
BIN = Path(sys.executable).parent


@functools.cache
def why_not_isolated():
    """Return why this machine cannot make such namespaces, or None if it can."""
    if not (shutil.which("unshare") and shutil.which("ip")):
        return "Ray runs only in a network namespace, which needs unshare and ip (apt-get install iproute2)"
    tried = subprocess.run([*UNSHARE, "ip", "link", "add", "type", "veth"], capture_output=True, text=True)
    return f"Ray runs only in a network namespace, and none can be made: {tried.stderr}" if tried.returncode else None


def isolated(*command):
    """Return a command that runs another in a new namespace, with loopback alone."""
    return [*UNSHARE, "sh", "-c", 'ip link set lo up && "$@"', "sh", *map(str, command)]


def is_isolated():
    """Return whether this process is in such a namespace, and has made no link yet."""
    return [line.split(":")[0].strip() for line in lines("/proc/net/dev")[2:]] == ["lo"] and os.getppid() == 1


def lines(path):
    return Path(path).read_text().splitlines()


def shell(script, *arguments):
    subprocess.run(["sh", "-ec", script, "sh", *map(str, arguments)], check=True)


def processes(name):
    """Return the ids of the namespace's processes that Ray has given a title, by their node's network namespace."""
    found = {}
    for folder in Path("/proc").glob("[0-9]*"):
        try:
            if (folder / "cmdline").read_text().startswith(f"ray::{name}"):
                is_here = (folder / "ns/net").readlink() == Path("/proc/self/ns/net").readlink()
                found.setdefault(HEAD if is_here else OTHER, []).append(int(folder.name))
        except OSError:
            continue
    return found


class TwoNodes:
    """A head in this namespace, and a node in another, for which the folders in `hidden` are empty."""

    def __init__(self, hidden, cpus=(1, 1), gpus=0, dashboard=False):
        assert is_isolated()
        self._temporary = tempfile.TemporaryDirectory(dir="/tmp", ignore_cleanup_errors=True)
        self.folder = Path(self._temporary.name)
        (self.folder / "ray_bootstrap_config.yaml").write_text("{}")  # with which Ray does not even try
        os.environ |= {
            "RAY_AUTH_MODE": "token",
            "RAY_AUTH_TOKEN": secrets.token_hex(16),
            "RAY_USAGE_STATS_ENABLED": "0",
        }
        os.environ["RAY_TMPDIR"] = str(self.folder)
        self._log = (self.folder / "start.log").open("w")
        hide = 'for x; do mount -t tmpfs none "$x"; done; echo; exec sleep infinity'
        other = subprocess.Popen(
            ["unshare", "--net", "--mount", "sh", "-ec", hide, "sh", *hidden], stdout=subprocess.PIPE
        )
        assert other.stdout.readline()
        self.on_other = ["nsenter", f"--target={other.pid}", "--net", "--mount"]
        shell(f"ip link add here type veth peer name there netns {other.pid}")
        shell(f"ip address add {HEAD}/24 dev here; ip link set here up")
        shell(
            '"$@"',
            *self.on_other,
            "sh",
            "-ec",
            f"ip address add {OTHER}/24 dev there; ip link set there up; ip link set lo up",
        )
        self._start([], HEAD, cpus[0], "--head", f"--num-gpus={gpus}", f"--include-dashboard={dashboard}")
        self._start(self.on_other, OTHER, cpus[1], f"--address={ADDRESS}")

    def cache(self, node):
        return self.folder / f"cache-{node}"

    def cut_off(self):
        """Drop every packet between the two, as a pulled cable would."""
        shell("ip link set here down")

    def close(self):
        """End both nodes. In this namespace, every process that names their folder is one that they started."""
        for process in Path("/proc").glob("[0-9]*"):
            with contextlib.suppress(OSError):
                if f"RAY_TMPDIR={self.folder}" in (process / "environ").read_text(errors="replace"):
                    os.kill(int(process.name), signal.SIGKILL)
        self._temporary.cleanup()

    def _start(self, prefix, address, cpus, *flags):
        flags += (f"--node-ip-address={address}", f"--num-cpus={cpus}", f"--object-store-memory={256 << 20}")
        environment = os.environ | {"HOME": str(self.folder), "PRECAST_CACHE_DIR": str(self.cache(address))}
        started = subprocess.run(
            [*prefix, BIN / "ray", "start", *flags], env=environment, stdout=self._log, stderr=self._log
        )
        assert started.returncode == 0, Path(self._log.name).read_text()
