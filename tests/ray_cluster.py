"""A Ray cluster on loopback for tests, with logical GPUs. As a script, it is the process that holds the nodes."""

import json
import os
import signal
import sys
import tempfile
from contextlib import contextmanager
from pathlib import Path
from types import SimpleNamespace


@contextmanager
def running_cluster(*nodes, job_server=False):
    """Each node is a dict of Ray's node options, with `devices` for its CUDA_VISIBLE_DEVICES. The first is the head.

    The variables in a node's `env` also reach the nodes after it.
    """
    from raytuner.node.processes import ProcessSpec, ProcessTree
    from raytuner.tune.private_ray import private_head_environment

    scratch = tempfile.mkdtemp(prefix="rt-", dir="/tmp")
    env = private_head_environment(Path(scratch)) | {"RAY_TMPDIR": scratch}
    orders = json.dumps({"nodes": nodes, "job_server": job_server})
    tree = ProcessTree([ProcessSpec([sys.executable, "-P", __file__, orders], env, scratch)], [scratch])
    try:
        with os.fdopen(tree.output_fds[0]) as output:
            lines = []
            while not (line := output.readline()).startswith("{"):
                lines.append(line)
                assert line, "".join(lines)
            client_env = {name: value for name, value in env.items() if name.startswith("RAY_")}
            yield SimpleNamespace(**json.loads(line), env=client_env, home=Path(scratch))
    finally:
        tree.kill()


def hold(nodes, job_server):
    from ray.cluster_utils import Cluster

    from raytuner.node.node_run import free_ports

    cluster, raylets = Cluster(), []
    (port,) = free_ports(1)
    # The agent's stock port is fixed, and several clusters run at once.
    head = {"include_dashboard": job_server, "dashboard_port": port, "dashboard_agent_listen_port": 0}
    head |= {"no_monitor": True, "include_log_monitor": job_server}
    for index, node in enumerate(nodes):
        os.environ["CUDA_VISIBLE_DEVICES"] = node.pop("devices")
        os.environ["STUB_NODE"] = str(index)
        os.environ |= node.pop("env", {})
        added = cluster.add_node(num_cpus=1, **node, **(head if index == 0 else {}))
        raylets.append(added.all_processes["raylet"][0].process.pid)
    print(json.dumps({"address": cluster.address, "raylets": raylets, "url": f"http://127.0.0.1:{port}"}), flush=True)
    signal.pause()


if __name__ == "__main__":
    hold(**json.loads(sys.argv[1]))
