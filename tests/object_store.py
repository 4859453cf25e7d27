"""A real S3 server, SeaweedFS, for tests that run in a network namespace of their own."""

import json
import os
import shutil
import subprocess
import time
from pathlib import Path

import pytest
from pyarrow import fs

from tests.isolation import is_network_private, run_in_private_network

PORT = 8333
KEY, SECRET = "key-of-the-tests", "secret-of-the-tests"
READER = "key-that-only-reads"
ENVIRONMENT = {
    "AWS_ENDPOINT_URL": f"http://127.0.0.1:{PORT}",
    "AWS_DEFAULT_REGION": "us-east-1",
    "AWS_ACCESS_KEY_ID": KEY,
    "AWS_SECRET_ACCESS_KEY": SECRET,
    "AWS_EC2_METADATA_DISABLED": "true",
}
_IDENTITIES = [
    {"name": key, "credentials": [{"accessKey": key, "secretKey": SECRET}], "actions": actions}
    for key, actions in [
        ("admin", ["Admin"]),
        (KEY, ["Read", "List", "Write"]),
        (READER, ["Read", "List"]),
    ]
]


def run_isolated(*command: object) -> subprocess.CompletedProcess[str]:
    """Run a command on a network that has only loopback, with the server's address and keys."""
    if not shutil.which("weed"):
        pytest.skip("needs SeaweedFS: micromamba install -c conda-forge seaweedfs")
    inherited = {name: value for name, value in os.environ.items() if not name.startswith("AWS_")}
    return run_in_private_network(*command, environment=inherited | ENVIRONMENT)


def set_network(state: str) -> None:
    """`down` cuts every client off from the server, and `up` ends that."""
    assert is_network_private(), "start this through run_isolated"
    subprocess.run(["ip", "link", "set", "lo", state], check=True)


class Server:
    """Has one bucket, `bucket`, which outlives a `stop` and a `start`."""

    def __init__(self, folder: Path) -> None:
        assert is_network_private(), "start this through run_isolated"
        self._folder = folder
        # It names sockets in /tmp after its ports, and other networks share that folder.
        self._ports = [20_000 + os.getpid() % 500 * 4 + each for each in range(4)]
        (folder / "s3.json").write_text(json.dumps({"identities": _IDENTITIES}))
        self.client = fs.S3FileSystem(
            access_key="admin",
            secret_key=SECRET,
            region="us-east-1",
            endpoint_override=ENVIRONMENT["AWS_ENDPOINT_URL"],
            allow_bucket_creation=True,
            retry_strategy=fs.AwsStandardS3RetryStrategy(1),
        )

    def start(self) -> None:
        master, volume, filer, s3 = self._ports
        flags = (
            f"-master.port={master} -volume.port={volume} -filer.port={filer} "
            f"-s3.port.grpc={s3 + 10_000} "
            "-dir=. -ip=127.0.0.1 -master.telemetry=false -master.raftHashicorp "
            "-master.volumeSizeLimitMB=256 -volume.max=64 -volume.minFreeSpace=0 "
            f"-filer.localSocket=filer.sock -s3 -s3.port={PORT} -s3.config=s3.json "
            "-s3.localSocket=s3.sock -s3.port.iceberg=0"
        )
        with (self._folder / "log").open("ab") as log:
            self.process = subprocess.Popen(
                ["setpriv", "--pdeathsig=KILL", "weed", "server", *flags.split()],
                cwd=self._folder,
                env={"PATH": os.environ["PATH"], "HOME": str(self._folder)},
                stdout=log,
                stderr=log,
            )
        deadline = time.monotonic() + 120
        while True:
            try:
                self.client.create_dir("bucket")
                return self.write("bucket/ready", b"yes")
            except OSError:
                if self.process.poll() is not None or time.monotonic() > deadline:
                    self.stop()
                    raise
                time.sleep(0.2)

    def stop(self) -> None:
        self.process.kill()
        self.process.wait()
        for name, port in zip(("master", "volume", "filer", "s3"), self._ports, strict=True):
            Path(f"/tmp/seaweedfs-{name}-grpc-{port + 10_000}.sock").unlink(missing_ok=True)

    def write(self, key: str, content: bytes) -> None:
        with self.client.open_output_stream(key, compression=None) as stream:
            stream.write(content)

    def read(self, key: str) -> bytes:
        with self.client.open_input_file(key) as stream:
            return stream.read()

    def names(self, folder: str) -> list[str]:
        found = self.client.get_file_info(fs.FileSelector(folder, True, recursive=True))
        return sorted(each.path.removeprefix(f"{folder}/") for each in found if each.is_file)
