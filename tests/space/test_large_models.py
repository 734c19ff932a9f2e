"""Uneven interleaving, partial recompute, and spaces that have to be narrowed."""

import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

import raytuner
from raytuner.cli import main
from raytuner.model.description import chunk_layers
from raytuner.space import enumeration, space
from tests.frameworks.support import job_for, line, render, values_of

PARTIAL = {"dp_degree": "auto", "use_recompute": "auto", "recompute_layers": "auto"}
LLAMA = {"model_type": "llama", "num_hidden_layers": 32, "hidden_size": 4096, "num_attention_heads": 32}
LLAMA |= {"num_key_value_heads": 8, "intermediate_size": 14336, "vocab_size": 128256, "hidden_act": "silu"}


@given(st.integers(1, 200), st.integers(1, 64))
def test_chunks_hold_every_layer_and_the_ends_hold_the_fewest(layers, chunks):
    counts = chunk_layers(layers, chunks)
    assert (sum(counts), len(counts)) == (layers, chunks) and max(counts) - min(counts) <= 1
    assert counts[-1] == min(counts) and (counts[0] == min(counts) or counts.count(min(counts)) == 1)


@pytest.mark.parametrize(("layers", "pp", "vpp"), [(61, 4, 4), (61, 2, 8), (94, 4, 12), (126, 8, 8), (126, 8, 16)])
@pytest.mark.parametrize("framework", ["megatron", "torchtitan"])
def test_awkward_depths_are_interleaved(framework, layers, pp, vpp):
    keys = {"model": {"num_layers": layers}, "dp_degree": "auto", "pp_degree": pp, "vpp_degree": "auto"}
    command = "python -m torchtitan.train --module m --config c"
    assert vpp in values_of(job_for(framework, command, uneven_pipeline=True, **keys), "vpp_degree")


def test_megatron_gets_the_chunks_in_the_models_order():
    job = job_for("megatron", "python p.py --mtp-num-layers 1", model={"num_layers": 6}, uneven_pipeline=True)
    text = line(render(job, pp_degree=2, vpp_degree=4))
    assert " --pipeline-model-parallel-layout E|t*1|t*1|t*1|t*1|t*1|t*1|mL " in text and "virtual" not in text
    job = job_for("megatron", "python p.py --hybrid-layer-pattern M*M|EM-/*E", model={"num_layers": 6})
    assert " --hybrid-layer-pattern M|*M|EM|-/*E " in line(render(job, pp_degree=2, vpp_degree=2))


def test_megatrons_experts_span_the_tensor_ranks():
    job = job_for("megatron", model={"num_experts": 8}, mp_degree=4, sharding_degree=2, ep_degree="auto")
    assert values_of(job, "ep_degree") == {1, 2, 4, 8}
    commands = [line(render(job, mp_degree=4, sharding_degree=2, ep_degree=ep)) for ep in (2, 8)]
    assert [" --expert-tensor-parallel-size 1 " in each for each in commands] == [False, True]


@pytest.mark.parametrize(("stage", "splits"), [(1, True), (0, False)])
def test_megatron_splits_the_optimizer_over_cp(stage, splits):
    job = job_for("megatron", cp_degree=8, sharding_stage=stage)
    assert ("--use-distributed-optimizer" in render(job, cp_degree=8, sharding_stage=stage).argv) == splits


def test_megatron_offloads_and_stops_offloading():
    job = job_for("megatron", "python p.py --optimizer-cpu-offload", sharding_degree=8, offload="auto")
    assert values_of(job, "offload") == {"none", "optimizer"}
    on, off = (render(job, sharding_degree=8, offload=value).argv for value in ("optimizer", "none"))
    assert {"--optimizer-cpu-offload", "--use-precision-aware-optimizer"} <= {
        *on
    } and "--optimizer-cpu-offload" not in off


def test_recompute_layers_fit_each_pipeline():
    job = job_for("megatron", model={"num_layers": 16}, pp_degree=[1, 4], vpp_degree=[1, 2], **PARTIAL)
    assert values_of(job, "pp_degree", "vpp_degree", "recompute_layers") == {
        *((1, 1, n) for n in (0, 4, 8, 12, 16)),
        *((4, 1, n) for n in (0, 1, 2, 3, 4)),
        *((4, 2, n) for n in (0, 1, 2)),
    }
    part, whole = (line(render(job, pp_degree=4, use_recompute=True, recompute_layers=n)) for n in (3, 4))
    assert " --recompute-method block --recompute-num-layers 3 " in part and " uniform " in whole
    listed = job_for("megatron", pp_degree=2, **PARTIAL | {"recompute_layers": [1, 6, 7]})
    assert values_of(listed, "recompute_layers") == {0, 1, 4}


def test_an_overflow_prunes_only_the_layouts_that_recompute_less():
    search = raytuner.Search(job_for("megatron", search_algo="grid", **PARTIAL))
    search.tell({"dp_degree": 8, "use_recompute": True, "recompute_layers": 4}, "oom")
    assert {c.recompute_layers for c in iter(search.ask, None)} == {6, 8}


def test_a_layout_that_gives_no_number_recomputes_all_its_layers():
    job = job_for("megatron", search_algo="grid", current_layout={"use_recompute": True}, **PARTIAL)
    assert raytuner.Search(job).ask().recompute_layers == 8
    search = raytuner.Search(job)
    search.tell({"dp_degree": 8, "use_recompute": True}, metric=1)
    assert 8 not in {c.recompute_layers for c in iter(search.ask, None)}


def test_a_custom_axis_may_still_be_called_recompute_layers():
    job = job_for(None, "python t.py {recompute_layers}", dp_degree=8, custom_search_dim={"recompute_layers": [0, 99]})
    assert [c.as_dict()["recompute_layers"] for c in raytuner.Search(job).candidates] == [0, 99]


def test_narrowing_leaves_listed_values_alone_and_explains_itself(tmp_path, capsys):
    keys = {"dp_degree": "auto", "sharding_degree": "auto", "cp_degree": "auto", "narrow_auto": True}
    assert values_of(job_for("megatron", **keys), "sharding_degree", "cp_degree") == {(1, 1), (8, 1)}
    assert values_of(job_for("megatron", **keys | {"cp_degree": [1, 2]}), "cp_degree") == {1, 2}
    (tmp_path / "job.json").write_text(job_for("megatron", **keys).model_dump_json(exclude_defaults=True))
    assert main(["plan", str(tmp_path / "job.json"), "--why", "sharding4"]) == 0
    assert "narrow_auto" in capsys.readouterr().out


def test_a_space_past_the_limit_is_narrowed_and_not_refused(monkeypatch):
    job = job_for("megatron", dp_degree="auto", sharding_degree="auto", cp_degree="auto")
    assert len(raytuner.Search(job).candidates) == 10 < enumeration.MAX_CANDIDATES
    monkeypatch.setattr(space, "MAX_CANDIDATES", 9)
    assert len(raytuner.Search(job).candidates) == 2


def test_mp_may_leave_its_node_inside_an_nvlink_domain():
    keys = {"nodes": 4, "gpus_per_node": 4, "dp_degree": "auto", "mp_degree": "auto"}
    assert [max(values_of(job_for("megatron", nvlink_domain=n, **keys), "mp_degree")) for n in (None, 72)] == [4, 16]


@pytest.mark.parametrize(
    ("framework", "gpus", "length", "searched"),
    [
        ("huggingface", 1, 4096, {"offload"}),
        ("megatron", 2, 8192, {"offload"}),
        ("megatron", 4, 32768, {"offload", "recompute_layers"}),
        ("megatron", 8, 16, set()),
    ],
)
def test_init_searches_the_axes_that_save_memory_only_where_it_is_short(tmp_path, framework, gpus, length, searched):
    (tmp_path / "config.json").write_text(json.dumps(LLAMA))
    flags = f"--framework {framework} --gpus-per-node {gpus} --gpu-name H100 --seq-length {length}"
    assert main(["init", "--model", str(tmp_path), *flags.split(), "--out", str(tmp_path / "job.yaml")]) == 0
    job = raytuner.load_job(tmp_path / "job.yaml")
    assert {axis for axis in ("offload", "recompute_layers") if len(values_of(job, axis)) > 1} == searched
    assert job.uneven_pipeline == (framework == "megatron")


def test_a_plan_shows_different_splits_and_no_full_recompute_where_none_is_needed(capsys, monkeypatch):
    monkeypatch.setenv("COLUMNS", "200")
    assert main(["plan", "llama3-70b-64gpu"]) == 0
    header, *rows = capsys.readouterr().out.partition("unmeasured.\n")[2].partition("\n\n")[0].splitlines()
    splits = {tuple(word for word in row.split() if word.startswith(("mp", "pp"))) for row in rows}
    assert "MFU" in header and len(splits) == len(rows) == 8 and "recompute=full" not in rows[0]
