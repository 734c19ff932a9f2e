"""`offload` is a built-in axis, but jobs that were written earlier may have a custom axis of that name."""

import pytest

import raytuner
from raytuner.build import JobParts
from raytuner.core.candidate import layout_label
from raytuner.results.measurement import Outcome
from raytuner.store.entries import TrialEntry
from tests.support import make_job


@pytest.mark.parametrize(
    "keys",
    [
        {"offload": ["none", "all"]},
        {"custom_search_dim": {"offload": ["none", "cpu"]}},
        {"custom_search_dim": {"offload": [0, 1]}},
    ],
)
def test_each_value_is_passed_shown_told_and_stored(keys):
    job = make_job(command="t {offload}", **keys)
    search, seen = raytuner.Search(job), set()
    builder = JobParts(job).builder
    for layout in search.candidates[::37]:
        value, entry = layout.as_dict()["offload"], TrialEntry(1, "", layout.as_dict(), 1, 1, 1, Outcome("ok"))
        seen |= {value, entry.layout().as_dict()["offload"]}
        assert builder.render(layout).argv == ["t", str(value)]
        assert layout.offload == "none" or f"offload={value}" in layout_label(layout)
        assert search.estimate(layout.as_dict()) == search.estimate(layout)
    assert len(seen) == 2


def test_a_job_cannot_have_both():
    with pytest.raises(raytuner.InputError, match="already in use"):
        make_job(offload="auto", custom_search_dim={"offload": [0, 1]})
