"""Runs commands in a network namespace with only loopback. The kernel counts each attempt to reach another address."""

import json
import os
import socket
import subprocess
import sys
import time
from contextlib import suppress
from pathlib import Path

import psutil

REPOSITORY_ROOT = Path(__file__).parents[2]
# Packets without a route, and datagrams without a listener, such as those for a name server on loopback.
_COUNTER_NAMES = ("Ip:OutNoRoutes", "Ip6OutNoRoutes", "Udp:NoPorts", "Udp6NoPorts")


def _read_counters():
    counters = {}
    rows = [line.split() for line in Path("/proc/net/snmp").read_text().splitlines()]
    for (protocol, *names), (_, *values) in zip(rows[::2], rows[1::2], strict=True):
        for name, value in zip(names, values, strict=True):
            counters[protocol + name] = int(value)
    with suppress(FileNotFoundError):  # IPv6 may be disabled
        for line in Path("/proc/net/snmp6").read_text().splitlines():
            name, value = line.split()
            counters[name] = int(value)
    return {name: counters.get(name, 0) for name in _COUNTER_NAMES}


def _list_socket_addresses():
    addresses = set()
    for connection in psutil.net_connections():
        for endpoint in (connection.laddr, connection.raddr):
            if endpoint:
                addresses.add(endpoint.ip.removeprefix("::ffff:"))
    return addresses


def _monitor_command(report_path, arguments):
    """Run the command inside the namespace, write its network activity to `report_path`, and return its exit code."""
    # While loopback is down it has no route either, which shows that the counter works.
    with socket.socket() as probe:
        probe.connect_ex(("127.0.0.1", 9))
    assert _read_counters()["Ip:OutNoRoutes"] > 0
    subprocess.run(["ip", "link", "set", "lo", "up"], check=True)
    counters_before = _read_counters()
    addresses = set()
    # The product must set these variables itself.
    environment = {key: value for key, value in os.environ.items() if not key.startswith(("RAY_", "ORT_", "OPENVINO_"))}
    with subprocess.Popen([Path(sys.executable).with_name("search"), *arguments], env=environment) as process:
        while process.poll() is None:
            addresses |= _list_socket_addresses()
            time.sleep(0.5)
    attempts = {
        name: count - counters_before[name] for name, count in _read_counters().items() if count > counters_before[name]
    }
    Path(report_path).write_text(json.dumps({"addresses": sorted(addresses), "attempts": attempts}))
    return process.returncode


def run_in_network_namespace(directory, *arguments, **environment):
    """Run a command in a new network namespace. Return the completed process and its network activity."""
    report_path = directory / "network.json"
    script = f"import sys; from {__name__} import _monitor_command as run; sys.exit(run(sys.argv[1], sys.argv[2:]))"
    command = ["unshare", "-rn", sys.executable, "-c", script, report_path, *map(str, arguments)]
    process = subprocess.run(command, capture_output=True, text=True, cwd=REPOSITORY_ROOT, env=os.environ | environment)
    assert process.returncode == 0, process.stderr
    return process, json.loads(report_path.read_text())


def run_check(directory):
    run_path = directory / "run"
    _, activity = run_in_network_namespace(
        directory, "run", REPOSITORY_ROOT / "studies/offline.yaml", "--out", run_path
    )
    assert activity == {"addresses": ["127.0.0.1"], "attempts": {}}, activity
    _, activity = run_in_network_namespace(directory, "export", run_path, "--to", directory / "out", "--max-drop", 100)
    assert activity == {"addresses": [], "attempts": {}}, activity
    return "the offline study used only 127.0.0.1, and its export opened no socket"
