"""Starts a private Ray head and waits to be killed. Runs as a script, below a guardian."""

import signal
import sys

import ray

READY = "raytuner-head-ready"


def main() -> None:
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
