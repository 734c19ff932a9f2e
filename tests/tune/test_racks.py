"""Where nodes share NVLink in racks, every trial gets the same kind of place."""

import pytest

from raytuner.core.candidate import Candidate
from raytuner.tune.inventory import GpuNode, racks
from raytuner.tune.site import Placement
from tests.ray_cluster import running_cluster


def nodes_in(letters):
    return [GpuNode(f"{rack}{index}", 4, "GB200", rack=rack.strip("-") or None) for index, rack in enumerate(letters)]


@pytest.mark.parametrize(
    ("cluster", "nodes", "expected"),
    [
        ("abbbab", 4, "bbbb"),
        ("abababc", 4, "aabb"),
        ("aaabbc", 5, "aaabb"),
        ("aab", 1, ""),
        ("aab", 4, ""),
        ("aaaa", 2, ""),
        ("abcd", 2, ""),
        ("----", 2, ""),
    ],
)
def test_a_trial_takes_equal_shares_of_as_few_racks_as_it_can(cluster, nodes, expected):
    options = Placement(racks=racks(nodes_in(cluster))).options(Candidate(dp_degree=4 * nodes, nodes=nodes))
    selectors = [bundle["ray.io/node-id"].removeprefix("in(") for bundle in options.get("bundle_label_selector", ())]
    assert "".join(selector[0] for selector in selectors) == expected


@pytest.mark.slow
def test_on_a_kuberay_cluster_that_may_grow(stub):
    nodes = [{"num_gpus": 1, "devices": "0", "labels": {"ray.io/gpu-domain": rack}} for rack in "abcb"]
    nodes[0]["env"] = {"RAY_NODE_TYPE_NAME": "group", "KUBERAY_GEN_RAY_START_CMD": "ray start --head --no-monitor"}
    with running_cluster(*nodes) as cluster:
        stub.env |= cluster.env | {"RAY_ADDRESS": cluster.address}
        stub.write(nodes=2, gpus_per_node=1, task_limit=3, model_cfg={"num_layers": 1, "global_batch_size": 8})
        stub.run()
        assert {launch["env"]["STUB_NODE"] for launch in stub.launches(rank=None)} == {"1", "3"}
        assert "Waiting for GPUs" in stub.run("--nodes", 8, "--set", "max_wait_time=1", code=1).stdout
