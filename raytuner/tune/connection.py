"""Connects this process to a running Ray, and notices when its head ends, which Ray itself takes a minute to do."""

import contextlib
import logging
import os
import signal
import socket
import sys
import threading
from collections.abc import Callable, Iterator, Mapping

from raytuner.core.errors import InputError, logger
from raytuner.node.gpus import ray_device_list

_HEAD_CHECK_INTERVAL_S = 1


@contextlib.contextmanager
def environment(variables: Mapping[str, str]) -> Iterator[None]:
    before = {name: os.environ.get(name) for name in variables}
    os.environ.update(variables)
    try:
        yield
    finally:
        for name, value in before.items():
            if value is None:
                os.environ.pop(name, None)
            else:
                os.environ[name] = value


def require_listener(address: str, timeout_s: float) -> None:
    """Raises OSError unless something accepts a connection at HOST:PORT."""
    host, _, port = address.rpartition(":")
    socket.create_connection((host.strip("[]"), int(port)), timeout=timeout_s).close()


@contextlib.contextmanager
def attached_ray(address: str) -> Iterator[None]:
    if "://" in address:
        raise InputError(
            f"{address} is not the address of a Ray head. Give HOST:PORT as `ray start` printed it, on a node of "
            "the cluster; from outside, use `ray job submit -- python -m raytuner.run ...`"
        )
    try:
        # Ray itself would keep trying for many minutes.
        if address != "auto":
            require_listener(address, timeout_s=10)
    except (OSError, ValueError, OverflowError) as error:
        raise InputError(f"no Ray head answers at {address} ({error}); check --address or RAY_ADDRESS") from None
    from ray.exceptions import RayError

    with contextlib.ExitStack() as stack:
        try:
            stack.enter_context(connected(address))
        except (ConnectionError, RuntimeError, RayError) as error:
            raise InputError(f"cannot join the Ray cluster at {address}: {error}") from None
        yield


@contextlib.contextmanager
def connected(address: str, **options: str) -> Iterator[None]:
    import ray

    on_terminate = signal.getsignal(signal.SIGTERM)
    # Even without log_to_driver, Ray prints pages about each lost worker. We report the loss ourselves.
    ray._private.worker._worker_logs_enabled = False
    try:
        with environment(ray_device_list()):
            ray.init(address=address, log_to_driver=False, logging_level=logging.CRITICAL, **options)
        # Ray installs a handler of its own.
        if threading.current_thread() is threading.main_thread():
            signal.signal(signal.SIGTERM, on_terminate)
        yield
    finally:
        ray.shutdown()
        ray._private.worker._worker_logs_enabled = True


@contextlib.contextmanager
def watching(watch: Callable[[threading.Event], None]) -> Iterator[None]:
    """`watch` is given an event that is set when the block ends, and should then return."""
    has_ended = threading.Event()
    threading.Thread(target=watch, args=(has_ended,), daemon=True).start()
    try:
        yield
    finally:
        has_ended.set()


def has_head_ended(address: str) -> bool:
    """A link that is merely down gives no refusal. Ray has its own limit for that."""
    try:
        require_listener(address, timeout_s=2)
    except OSError as error:
        return isinstance(error, ConnectionRefusedError)
    return False


@contextlib.contextmanager
def watching_the_head(is_ours: bool) -> Iterator[None]:
    """Without its head, Ray blocks for a minute and then ends this process with no word of what to do."""
    import ray

    address = ray.get_runtime_context().gcs_address

    def watch(has_ended: threading.Event) -> None:
        while not has_ended.wait(_HEAD_CHECK_INTERVAL_S):
            if has_head_ended(address) and not has_ended.is_set():
                logger.warning(
                    "Ray's head at %s has ended. Finished trials are kept, and the same command resumes", address
                )
                if is_ours:
                    # No call into Ray would return. The guardians end all else, and the live display hid the cursor.
                    print("\x1b[?25h" * sys.stdout.isatty(), end="", flush=True)
                    os._exit(1)
                return

    with watching(watch):
        yield
