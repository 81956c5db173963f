"""Starts two Ray nodes, and runs `search` with the arguments. Runs in a network namespace with only loopback.

The remote node has its own cache, and an empty directory mounted over the working directory, so it sees no file of the
study.
"""

import os
import secrets
import subprocess
import sys
import tempfile
from contextlib import ExitStack, contextmanager
from pathlib import Path

import search  # noqa: F401  (keeps Ray on loopback)

PORT = 6399
MOUNT_EMPTY_DIRECTORY = ["unshare", "--mount", "sh", "-c", 'mount -t tmpfs none "$0" && exec "$@"']


def run_node(name, temporary_directory):
    """Run a node until standard input closes. `ray start` does not join a cluster that is bound to loopback."""
    from ray._private.node import Node
    from ray._private.parameter import RayParams

    from search.execution.ray_compat import disable_dashboard

    is_head = name == "head"
    address = {"gcs_server_port": PORT} if is_head else {"gcs_address": f"127.0.0.1:{PORT}"}
    resources = {"num_cpus": 1, "num_gpus": 0, "object_store_memory": 10**8}
    options = RayParams(node_name=name, temp_dir=f"{temporary_directory}/ray", no_monitor=True, **address, **resources)
    with disable_dashboard():
        node = Node(options, head=is_head)
    print("ready", flush=True)
    sys.stdin.read()
    node.kill_all_processes(check_alive=False, wait=True)


@contextmanager
def start_node(name, temporary_directory):
    command = [sys.executable, __file__, "node", name, temporary_directory]
    environment = dict(os.environ)
    if name == "remote":
        command = [*MOUNT_EMPTY_DIRECTORY, Path.cwd(), *command]
        environment["XDG_CACHE_HOME"] = f"{temporary_directory}/cache"
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    with subprocess.Popen(command, env=environment, cwd=temporary_directory, **pipes) as process:
        assert "ready\n" in process.stdout, f"node {name} did not start"
        yield


def main(arguments):
    subprocess.run(["ip", "link", "set", "lo", "up"], check=True)
    os.environ["RAY_AUTH_TOKEN"] = secrets.token_hex(32)
    with ExitStack() as stack:
        temporary_directory = stack.enter_context(tempfile.TemporaryDirectory(prefix="cs", ignore_cleanup_errors=True))
        for name in ("head", "remote"):
            stack.enter_context(start_node(name, temporary_directory))
        return subprocess.call([Path(sys.executable).with_name("search"), *arguments, f"--address=127.0.0.1:{PORT}"])


if __name__ == "__main__":
    if sys.argv[1] == "node":
        run_node(*sys.argv[2:])
    else:
        sys.exit(main(sys.argv[1:]))
