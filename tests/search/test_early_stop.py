import pytest

from raytuner.search.early_stop import is_clearly_worse, is_steady

WARM = [1.0, 20, 50, 80, 95, 99, 100, 100, 100]


@pytest.mark.parametrize(
    ("readings", "steady"),
    [
        (WARM + [100, 100.5] * 3, True),
        (WARM + [100] * 5, False),
        (WARM + [90, 110] * 3, False),
        (WARM + [100, 100.5, 101, 101.5, 102, 102.5], False),
    ],
    ids=["flat", "too few", "noisy", "rising"],
)
def test_steady(readings, steady):
    assert is_steady(len(readings), readings) is steady


@pytest.mark.parametrize(
    ("readings", "best", "maximize", "worse"),
    [
        (WARM + [100] * 3, 130, True, True),
        (WARM + [100] * 3, 105, True, False),
        (WARM + [100] * 3, 80, False, True),
        (WARM + [100] * 3, 130, False, False),
        ([10.0] * 9, 130, True, False),
        (WARM + [100, 103, 106], 130, True, False),
    ],
    ids=["slow", "close", "slow step", "fast step", "still compiling", "still rising"],
)
def test_clearly_worse(readings, best, maximize, worse):
    assert is_clearly_worse(len(readings), readings, best, maximize) is worse
