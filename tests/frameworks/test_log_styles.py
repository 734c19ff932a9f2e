"""Each trainer's log."""

import time
from dataclasses import replace

import pytest

from raytuner import read_log
from raytuner.cli import main
from raytuner.frameworks import find_framework
from raytuner.logs.follower import LogFollower
from raytuner.logs.formats import LogFormat
from tests.support import DATA


def read(folder, lines, framework, metric=None):
    (folder / "log").write_text("\n".join(lines))
    return read_log(folder / "log", metric, framework=framework)


def trainer_log(warm_up_s, step_s):
    """Steps of 1,000 tokens as the Trainer prints them, with the summary after a slow save."""
    times = [warm_up_s + step * step_s for step in range(21)]
    points = [*((1000 * step, seconds) for step, seconds in enumerate(times, start=1)), (21000, times[-1] + 60)]
    return [
        f"{{'loss': '4.865', 'num_input_tokens_seen': {tokens}, 'train_runtime': '{seconds:.4g}', "
        f"'train_tokens_per_second': '{tokens / seconds:.4g}'}}"
        for tokens, seconds in points
    ]


@pytest.mark.parametrize(
    ("framework", "file", "metric", "memory_mib"),
    [
        ("megatron", "ok_megatron_elapsed_ms", 1875, 53120),
        ("deepspeed", "ok_deepspeed_cache_flushes", 148.75, round(74.9 * 1024)),
        ("torchtitan", "ok_torchtitan_ansi_commas", 12345, round(71.4 * 1024)),
        ("paddlenlp", "ok_paddlenlp_interval", 27.5, None),
        ("huggingface", "ok_hf_trainer_dict", 9216.5, None),
    ],
)
def test_the_framework_knows_the_metric_and_the_memory(framework, file, metric, memory_mib):
    reading = read_log(DATA / "logs" / f"{file}.log", framework=framework)
    assert (reading.metric, reading.peak_memory_mib) == (pytest.approx(metric, rel=1e-4), memory_mib)


@pytest.mark.parametrize(("warm_up_s", "step_s"), [(0.4, 0.031), (30, 1.37), (130, 0.77), (1200, 13.3)])
def test_the_trainers_rate_leaves_out_the_warm_up_despite_four_digits(tmp_path, warm_up_s, step_s):
    lines = trainer_log(warm_up_s, step_s)
    assert read(tmp_path, lines, "huggingface").metric == pytest.approx(1000 / step_s, rel=0.005)
    assert read(tmp_path, lines, "huggingface", "train_steps_per_second").metric == pytest.approx(1 / step_s, rel=0.005)


def test_steps_shorter_than_the_last_digit_still_give_a_rate(tmp_path):
    assert read(tmp_path, trainer_log(130, 0.07), "huggingface").metric == pytest.approx(1000 / 0.07, rel=0.1)


def test_another_metric_is_read_as_it_stands(tmp_path):
    assert read(tmp_path, trainer_log(1, 1), "huggingface", "loss").metric == 4.865


def test_torchtitans_ranks_share_a_log_but_each_step_counts_once(tmp_path):
    lines = [
        f"step: {step:2}  loss: 1.0  memory: {60 + rank:5.2f}GiB(80.00%)  tps: 1,{step:03}"
        for step in range(1, 21)
        for rank in range(4)
    ]
    reading = read(tmp_path, [*lines, "validate step: 21  loss: 1.0  tps: 9,999"], "torchtitan")
    assert (reading.readings, reading.metric, reading.peak_memory_mib) == (20, pytest.approx(1015, abs=1), 63 * 1024)


def test_a_deepspeed_pipeline_has_its_own_line(tmp_path):
    assert read(tmp_path, ["steps: 4 loss: 0.8 iter time (s): 0.036 samples/sec: 110.6"], "deepspeed").metric == 110.6


def test_paddlenlps_two_memory_labels_have_different_units(tmp_path):
    line = "max_memory_reserved: 1.5, gpu_max_memory_reserved: 1536, interval_samples_per_second: 2.5"
    assert read(tmp_path, [line], "paddlenlp").peak_memory_mib == 1536


def test_check_log_takes_a_framework_in_place_of_a_metric(capsys):
    words = ["check-log", str(DATA / "logs/ok_megatron_elapsed_ms.log")]
    assert main(words) == 2 and "needs a name" in capsys.readouterr().err
    assert main([*words, "--framework", "megatron"]) == 0
    assert "metric: 1875.0\nreadings: 24\npeak memory: 53120 MiB" in capsys.readouterr().out


def test_an_old_trainers_lines_are_timed_as_they_arrive_but_not_in_a_file(monkeypatch):
    form = LogFormat("").in_style(find_framework("huggingface").log_style)
    live, from_file = LogFollower(replace(form, is_live=True)), LogFollower(form)
    for step in range(1, 6):
        monkeypatch.setattr(time, "monotonic", lambda step=step: 1000 + step / 2)
        for follower in (live, from_file):
            follower.feed(f"{{'loss': 2.5, 'num_input_tokens_seen': {step * 100}}}\n".encode())
    assert (live.findings().metric.recent, from_file.findings().metric.count) == ((200,) * 4, 0)
