"""A Ray of the search's own, which contacts no other host and ends with the search."""

import contextlib
import os
import secrets
import site
import sys
import threading
import time
from collections import deque
from collections.abc import Iterator
from pathlib import Path

from raytuner.core.errors import RunError, logger
from raytuner.logs.follower import printable
from raytuner.node.gpus import device_variables, visible_devices
from raytuner.node.isolation import scratch_folder
from raytuner.node.processes import ProcessSpec, ProcessTree, is_readable
from raytuner.tune.connection import connected, environment

_START_LIMIT_S = 180
_TOKEN = secrets.token_hex(32)
_PRIVATE = {
    # Keeps Ray on loopback; otherwise it finds its address by a route to a public DNS server.
    "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",
    "RAY_USAGE_STATS_ENABLED": "0",
    "RAY_USAGE_STATS_REPORT_URL": "disabled",
    "RAY_AUTH_MODE": "token",
    "RAY_AUTH_TOKEN": _TOKEN,
}
NODE_VARIABLES = _PRIVATE | {
    "RAY_worker_niceness": "0",
    # Ray's memory monitor would kill our agent for the trainer's memory, even in the final training.
    "RAY_memory_monitor_refresh_ms": "0",
    # Ray's own limits are too short for a loaded machine, or for packages on a slow network file system.
    "RAY_raylet_start_wait_time_s": str(_START_LIMIT_S),
    "RAY_worker_register_timeout_seconds": str(_START_LIMIT_S),
    "RAY_agent_register_timeout_ms": str(_START_LIMIT_S * 1000),
}

_user_environment: dict[str, str] | None = None


class Service:
    """A command that runs below a guardian for as long as the search does."""

    def __init__(self, name: str, argv: list[str], env: dict[str, str], scratch: str | None = None) -> None:
        self._name, self._tree = (
            name,
            ProcessTree([ProcessSpec(argv, env, str(Path.cwd()))], [scratch] if scratch else []),
        )
        self._last_lines: deque[bytes] = deque(maxlen=30)
        self._reader = threading.Thread(target=self._read, daemon=True)
        self._reader.start()

    @property
    def last_output(self) -> str:
        return b"".join([*self._last_lines]).decode(errors="replace")

    def require_running(self, deadline: float) -> None:
        while not self._tree.guardian_gone and is_readable(self._tree.events_fd, 0):
            self._tree.read_events()
        if self._tree.exit_codes or time.monotonic() > deadline:
            self._reader.join(1)
            raise start_failure(self._name, self.last_output)

    def close(self) -> None:
        self._tree.kill()

    def _read(self) -> None:
        with os.fdopen(self._tree.output_fds[0], "rb") as output:
            for line in output:
                self._last_lines.append(line)


def start_failure(name: str, output: str) -> RunError:
    """`output` may end in a traceback, of which only the error itself is of use."""
    lines = [line for line in output.splitlines() if line[:1].strip() and not line.startswith("Traceback")]
    last_words = f" Its last words: {printable(' '.join(lines[-3:]))[-600:]}" * bool(lines)
    return RunError(
        f"{name} did not start, or took too long. This machine has a load of {os.getloadavg()[0]:.0f} on "
        f"{len(os.sched_getaffinity(0))} cores. Finished trials are kept, so run the same command again.{last_words}"
    )


@contextlib.contextmanager
def _joined(address: str, **options: str) -> Iterator[None]:
    with contextlib.ExitStack() as stack:
        try:
            stack.enter_context(connected(address, **options))
        # Ray raises errors of many kinds here, a bare Exception among them.
        except Exception as error:
            raise start_failure("Ray", str(error)) from None
        yield


def user_environment() -> dict[str, str] | None:
    """Under `local_ray`, the environment as it was before; trainers get this one, not Ray's."""
    return _user_environment


def private_head_environment(home: Path) -> dict[str, str]:
    """For any process that starts a Ray head which must not contact another host."""
    # With this file in HOME, the head does not probe the clouds' metadata addresses.
    (home / "ray_bootstrap_config.yaml").write_text("{}\n")
    inherited = {name: value for name, value in os.environ.items() if name != "RAY_ADDRESS"}
    # Packages installed with --user are found through HOME.
    user_base = {"PYTHONUSERBASE": site.getuserbase()}
    return inherited | NODE_VARIABLES | user_base | {"HOME": str(home)}


@contextlib.contextmanager
def own_cluster(address: str) -> Iterator[None]:
    """Joins a head that this process started on this machine's own address, with `private_head_environment`."""
    joined = _joined(address, _node_ip_address=address.rpartition(":")[0])
    with environment(_PRIVATE), _driver_settings(), joined:
        yield


@contextlib.contextmanager
def local_ray(gpus: int | None = None, devices: list[str] | None = None) -> Iterator[None]:
    """Starts and connects to a Ray on loopback that ends with this block, or with this process.

    It offers the `devices` given, or else `gpus` logical GPUs, or else all that are visible.
    """
    global _user_environment
    scratch = str(scratch_folder())
    devices = devices or ([str(index) for index in range(gpus)] if gpus else visible_devices())
    env = private_head_environment(Path(scratch)) | device_variables(devices)
    script = Path(__file__).with_name("head.py")
    argv = [sys.executable, "-P", str(script), str(len(devices)), scratch]
    head = Service("Ray", argv, env, scratch)
    _user_environment = dict(os.environ)
    try:
        with environment(_PRIVATE), _driver_settings(), _joined(_await_address(head)):
            yield
    finally:
        _user_environment = None
        head.close()


@contextlib.contextmanager
def _driver_settings() -> Iterator[None]:
    """Ray reads its settings once, and may have been imported before we set them."""
    import ray.tune  # noqa: F401  (slow, so it loads while the head starts)

    try:
        from ray._private import ray_constants
        from ray._raylet import AuthenticationTokenLoader  # type: ignore[attr-defined]

        before, forget_token = ray_constants.ENABLE_RAY_CLUSTER, AuthenticationTokenLoader.instance().reset_cache
    except (ImportError, AttributeError) as error:
        logger.warning(
            "this release of Ray lacks a name that raytuner uses (%s); if Ray was imported first, it may not connect",
            error,
        )
        yield
        return
    ray_constants.ENABLE_RAY_CLUSTER = False
    forget_token()
    try:
        yield
    finally:
        ray_constants.ENABLE_RAY_CLUSTER = before
        forget_token()


def _await_address(head: Service) -> str:
    from raytuner.tune.head import READY

    deadline = time.monotonic() + _START_LIMIT_S
    while READY not in (output := head.last_output):
        head.require_running(deadline)
        time.sleep(0.02)
    return output.partition(READY)[2].split()[0]
