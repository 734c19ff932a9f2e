import pytest

from raytuner import InputError, Search
from tests.support import make_job

HEADER = "mp_degree,pp_degree,dp_degree,micro_batch_size,use_recompute,recompute_granularity\n"


@pytest.fixture
def rows(tmp_path):
    def search(text, **keys):
        (tmp_path / "rows.csv").write_text(text)
        return Search(make_job(configs_csv=str(tmp_path / "rows.csv"), search_algo="customize", **keys))

    return search


def test_rows_run_in_order_without_pruning_or_caps(rows):
    search = rows(HEADER + "16,1,1,1,false,\n16,1,1,2,false,\n2,8,1,1,TRUE,Full\n", nodes=2)
    search.tell(search.ask(), "oom")
    assert [(c.mp_degree, c.micro_batch_size, c.use_recompute) for c in iter(search.ask, None)] == [
        (16, 2, False),
        (2, 1, True),
    ]


@pytest.mark.parametrize(
    ("row", "message"),
    [
        ("2,2,1,1,false,", "line 3: breaks the rule gpu_count"),
        ("8,1,1,3,false,", "line 3: breaks the rule batch"),
        ("8,1,1,x,false,", "line 3: micro_batch_size: expected a whole number"),
        ("8,1,1,,false,", "line 3: micro_batch_size"),
        ("8,1,1,1,maybe,", "line 3: use_recompute: expected true or false"),
    ],
)
def test_a_bad_row_is_reported_with_its_line(rows, row, message):
    with pytest.raises(InputError, match=message):
        rows(f"{HEADER}8,1,1,1,false,\n{row}\n")


def test_rows_that_break_a_lesser_rule_are_reported_too(rows, caplog):
    search = rows(HEADER + "1,8,1,4,false,\n8,1,1,1,false,\n1,8,1,4,false,full\n", constraints="mp < 8")
    assert len(search.candidates) == 1
    assert "line 2: kept as listed, though it breaks the rule pipeline_fill" in caplog.text
    assert "line 3: skipped, as it breaks the rule constraint mp < 8" in caplog.text


def test_custom_axes_take_the_jobs_own_values(rows):
    axes = {"fused": [True, False], "bucket": [0.5, 2], "kernel": ["flash", "plain"]}
    (candidate,) = rows("mp_degree,fused,bucket,kernel\n8,FALSE,2.0,Flash\n", custom_search_dim=axes).candidates
    assert candidate.custom == (("fused", False), ("bucket", 2), ("kernel", "flash"))


def test_the_memory_tool_drops_what_it_finds_too_large(tmp_path):
    tool = tmp_path / "tool.py"
    tool.write_text("import sys; a = sys.argv; print(1024.5 * int(a[a.index('--micro_batch_size') + 1]))")
    keys = {"mp_degree": 8, "use_recompute": False, "memory_estimation_tool": str(tool)}
    for limit in (3000, 3):
        assert [c.micro_batch_size for c in Search(make_job(max_mem_usage=limit, **keys)).candidates] == [1, 2]
    tool.write_text("raise SystemExit('no such model')")
    with pytest.raises(InputError, match="exit code 1: no such model"):
        Search(make_job(max_mem_usage=3000, **keys))


def test_pinned_axes_are_fixed_and_the_rest_are_searched():
    job = make_job(pin={"mp_degree": 4}, pp_degree=None, micro_batch_size=[2])
    assert {(c.mp_degree, c.pp_degree, c.micro_batch_size) for c in Search(job).candidates} == {(4, 1, 2), (4, 2, 2)}
