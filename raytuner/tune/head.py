"""Starts a private Ray head and waits to be killed. Runs as a script, below a guardian."""

import inspect
import signal
import sys
from functools import partialmethod

import ray

READY = "raytuner-head-ready"
_NODE_OPTIONS = {
    # The stock port is fixed. Taking it would break `ray job submit` for a Ray that starts later on this machine.
    "dashboard_agent_listen_port": 0,
    # Nothing here scales or reads workers' logs, and each of the two would take a process.
    "no_monitor": True,
    "include_log_monitor": False,
}


def _set_node_options() -> None:
    """`ray start` has flags for these, but `ray.init` has no arguments."""
    if (parameters := getattr(getattr(ray._private, "parameter", None), "RayParams", None)) is None:
        print("This release of Ray has no RayParams, so its head takes the stock port for its agent.", flush=True)
        return
    known = inspect.signature(parameters).parameters
    options = {name: value for name, value in _NODE_OPTIONS.items() if name in known}
    parameters.__init__ = partialmethod(parameters.__init__, **options)


def main() -> None:
    _set_node_options()
    gpus, temp_dir = int(sys.argv[1]), sys.argv[2]
    context = ray.init(
        address="local",
        # Trials reserve no CPUs; this only sets how many workers start ahead of time.
        num_cpus=3,
        num_gpus=gpus,
        include_dashboard=False,
        log_to_driver=False,
        object_store_memory=1024**3,
        _temp_dir=temp_dir,
    )
    print(READY, context.address_info["gcs_address"], flush=True)
    signal.pause()


if __name__ == "__main__":
    main()
