"""Results from other clusters, batches and lengths: reading them, and how far they are trusted."""

import json
import shutil
import statistics

import pytest

import raytuner
from raytuner import InputError, Search
from raytuner.api import engine_of
from raytuner.cli import main
from tests.simulated_cluster import CAPACITY_MIB, SimulatedCluster
from tests.support import DATA, job_keys, make_job

RATE = {"metric_cfg": {"name": "tokens_per_s"}, "gpu_name": "H100", "nodes": 4, "model": {"global_batch_size": 64}}
CLEAN = "dp_degree,mp_degree,micro_batch_size,global_batch_size,status,tokens_per_s,peak_memory_mib\n"
CLEAN += "4,2,2,16,ok,81920,4096\n8,1,2,16,oom,,\n"


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    return tmp_path


def taken(folder, text, encoding="utf-8", **keys):
    (folder / "old.csv").write_text(text, encoding)
    search = Search(make_job(**RATE | keys, earlier_results="old.csv"))
    return [
        (m.layout.num_gpus, m.layout.mp_degree, m.status, m.seconds_per_step, m.gpu_peak_mib)
        for m in engine_of(search).history.from_elsewhere
    ]


@pytest.mark.parametrize(
    ("text", "encoding"),
    [
        (CLEAN, "utf-8"),
        (CLEAN.replace(",", "\t").replace("\n", "\r\n"), "utf-16"),
        (
            "Runs of March\n\nGPUs;TP;MBS;GBS;Result;Metric;Peak memory GiB;Notes\n"
            "8;2;2;16;Done;81920,0;4,0;caf\xe9\n8;1;2;16;CUDA OOM;;;\n",
            "utf-8-sig",
        ),
        ('nodes,tp,mbs,gbs,tokens_per_s,max_mem_usage\n1,2,2,16,"81,920",4096\n,,,,,\n1,1,2,16,OOM,\n', "utf-8"),
    ],
)
def test_a_spreadsheet_as_people_keep_one(folder, text, encoding, caplog):
    assert taken(folder, text, encoding) == [(8, 2, "ok", 0.2, 4096), (8, 1, "oom", None, None)]
    assert "Passed over" not in caplog.text


def test_thousands_in_a_spreadsheet_with_decimal_commas(folder, caplog):
    rows = "dp;gbs;metric;peak_memory_mib\n8;16;16\u202f384,0;4 096\n8;16;16384;4.096\n"
    assert taken(folder, rows) == [(8, 1, "ok", 1, 4096)] and "4.096 could be a decimal or thousands" in caplog.text


def test_each_row_is_converted_from_its_own_context(folder):
    rows = "dp,gbs,seq_len,metric\n8,16,1024,16384\n8,32,1024,16384\n8,16,4096,16384\n16,16,1024,16384\n"
    assert [row[3] for row in taken(folder, rows)] == [1, 2, 4, 1]
    assert [row[3] for row in taken(folder, rows, metric_cfg={"name": "tokens/s/gpu"})] == [1 / 8, 2 / 8, 4 / 8, 1 / 16]


def test_plan_says_what_it_took_and_why_it_passed_the_rest_over(folder, capsys):
    (folder / "job.json").write_text(json.dumps(job_keys(**RATE)))
    (folder / "old.csv").write_text(CLEAN + "4,2,1,16,error,,\n4,2,1,16,ok,fast,\n4,2,3,16,ok,5,\n4,2,1,16,ok,,\n")
    assert main(["plan", "job.json", "--from", "old.csv"]) == 0
    out = capsys.readouterr().out
    assert "Took 2 results from old.csv (8 GPUs with a batch of 16)" in out and "build on the earlier results" in out
    assert all(why in out for why in ("another reason than memory", "line 5", "does not divide", "no metric"))


@pytest.mark.parametrize(
    ("name", "text", "message"),
    [
        ("old.csv", "mp,speed\n2,5\n", "name it 'tokens_per_s' or 'metric'; it has speed"),
        ("old.csv", "mp,tp,metric\n2,2,5\n", "mp_degree appears twice, as mp and tp"),
        ("old.csv", "status,metric\nok,5\n", "no column names an axis"),
        ("old.xlsx", "PK", "save the spreadsheet as CSV"),
        (".", None, "holds no results"),
        ("absent", None, "does not exist"),
    ],
)
def test_a_source_that_cannot_be_used_is_an_error(folder, name, text, message):
    if text:
        (folder / name).write_text(text)
    with pytest.raises(InputError, match=message):
        Search(make_job(**RATE, earlier_results=name))


def test_an_output_folder_serves_a_larger_cluster_but_not_another_model(folder, caplog):
    shutil.copytree(DATA / "formats/folder-1", folder, dirs_exist_ok=True)
    keys = {"nodes": 2, "earlier_results": "out", "tuner_load_path": None}
    assert main(["run", "job.yaml", "--cpu", "--out", "out", "--from", "out"]) == 2
    assert main(["run", "job.yaml", "--cpu", "--out", "out"]) == 0
    history = engine_of(Search(raytuner.load_job("job.yaml", keys))).history
    assert len(history.from_elsewhere) > 10 and not history.measurements and history.trials_left == history.task_limit
    other = engine_of(Search(raytuner.load_job("job.yaml", keys | {"model_cfg.num_layers": 16}))).history
    assert not other.from_elsewhere and "they are of another model" in caplog.text


def test_the_first_format_of_rehearsals_is_read(folder):
    job = raytuner.load_job(
        DATA.parent.parent / "examples/llama/cpu.yaml", {"earlier_results": str(DATA / "formats/rehearsal-1")}
    )
    found = [(m.status, m.gpu_peak_mib, m.metric) for m in engine_of(Search(job)).history.from_elsewhere]
    assert found == [("ok", 17.7, None), ("ok", 18.272, None), ("oom", None, None)]


def test_a_result_from_this_very_cluster_has_to_be_measured_again_to_win(folder):
    (folder / "old.csv").write_text("dp,mbs,metric\n32,2,1e9\n")
    search = Search(make_job(**RATE, earlier_results="old.csv", task_limit=2, search_algo="grid"))
    assert search.best is None and len([*iter(search.ask, None)]) == 2


def test_an_overflow_carries_only_to_a_gpu_that_is_no_larger(folder):
    def chance(gpu):
        (folder / "old.csv").write_text(f"dp,mbs,gbs,status,gpu,metric\n8,2,16,oom,{gpu},\n")
        job = make_job(
            **RATE | {"model": {"hidden_size": 4096, "num_layers": 18, "global_batch_size": 64}},
            earlier_results="old.csv",
        )
        return Search(job).estimate({"dp_degree": 32, "micro_batch_size": 2}).chance_to_fit

    assert chance("H200") < 0.5 < chance("L4")


def test_a_rehearsal_is_believed_even_where_the_formula_is_far_off(folder):
    layout, job = {"dp_degree": 32, "micro_batch_size": 2}, make_job(**RATE)
    before = Search(job).estimate(layout)
    (folder / "rehearsals.csv").write_text("dp_degree,micro_batch_size,peak_memory_mib,status\n32,2,100000,oom\n")
    search = Search(make_job(**RATE, earlier_results="."))
    after = search.estimate(layout)
    assert before.memory_mib < 10_000 and after.memory_mib == pytest.approx(100_000, rel=0.1)
    assert after.chance_to_fit < 0.1 and after.step_time_s == before.step_time_s
    assert engine_of(search).availability.available.all()


def searched(cluster, earlier=(), slowdown=lambda layout: 1):
    """The trials, and the winner's share of the best speed."""
    search, trials = Search(cluster.job()), []
    for layout, status, seconds, memory_mib in earlier:
        search.tell(layout, status, seconds and seconds * slowdown(layout), memory_mib)
    while (candidate := search.ask()) is not None:
        trials.append((candidate, *cluster.run(candidate)))
        search.tell(*trials[-1])
    fastest_s = min(cluster.seconds(c) for c in search.candidates if cluster.memory_mib(c) <= CAPACITY_MIB)
    return (
        trials,
        fastest_s / cluster.seconds(search.best),
        engine_of(search).estimator().speeds.earlier_results_mislead,
    )


def test_smaller_clusters_save_trials_and_misleading_ones_are_noticed():
    cold, warm, misled = [], [], []
    for seed in range(3):
        cluster = SimulatedCluster(seed)
        earlier = searched(cluster)[0]
        cluster.nodes *= 2
        cold.append(searched(cluster))
        warm.append(searched(cluster, earlier))
        misled.append(searched(cluster, earlier, lambda c: c.micro_batch_size / c.mp_degree))

    def mean_trials(searches):
        return statistics.fmean(len(trials) for trials, _, _ in searches)

    print([mean_trials(each) for each in (cold, warm, misled)], [[each[1:] for each in s] for s in (warm, misled)])
    assert mean_trials(warm) < 0.75 * mean_trials(cold)
    assert min(share for _, share, _ in warm + misled) > 0.95
    assert not any(is_noticed for *_, is_noticed in warm) and any(is_noticed for *_, is_noticed in misled)


@pytest.mark.parametrize(("doublings", "ends_sooner"), [(1, True), (3, True), (5, False)])
def test_results_from_a_far_smaller_cluster_do_not_end_a_search_sooner(doublings, ends_sooner):
    search = Search((cluster := SimulatedCluster(0)).job())
    trials = searched(cluster)[0]
    for trial in trials:
        search.tell(*trial)
    speeds = engine_of(search).estimator().speeds
    speeds.learn_earlier(timed := speeds.timed, doublings)
    speeds.learn(timed)
    assert speeds.earlier_results_hold == ends_sooner


def test_headers_as_people_write_them_are_read_and_the_others_are_named(folder, caplog):
    rows = "GPUs,TP size,Pipeline parallel size,MBS,GBS,Slices,tokens_per_s\n8,4,2,1,16,2,81920\n"
    assert taken(folder, rows) == [(8, 4, "ok", 0.2, None)]
    assert "These columns were not read: 'Slices'" in caplog.text
