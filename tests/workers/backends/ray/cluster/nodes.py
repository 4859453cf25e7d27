"""Looking at a cluster from outside a run."""

import json
import os
import subprocess
import sys
import time
from contextlib import suppress

import psutil
import ray
from ray._private import internal_api

STORE_BYTES = 200_000_000


def add_node(cluster, cpus, resources=None, **options):
    flags = [f"--object-store-memory={STORE_BYTES}", *options.pop("flags", ())]
    return cluster.add(cpus, resources, flags=flags, **options)


def node_id(node):
    return next(each["NodeID"] for each in ray.nodes() if each["NodeName"] == node.name)


def actor_processes(*nodes):
    found = []
    for process in (process for node in nodes for process in node.processes()):
        with suppress(psutil.Error):
            if "".join(process.cmdline()).startswith("ray::Actor"):
                found.append(process)
    return found


def store_statistics():
    """Summed over the nodes."""
    return internal_api.get_memory_info_reply(ray._private.state.state).store_stats


def status(run_dir):
    return json.loads((run_dir / "status.json").read_text())


def eventually(condition, seconds=90):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline, "It never came true."
        time.sleep(0.1)


def run(*command, environment, cwd=None):
    return subprocess.run(
        [sys.executable, "-m", *map(str, command)],
        env=os.environ | environment,
        cwd=cwd,
        capture_output=True,
        text=True,
        timeout=200,
    )
