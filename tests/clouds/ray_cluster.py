"""A real Ray cluster of two nodes on this machine. It is this file, run as a program."""

import secrets
import subprocess
import sys
import tempfile
from contextlib import contextmanager, suppress
from pathlib import Path

import psutil

RAY_ENV = {
    "RAY_USAGE_STATS_ENABLED": "0",
    "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",  # or it finds its own address by aiming at 8.8.8.8
    "RAY_AUTH_MODE": "token",
    "RAY_AUTH_TOKEN": secrets.token_hex(32),
}
"""For the cluster and for its clients."""


@contextmanager
def ray_cluster(env):
    """Gives the address of its dashboard."""
    with tempfile.TemporaryDirectory(prefix="ray-") as home:  # short, for the sockets' paths
        # Without this file the dashboard asks each cloud's metadata address which one it is on,
        # even when usage statistics are off.
        Path(home, "ray_bootstrap_config.yaml").write_text("provider: {type: local}")
        env = env | RAY_ENV | {"HOME": home, "TMPDIR": home, "RAY_enable_worker_prestart": "0"}
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
        with subprocess.Popen([sys.executable, "-P", __file__], env=env, **pipes) as process:
            owner = psutil.Process(process.pid)
            try:
                yield next(line for line in process.stdout if line.startswith("http")).strip()
            finally:
                for each in [*owner.children(recursive=True), owner]:
                    with suppress(psutil.NoSuchProcess):
                        each.kill()


if __name__ == "__main__":
    from ray.cluster_utils import Cluster

    small = {"num_cpus": 2, "object_store_memory": 80 << 20, "dashboard_agent_listen_port": 0}
    head = {"include_dashboard": True, "dashboard_port": 0}
    cluster = Cluster(initialize_head=True, head_node_args=small | head)
    cluster.add_node(**small)
    print(f"http://{cluster.webui_url}", flush=True)
    sys.stdin.read()  # so that it ends with the tests, however they end
