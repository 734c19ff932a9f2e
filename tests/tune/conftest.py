import pytest

from tests.ray_cluster import running_cluster


@pytest.fixture(scope="session")
def shared_ray():
    with running_cluster({"num_gpus": 2, "devices": "0,1"}) as cluster:
        yield cluster


@pytest.fixture
def on_shared_ray(stub, shared_ray):
    """Halves the cost of a run, for tests in which it makes no difference who started Ray."""
    stub.env |= shared_ray.env | {"RAY_ADDRESS": shared_ray.address}
