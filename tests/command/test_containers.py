"""Commands that start a container, as they are read, refused and exported."""

import os
import shlex
from pathlib import Path

import pytest

import raytuner
from raytuner import Candidate, InputError
from raytuner.build import JobParts
from raytuner.cli import main
from raytuner.command.wrappers import split_at_container
from raytuner.node.container_launch import ContainerLaunch
from raytuner.node.slurm import current_allocation, host_names
from raytuner.session.best_command import export_command
from raytuner.store.best import write_sbatch
from raytuner.tune.step_meeting import StepMeeting
from tests.support import launchable_builder


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    return tmp_path


def job_for(command, **keys):
    return raytuner.load_job({"command": command, "gpus_per_node": 2, "model_cfg": {"num_layers": 1}} | keys)


@pytest.mark.parametrize(
    "container",
    [
        "docker run -it --rm --gpus all --shm-size 8g -m 64g -v/a:/b -e A=1 -e B --ulimit memlock=-1 img",
        "docker --context gpu container run -dit --name=x -w /b img",
        "/usr/bin/podman run --device nvidia.com/gpu=all --security-opt label=disable --rootfs img",
        "apptainer -q exec --nv -e -B /a,/b:/c --env A=1 --writable-tmpfs img",
        "singularity run --nv -C --pwd /b img",
    ],
)
def test_a_container_ends_at_its_image(container):
    in_front, found, inside = split_at_container(shlex.split(f"A=1 {container} torchrun t.py -v x"))
    assert (in_front, found.image, inside) == (["A=1"], "img", ["torchrun", "t.py", "-v", "x"])
    assert split_at_container([*found.words, "true"])[1] == found


@pytest.mark.parametrize(
    ("command", "way_out"),
    [
        ("docker exec box python t.py", "docker run IMAGE"),
        ("apptainer exec instance://box python t.py", "apptainer exec IMAGE"),
        ("sudo docker run img python t.py", "leave sudo out"),
        ("docker compose run trainer python t.py", "docker run IMAGE COMMAND"),
        ("docker run img --epochs 3", "write that command after the image"),
        ("docker run img bash /opt/train.sh", "set `launcher: per_node`"),
        ("bash -c 'docker run img python t.py'", "--run-script"),
    ],
)
def test_what_cannot_be_placed_or_ended_is_refused(command, way_out):
    with pytest.raises(InputError, match=way_out):
        launchable_builder(job_for(command))


def test_a_containers_options_are_not_taken_for_the_trainers_outputs():
    command = "docker run --workdir /w -e OUTPUT_DIR=/o --entrypoint python img t.py --output_dir out"
    line = " ".join(JobParts(job_for(command)).builder.render(Candidate()).resolve(trial_dir="/t").argv)
    assert "--workdir=/w -e OUTPUT_DIR=/t/OUTPUT_DIR --entrypoint= img python t.py --output_dir /t/output_dir" in line


def test_a_trial_sees_all_gpus_and_the_host_and_the_real_training_keeps_its_container(folder):
    words = shlex.split("""docker run -dit --gpus '"device=2,3"' -p 80:80 --shm-size 1g --name mine img python t.py""")
    trial, final = (ContainerLaunch(words, folder, folder, is_final, False) for is_final in (False, True))
    line = " ".join(trial.argv({"KEY": "secret"}, (), ""))
    assert f"--gpus=all --network=host --ipc=host --rm --stop-timeout=0 --user={os.getuid()}:" in line
    assert not {"-d", "-t", "-p", "mine", "secret"} & {*line.replace("=", " ").split()}
    assert "--rm" not in final.argv({}, (), "") and (trial.ending[1], final.ending[1]) == ("rm", "kill")


def test_the_best_commands_launcher_stands_after_the_image(folder):
    builder = JobParts(job_for("docker run -it --gpus all img python t.py", env={"HF_TOKEN": "x"})).builder
    line = export_command(builder, Candidate(dp_degree=4, nodes=2), folder)["shell_command"]
    assert line.startswith('docker run --gpus=all --network=host --ipc=host img env HF_TOKEN="$HF_TOKEN" torchrun ')


def test_a_config_file_is_found_through_the_containers_mounts(folder):
    (folder / "ds.json").write_text('{"zero_optimization": {"stage": 2}}')
    command = f"docker run -v {folder}:/w img python t.py --deepspeed /w/ds.json"
    job = job_for(command, framework="huggingface")
    assert "ds.json" in launchable_builder(job).render(Candidate(dp_degree=2, global_batch_size=2)).files


def test_a_launch_script_and_an_edited_file_are_found_through_the_containers_mounts(folder):
    (folder / "t.sh").write_text('torchrun t.py "$@"')
    (folder / "c.yaml").write_text("mbs: 1\n")
    command = f"docker run -v {folder}:/w img bash /w/t.sh --config /w/c.yaml"
    for spelling in ("c.yaml", "/w/c.yaml"):
        builder = launchable_builder(job_for(command, config_edits={spelling: {"mbs": "{micro_batch_size}"}}))
        rendered = builder.render(Candidate(dp_degree=2, micro_batch_size=4)).resolve(trial_dir="/t")
        assert (builder.is_per_node, rendered.argv[-1], rendered.files) == (True, "/t/c.yaml", {"c.yaml": "mbs: 4\n"})


def test_mounts_that_cannot_be_rewritten_keep_their_keys_and_become_read_only():
    options = "--volumes-from box:rw --mount src=v,dst=/d,volume-subpath=a --mount type=tmpfs,dst=/t"
    container = split_at_container(f"docker run {options} img true".split())[1].with_other_mounts_read_only()
    assert container.with_mounts(container.mounts).words[2:-1] == [
        "--volumes-from=box:ro",
        "--mount=src=v,dst=/d,volume-subpath=a,readonly",
        "--mount=type=tmpfs,dst=/t",
    ]


def test_under_slurm_a_daemon_gets_only_the_jobs_gpus(folder, monkeypatch):
    monkeypatch.setenv("SLURM_JOB_ID", "7")
    monkeypatch.setattr("raytuner.node.container_launch.installed_uuids", lambda: ["GPU-c", "GPU-d"])
    launch = ContainerLaunch(["docker", "run", "--gpus", "all", "img", "true"], folder, folder, False, False)
    assert '--gpus="device=GPU-c,GPU-d"' in launch.argv({}, (), "")


TRAINING = "torchrun --nproc_per_node 8 t.py --micro_batch_size 1 --global_batch_size 64"
SRUN = "srun -N 2 --container-image nvcr.io#nvidia/pytorch --container-mounts=/data:/data --no-container-mount-home"


@pytest.mark.parametrize("is_script", [False, True])
def test_init_prints_the_line_that_runs_the_search_under_pyxis(folder, capsys, is_script):
    Path("train.sbatch").write_text(f"#!/bin/bash\n#SBATCH --nodes=2\n{SRUN} {TRAINING}\n")
    words = ["--run-script", "--", "sbatch", "train.sbatch"] if is_script else ["--", *f"{SRUN} {TRAINING}".split()]
    assert main(["init", *words]) == 0
    job = raytuner.load_job("job.yaml")
    options = ["--container-image=nvcr.io#nvidia/pytorch", "--no-container-mount-home"]
    options.append(f"--container-mounts=/data:/data,{folder}:{folder}")
    assert ([*job.srun_options], job.nodes, job.command[0]) == (options, 2, "torchrun")
    assert f"srun --ntasks-per-node=1 {shlex.join(options)} raytuner run {folder}/job.yaml" in capsys.readouterr().out
    best = {"nodes": 2, "mesh": {"shape": [16]}, "cwd": "/w", "env_names": [], "shell_command": "true"}
    assert f"{shlex.join(options)} bash -c 'cd /w && " in write_sbatch(folder, best, job.srun_options).read_text()
    assert main(["doctor", "job.yaml", "--cpu", "--nodes", "1", "--gpus-per-node", "1"]) == 1
    assert "running outside it" in capsys.readouterr().out


def test_in_a_container_the_steps_nodes_are_known_without_slurms_commands(monkeypatch):
    assert host_names("a[08-10,3]-x[1-2],b") == (*(f"a{n}-x{x}" for n in ("08", "09", "10", "3") for x in "12"), "b")
    for name, value in {"JOB_ID": "7", "JOB_NODELIST": "h[1-4]", "STEP_NODELIST": "h[1-2]"}.items():
        monkeypatch.setenv(f"SLURM_{name}", value)
    monkeypatch.setenv("PATH", "")
    assert (current_allocation().hosts, current_allocation().is_step) == (("h1", "h2"), True)


def test_inside_apptainer_a_working_srun_still_reaches_all_nodes(monkeypatch):
    for name, value in {"SLURM_JOB_ID": "7", "SLURM_JOB_NODELIST": "h[1-4]", "APPTAINER_CONTAINER": "a.sif"}.items():
        monkeypatch.setenv(name, value)
    monkeypatch.setattr("shutil.which", str)
    assert (len(current_allocation().hosts), current_allocation().is_step) == (4, False)


def test_the_clusters_token_is_its_owners_alone_and_of_one_step(folder, monkeypatch):
    monkeypatch.setenv("SLURM_JOB_ID", "7")
    (first := StepMeeting(folder)).invite(["127.0.0.1:1"], {"RAY_AUTH_TOKEN": "old"})
    assert first.path.stat().st_mode & 0o777 == 0o600
    monkeypatch.setenv("SLURM_RESTART_COUNT", "1")
    requeued = StepMeeting(folder)
    assert requeued.path != first.path
    requeued.call_off()
    StepMeeting(folder).join()
    first.withdraw()
    assert not any("old" in path.read_text() for path in folder.iterdir())
