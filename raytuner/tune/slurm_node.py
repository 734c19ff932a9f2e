"""Joins one node of an allocation to the search's Ray: `HEAD_ADDRESS TEMP_DIR LOGICAL_GPUS`."""

import os
import socket
import sys
from pathlib import Path

from raytuner.node.gpus import device_variables, main_devices
from raytuner.node.processes import ProcessSpec, ProcessTree, is_readable
from raytuner.tune.connection import has_head_ended

_PRESTARTED_WORKERS = 2
_HEAD_CHECK_INTERVAL_S = 2


def address_towards(host: str) -> str:
    """This machine's address on the route to another node. No packet is sent."""
    with socket.socket(socket.AF_INET, socket.SOCK_DGRAM) as probe:
        probe.connect((host, 1))
        return str(probe.getsockname()[0])


def ray_start(ip: str, gpus: int, temp_dir: str) -> list[str]:
    """Every port is chosen freely, so that two searches can share a node."""
    options = {"num-gpus": gpus, "num-cpus": _PRESTARTED_WORKERS, "temp-dir": temp_dir}
    options |= dict.fromkeys(("min-worker-port", "max-worker-port", "dashboard-agent-listen-port"), 0)
    options |= {"object-store-memory": 2**28, "include-log-monitor": "false"}
    script = str(Path(__file__).with_name("addressed_start.py"))
    return [sys.executable, "-P", script, ip, "--block", *(f"--{name}={value}" for name, value in options.items())]


def main(address: str, temp_dir: str, logical_gpus: str) -> int:
    host = address.rpartition(":")[0]
    devices = [str(index) for index in range(int(logical_gpus))] or main_devices()
    Path(temp_dir).mkdir(mode=0o700, exist_ok=True)
    if Path(temp_dir).stat().st_uid != os.getuid():
        sys.exit(f"{temp_dir} on {socket.gethostname()} is someone else's")
    argv = [*ray_start(address_towards(host), len(devices), temp_dir), f"--address={address}"]
    env = os.environ | device_variables(devices)
    # Below a guardian, Ray ends with this process however Slurm ends it.
    ray = ProcessTree([ProcessSpec(argv, env, str(Path.cwd()))], [temp_dir])
    (output,) = ray.output_fds
    while not ray.exit_codes and not has_head_ended(address):
        if is_readable(output, _HEAD_CHECK_INTERVAL_S):
            os.write(sys.stdout.fileno(), os.read(output, 1 << 16))
        if is_readable(ray.events_fd, 0):
            ray.read_events()
    ray.kill()
    return ray.exit_codes.get(0, 0)


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
