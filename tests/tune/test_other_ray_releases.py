"""A release of Ray that lacks one of the private names which raytuner uses."""

import pytest
from ray._private import parameter, ray_constants

from raytuner.core.errors import RunError
from raytuner.tune import addressed_start, head, private_ray


def test_the_private_head_starts_without_its_options(monkeypatch, capsys):
    monkeypatch.delattr(parameter, "RayParams")
    head._set_node_options()  # noqa: SLF001
    assert "takes the stock port" in capsys.readouterr().out


def test_under_slurm_the_way_out_is_named(monkeypatch):
    monkeypatch.delattr(ray_constants, "ENABLE_RAY_CLUSTER")
    monkeypatch.setattr(addressed_start.scripts, "start", lambda flags: pytest.fail("Ray was started"))
    with pytest.raises(SystemExit, match="Start Ray yourself, and pass --address"):
        addressed_start.main("127.0.0.1")


def test_a_ray_that_is_too_slow_to_start_gives_a_message(monkeypatch):
    def time_out(**options):
        raise Exception("The current node timed out during startup.")

    monkeypatch.setattr(private_ray, "connected", lambda address, **options: time_out())
    with pytest.raises(RunError, match=r"took too long.*same command again.*timed out during startup"):
        private_ray.own_cluster("127.0.0.1:1").__enter__()
    output = "Traceback (most recent call last):\n  File x, line 1\n    start()\nException: timed out"
    assert str(private_ray.start_failure("Ray", output)).endswith("Its last words: Exception: timed out")
