"""A real S3 server on loopback."""

import os
import shutil
import subprocess
import urllib.request

import pytest

from processes import free_ports
from toys import wait_until

KEYS = {"AWS_ACCESS_KEY_ID": "dummy", "AWS_SECRET_ACCESS_KEY": "dummysecret"}
_INNER_PORTS = ("master.port", "volume.port", "filer.port")


def require(program):
    if shutil.which(program) is None:
        if os.environ.get("WIDESWEEP_REQUIRE_SERVICES") == "1":
            pytest.fail(f"{program} is not on PATH, and WIDESWEEP_REQUIRE_SERVICES is set")
        test = os.environ["PYTEST_CURRENT_TEST"].rpartition("::")[2].split()[0]
        pytest.skip(f"{test} needs {program} on PATH")


def private_ports():
    """Flags that keep a SeaweedFS server from meeting another on this machine."""
    names = [*_INNER_PORTS, *(f"{name}.grpc" for name in (*_INNER_PORTS, "s3.port"))]
    flags = [f"-{name}={port}" for name, port in zip(names, free_ports(len(names)), strict=True)]
    return [*flags, "-master.electionTimeout=1s"]


def answers(url):
    try:
        with urllib.request.build_opener(urllib.request.ProxyHandler({})).open(url, timeout=5):
            return True
    except OSError:
        return False


def use_only(environment, monkeypatch):
    """Point S3 clients at the test's server, whatever the user has set up."""
    import s3fs

    for name in [name for name in os.environ if name.startswith(("AWS_", "FSSPEC_S3"))]:
        monkeypatch.delenv(name)
    nothing = dict.fromkeys(("AWS_CONFIG_FILE", "AWS_SHARED_CREDENTIALS_FILE"), os.devnull)
    local = {"AWS_EC2_METADATA_DISABLED": "true", "no_proxy": "127.0.0.1"}
    for name, value in (nothing | local | environment).items():
        monkeypatch.setenv(name, value)
    s3fs.S3FileSystem.clear_instance_cache()


class Seaweed:
    def __init__(self, folder):
        (port,) = free_ports(1)
        self.environment = KEYS | {"AWS_ENDPOINT_URL": f"http://127.0.0.1:{port}"}
        self._folder = folder
        self._command = [
            *("weed", "server", "-s3", f"-dir={folder}", f"-s3.port={port}", *private_ports()),
            *("-ip=127.0.0.1", "-ip.bind=127.0.0.1", "-s3.port.iceberg=0"),
            *("-master.telemetry=false", "-master.volumeSizeLimitMB=64", "-volume.max=64"),
        ]

    def start(self):
        with open(self._folder / "log", "a") as log:
            self._process = subprocess.Popen(
                self._command, env=os.environ | KEYS, cwd=self._folder, stdout=log, stderr=log
            )
        wait_until(lambda: answers(f"{self.environment['AWS_ENDPOINT_URL']}/healthz"))

    def kill(self):
        self._process.kill()
        self._process.wait()
