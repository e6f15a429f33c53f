"""Each object store on loopback, with the environment that points its real driver there."""

import base64
import json
import os
import shutil
import socket
import subprocess
import sys
import threading
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from urllib.request import Request, urlopen

import psutil

from tests.clouds.gate import Gate
from tests.conftest import require
from tests.helpers import free_port, wait_until

BUCKET = "runs"


@dataclass
class Service:
    name: str
    uri: str
    gate: Gate
    env: dict
    wrong_env: dict
    """What to change so that the credentials are wrong."""
    public_key: object = None

    @contextmanager
    def checking_credentials(self):
        yield


class Moto(Service):
    @contextmanager
    def checking_credentials(self):
        self._check_after(b"0")
        try:
            yield
        finally:
            self._check_after(b"inf")

    def _check_after(self, requests):
        headers = {"Content-Type": "text/plain"}
        urlopen(Request(f"{self.gate.url}/moto-api/reset-auth", requests, headers)).close()


class GcsEmulator(Service):
    def checking_credentials(self):
        """The emulator takes any token, so the gate gives Google's answer to a bad one."""
        body = json.dumps({"error": {"code": 401, "message": "Invalid Credentials"}})
        head = f"HTTP/1.1 401 Unauthorized\r\nConnection: close\r\nContent-Length: {len(body)}"
        return self.gate.answering(f"{head}\r\n\r\n{body}".encode())


def require_isolation():
    isolated = set(psutil.net_if_addrs()) == {"lo"}
    require(isolated, "cloud SDKs run only where loopback is all there is: use .ci/isolated")


@contextmanager
def s3(folder):
    port = free_port()
    with _server(
        [sys.executable, "-m", "moto.server", "-H", "127.0.0.1", "-p", port], port
    ) as gate:
        urlopen(Request(f"{gate.url}/{BUCKET}", method="PUT")).close()
        env = {
            "AWS_ENDPOINT_URL": gate.url,
            "AWS_ACCESS_KEY_ID": "testing",
            "AWS_SECRET_ACCESS_KEY": "testing",
            "AWS_DEFAULT_REGION": "us-east-1",
            "AWS_EC2_METADATA_DISABLED": "true",
        }
        yield Moto("s3", f"s3://{BUCKET}", gate, env, {})


@contextmanager
def gs(folder):
    port = free_port()
    command = [sys.executable, "-m", "gcp_storage_emulator", "start", "--in-memory"]
    command += ["--host", "127.0.0.1", "--port", port, "--default-bucket", BUCKET]
    with _server(command, port) as gate:
        env = {
            "STORAGE_EMULATOR_HOST": gate.url,
            "FSSPEC_GS_TOKEN": "anon",
            "NO_GCE_CHECK": "true",
            "GCSFS_EXPERIMENTAL_ZB_HNS_SUPPORT": "false",  # it would ask Google, over gRPC
        }
        yield GcsEmulator("gs", f"gs://{BUCKET}", gate, env, {})


@contextmanager
def az(folder):
    from azure.storage.blob import BlobServiceClient

    path = os.pathsep.join([str(Path(sys.prefix, "node_modules", ".bin")), os.environ["PATH"]])
    azurite = require(shutil.which("azurite-blob", path=path), "azurite is not installed")
    port = free_port()
    key, other_key = (base64.b64encode(os.urandom(64)).decode() for _ in range(2))
    command = [azurite, "--blobHost", "127.0.0.1", "--blobPort", port, "--disableTelemetry"]
    command += ["--inMemoryPersistence", "--skipApiVersionCheck"]
    with _server(command, port, AZURITE_ACCOUNTS=f"tests:{key}") as gate:
        start = f"AccountName=tests;BlobEndpoint={gate.url}/tests;AccountKey="
        BlobServiceClient.from_connection_string(start + key).create_container(BUCKET)
        right, wrong = ({"AZURE_STORAGE_CONNECTION_STRING": start + k} for k in (key, other_key))
        yield Service("az", f"az://{BUCKET}", gate, right, wrong)


@contextmanager
def oci(folder):
    from tests.clouds.oci_fake import OciServer

    key = _oci_config(folder / "right")
    _oci_config(folder / "wrong")
    with OciServer(BUCKET, key) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        gate = Gate(server.server_port)
        env = {
            "OCIFS_IAM_TYPE": "api_key",
            "OCIFS_CONFIG_LOCATION": str(folder / "right"),
            "FSSPEC_OCI": json.dumps({"config_kwargs": {"service_endpoint": gate.url}}),
        }
        wrong = {"OCIFS_CONFIG_LOCATION": str(folder / "wrong")}
        yield Service("oci", f"oci://{BUCKET}@tenant", gate, env, wrong, key)
        server.shutdown()


def _oci_config(path):
    from cryptography.hazmat.primitives.asymmetric import rsa
    from cryptography.hazmat.primitives.serialization import Encoding, NoEncryption, PrivateFormat

    key, pem = rsa.generate_private_key(65537, 2048), path.with_suffix(".pem")
    pem.write_bytes(key.private_bytes(Encoding.PEM, PrivateFormat.PKCS8, NoEncryption()))
    path.write_text(
        f"[DEFAULT]\nuser=ocid1.user.oc1..test\ntenancy=ocid1.tenancy.oc1..test\nkey_file={pem}\n"
        f"fingerprint={':'.join(['00'] * 16)}\nregion=us-ashburn-1\n"
    )
    return key.public_key()


@contextmanager
def _server(command, port, **env):
    quiet = {"stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL}
    with subprocess.Popen(map(str, command), env=os.environ | env, **quiet) as process:

        def is_listening():
            assert process.poll() is None, f"{command} did not start"
            with socket.socket() as probe:
                return probe.connect_ex(("127.0.0.1", port)) == 0

        try:
            wait_until(is_listening, 90)
            yield Gate(port)
        finally:
            process.kill()
