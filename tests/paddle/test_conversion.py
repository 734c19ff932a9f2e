import pytest

from raytuner import Candidate
from raytuner.core.cluster import Cluster
from raytuner.paddle.dp_estimation import converted_columns
from raytuner.results.measurement import Kind, Measurement, Outcome, Trial
from raytuner.store.entries import ConversionEntry


@pytest.mark.parametrize(("tokens", "unified", "unified_bw"), [(None, 100.0, 71.94), (2048, 204_800.0, 147_338.13)])
def test_conversion(tokens, unified, unified_bw):
    trial = Trial(Candidate(mp_degree=2, role="replica", estimated_dp_degree=1), None, Cluster(1, 2), Kind.REPLICA)
    replica = Measurement(trial, Outcome("ok", 200.0, step_time_s=2.0), 200.0, None)
    assert converted_columns(ConversionEntry("M", [100.0], 13 * 6, tokens), replica, overlap_gain=1.1) == {
        "unified_M": unified,
        "bw_100_M": 143.88489,
        "unified_bw_100_M": unified_bw,
        "unified_split_bw_100_M": unified,
        "overlap_bw_100_M": 158.27338,
    }
