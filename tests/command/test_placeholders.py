import pytest

from raytuner import Candidate, InputError
from raytuner.build import JobParts
from tests.support import make_job

LAYOUT = Candidate(dp_degree=4, micro_batch_size=2, global_batch_size=64)


def test_arithmetic_is_filled_in_and_its_axes_count_as_passed():
    command = (
        "t --accumulate={gradient_accumulation_steps * dp_degree} {mbs * seq_length / 2} '{\"a\": 1}' {a * b} {1,2}"
    )
    builder = JobParts(make_job({"seq_length": 128}, command=command, trial_args="{trial_steps + 1}")).builder
    assert builder.render(LAYOUT).argv == ["t", "--accumulate=32", "128", '{"a": 1}', "{a * b}", "{1,2}", "21"]
    assert {"dp_degree", "micro_batch_size"} <= builder.passed_names and builder.warnings == []


def test_arithmetic_that_is_not_allowed_is_refused_before_any_trial():
    with pytest.raises(InputError, match=r"placeholder 'dp_degree << 2'.*not allowed"):
        _ = JobParts(make_job(command="t {dp_degree << 2}")).builder


@pytest.mark.parametrize(
    "slip",
    [
        *(
            "{{mp_degree}}",
            "{ mp_degree }",
            "${mp_degree}",
            "$mp_degree",
            "<mp_degree>",
            "{mp_degree",
            "--tp=mp_degree}",
        ),
        *("{MP_DEGREE}", "{mp-degree}", "{tp}", "{2 * mp_degre}"),
    ],
)
def test_a_near_miss_gets_a_warning_with_the_right_name(slip):
    (warning,) = JobParts(make_job(command=["t", slip])).builder.warnings
    assert "mp_degree" in warning.partition("did you mean")[2]


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"command": "t --lr\u00a00.1"}, "no-break space"),
        ({"command": "t \u2013lr 0.1"}, "en dash"),
        ({"env": {"MASTER_PORT": 1234}}, "MASTER_PORT under `env` has no effect"),
        ({"command": "CUDA_VISIBLE_DEVICES=1 t"}, "CUDA_VISIBLE_DEVICES in the command is left out"),
    ],
)
def test_other_slips(keys, message):
    (warning,) = JobParts(make_job(**{"command": "t"} | keys)).builder.warnings
    assert message in warning
