"""Paddle's modes, flags and files, and saved plans: end to end through Ray, with the stub trainer."""

import json
import shutil

import pytest

from tests.support import ROOT, STUB, read_csv

PADDLE_HISTORY = """\
job_id,mp_degree,sharding_degree,pp_degree,dp_degree,sharding_stage,micro_batch_size,vpp_degree,use_recompute,\
recompute_granularity,acc_steps,global_batch_size,exec_time,tps,max_mem_usage,error_info
1,2,1,1,1,3,1.0,1,,,4,4,7.5,150.0,900,
2,2,1,1,1,3,2.0,1,,,2,4,3.1,,OOM,['Out of memory']
3,1,1,1,2,3,1.0,1,,,4,8,7.5,999.0,900,
"""


def test_the_drop_in_resumes_paddles_history_and_trains_the_winner(stub):
    settings = stub.folder / "settings.json"
    settings.write_text(original := '{"steps": 5}')
    run_cmd = {
        "mp_degree": ["--mp", ""],
        "micro_batch_size": ["--mbs", ""],
        "gradient_accumulation_steps": ["settings.json", "acc"],
        "search_stage": {"steps": ["settings.json", "steps", 3]},
        "run_best_stage": {"steps": ["settings.json", "steps", 1000]},
    }
    stub.write(command=None, gpus_per_node=8, run_cmd=run_cmd)
    stub.script(powers={"mbs": 1})
    (stub.folder / "job_history.csv").write_text(PADDLE_HISTORY)
    words = ["--gpus", "4,5", "--nnodes=1:2", "--log_dir", "log", "--auto_tuner_json", "job.json", STUB, "script.json"]
    result = stub.run(settings, "--cpu", "1", words=words)

    assert "Took 2 results over" in result.stdout and "paddle.distributed.launch --nproc_per_node=2" in result.stdout
    seen = [(launch["flags"]["mbs"], json.loads([*launch["files"].values()][-1])) for launch in stub.launches()]
    assert seen == [("1", {"steps": 3, "acc": 2}), ("2", {"steps": 3, "acc": 1}), ("2", {"steps": 1000, "acc": 1})]
    assert {launch["env"]["CUDA_VISIBLE_DEVICES"] for launch in stub.launches()} == {"4,5"}
    assert settings.read_text() == original
    assert [row["tps"] for row in read_csv(stub.folder / "job_history.csv")] == ["200.0", "150.0", "100.0", ""]
    assert (stub.folder / "job_history_copy.csv").read_text() == PADDLE_HISTORY
    name = "Job3_GBS4_DP2_MP1_PP1_VPP1_Sharding1_Stage1_MBS1_Recompute_None_Granularity_None_AccStep2"
    for path in (f"{name}/workerlog.1", f"settings_{name}.json", "best_cfg/workerlog.0", "job_auto_tuner.log"):
        assert (stub.folder / path).is_file()


def test_etcd_gets_an_explanation(stub):
    result = stub.run(words=["--master", "etcd://127.0.0.1:2379", "--auto_tuner_json", "job.json", STUB], code=2)
    assert "ray start --head" in result.stderr


@pytest.mark.usefixtures("on_shared_ray")
@pytest.mark.slow
def test_gbs_probes_and_then_searches_with_the_batch_found(stub):
    command = [*stub.command, "--pp", "{pp_degree}", "--mbs", "{micro_batch_size}", "--gbs", "{global_batch_size}"]
    stub.write(command=command, mp_degree=1, model_cfg={"num_layers": 4, "global_batch_size": "auto"})
    stub.script({"when": {"mbs": 4}, "fail": "oom"}, powers={"mbs": 1})
    stub.run()
    probes = read_csv(stub.out / "tuner_gbs_history.csv")
    assert [(row["global_batch_size"], row["status"]) for row in probes] == [("2", "ok"), ("4", "ok"), ("8", "oom")]
    assert [row["global_batch_size"] for row in stub.history()] == ["4", "4"]
    assert stub.best()["command"][-4:] == ["--mbs", "2", "--gbs", "4"]
    stub.run()
    assert len(stub.launches()) == 5


@pytest.mark.usefixtures("on_shared_ray")
@pytest.mark.slow
def test_dp_estimation_times_replicas_on_the_gpus_they_need(stub):
    algo = {
        "name": "dp_estimation",
        "estimated_num_gpus": 8,
        "conversion": {"step_time": "step_time", "comm_bw": [100, 25], "model_size_b": 13, "amp": True},
        "sharding_overlap": {"sharding_mp": ["--overlap", "1"]},
    }
    command = [*stub.command, "--mp", "{mp_degree}", "--mbs", "{micro_batch_size}", "--sh", "{sharding_degree}"]
    model = {"num_layers": 4, "global_batch_size": 16, "max_seq_length": 10}
    stub.write(
        command=command,
        search_algo=algo,
        model_cfg=model,
        sharding_degree="auto",
        micro_batch_size=[1, 2],
        run_best=True,
        max_concurrent_trials=1,
    )
    stub.script(
        {"when": {"mbs": 2}, "fail": "oom"}, {"when": {"mp": 2}, "speed": 150}, {"when": {"overlap": 1}, "speed": 110}
    )
    stub.run()
    launches = [
        (launch["env"]["WORLD_SIZE"], launch["env"]["FLAGS_shard_bypass_dygraph_optimizer"])
        for launch in stub.launches()
    ]
    assert launches == [("2", "1"), ("2", "1"), ("1", "1"), ("1", "1"), ("2", "0"), ("2", "0")]
    first, second = read_csv(stub.out / "history_enhanced.csv")
    assert (first["mp_degree"], first["unified_tps"], second["unified_tps"]) == ("1", "1000.0", "750.0")
    assert (first["bw_100_tps"], first["overlap_bw_100_tps"]) == ("71.94245", "79.1367")
    best = stub.best()
    assert (best["candidate"]["estimated_dp_degree"], best["command"][-1], best["nodes"]) == (8, "8", 4)


@pytest.mark.usefixtures("on_shared_ray")
def test_a_saved_plan_is_reused_and_a_history_feeds_customize(stub):
    stub.write(tuner_save_path="plan.json", tuner_load_path="plan.json", tuner_run_mode="tuner_only")
    stub.script(powers={"mbs": 1})
    stub.run()
    assert len(stub.launches()) == 5
    shutil.move(stub.out, stub.folder / "first")

    assert "no trial is needed" in stub.run("--set", "tuner_run_mode=run_only").stdout
    assert [launch["flags"] for launch in stub.launches()[5:]] == [{"mp": "2", "mbs": "4"}]
    assert stub.best()["metric"] == 400

    result = stub.run("--search", "customize", "--set", "configs_csv=first/history.csv", "--set", "gpu_name=Other")
    assert "the GPU model differs (was logical (CPU), is Other)" in result.stderr
    assert [launch["flags"]["mbs"] for launch in stub.launches()[6:]] == ["4", "2", "2", "1", "1"]


@pytest.mark.slow
def test_a_real_paddle_training(stub):
    shutil.copytree(ROOT / "examples/paddle", stub.folder, dirs_exist_ok=True)
    result = stub.run(
        words=["--devices", "0,1", "--cpu", "--auto_tuner_json", "tuner.json", "train.py", "settings.json"]
    )
    assert [row["status"] for row in read_csv(stub.folder / "tuner_history.csv")] == ["ok", "ok"]
    assert "global_step: 30, ranks: 2" in result.stdout
    assert "global_step: 30" in (stub.folder / "best_cfg/workerlog.1").read_text()
