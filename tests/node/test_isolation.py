"""Whatever a trial does, the user's files stay as they were."""

import os
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

import pytest

import raytuner
from raytuner.build import JobParts
from raytuner.command.rendered import Purpose
from raytuner.core.errors import RunError
from raytuner.node import fence, isolation
from raytuner.node.isolation import available_fence, host_without_fence
from raytuner.preflight import check_isolation
from raytuner.results.measurement import StopReason
from tests.launches import launch
from tests.support import contents, make_job

LARGE = "x" * (2 << 20)
SPEED = "echo tps: 5"


def works_here(kind):
    with tempfile.TemporaryDirectory() as folder:
        return subprocess.run([sys.executable, fence.__file__, kind, folder], capture_output=True).returncode == 0


@pytest.fixture(params=[fence.LANDLOCK, fence.MOUNTS])
def each_fence(request, monkeypatch):
    if not works_here(request.param):
        pytest.skip(f"this kernel has no {request.param}")
    monkeypatch.setattr(isolation, "available_fence", lambda *_: request.param)
    return request.param


@pytest.fixture
def no_fence(monkeypatch):
    monkeypatch.setattr(isolation, "available_fence", lambda *_: None)


@pytest.fixture
def project(tmp_path, monkeypatch):
    """It lies under /tmp, which must not be writable as a whole."""
    files = {"run1/model.txt": "weights", "run1/large.pt": LARGE, "train.log": "old", "../data/text": "data"}
    for name, text in files.items():
        (path := tmp_path / "user/project" / name).parent.mkdir(parents=True, exist_ok=True)
        path.write_text(text)
    (tmp_path / "user/project/latest").symlink_to("run1")
    (tmp_path / "user/project/linked").symlink_to(tmp_path / "user/data")
    monkeypatch.chdir(tmp_path / "user/project")
    monkeypatch.setenv("HOME", str(tmp_path / "home"))
    for name in ("HF_HOME", "XDG_CACHE_HOME", "TORCHINDUCTOR_CACHE_DIR"):
        monkeypatch.delenv(name, raising=False)
    return tmp_path / "user/project"


def run(project, lines, purpose=Purpose.TRIAL, **keys):
    """As a launch script, whose lines no rule about flags can see into."""
    (script := project.parent.parent / "train.sh").write_text(f"set -e\n{lines}\n{SPEED}\n")
    job = make_job(command=["bash", str(script)], gpus_per_node=1, **{"isolation": "auto"} | keys)
    return launch(job, project.parent.parent / "out/trials/one", purpose=purpose)


@pytest.mark.parametrize(
    ("lines", "changed"),
    [
        ("rm -rf run1; test ! -e run1", ("run1",)),
        ("echo new | tee train.log; grep new train.log", ("train.log",)),
        ("echo new >> run1/model.txt", ("run1/model.txt",)),
        ("echo new > latest/model.txt", ("run1/model.txt",)),
        ("echo new > part; mv part run1/large.pt", ("run1/large.pt",)),
        ("mv run1 old; mkdir -p new/deep", ("new", "old", "run1")),
        ("grep data ../data/text linked/text; test -s run1/large.pt; echo x > $(mktemp)", ()),
    ],
)
def test_relative_writes_succeed_and_stay_the_trials_own(project, each_fence, lines, changed):
    before, launched = contents(project.parent), run(project, lines)
    assert (launched.outcome.status, launched.outcome.tried_to_change) == ("ok", changed), launched.output
    assert contents(project.parent) == before
    assert [path.name for path in (project.parent.parent / "out/trials").iterdir()] == ["one"]


@pytest.mark.parametrize(
    ("lines", "path"),
    [
        ("echo new > {project}/train.log", "{project}/train.log"),
        ("rm -r {project}/run1/model.txt", "{project}/run1/model.txt"),
        ("cd {project}; touch new", "new"),
        ("echo new > run1/large.pt", "run1/large.pt"),
        ("echo new > linked/text", "linked/text"),
        ("echo new | tee ../data/text", "../data/text"),
        ("python -c \"open('{project}/../data/new', 'w')\"", "{project}/../data/new"),
    ],
)
def test_any_other_write_is_refused_as_an_error_of_the_job(project, each_fence, lines, path):
    before, outcome = contents(project.parent), run(project, lines.format(project=project)).outcome
    assert (outcome.status, outcome.stopped) == ("error", StopReason.REFUSED_WRITE), outcome
    assert f"add {path.format(project=project)} or its folder to the job's `writable`" in outcome.cause
    assert contents(project.parent) == before


def test_a_refusal_that_the_trainer_survives_changes_nothing(project, each_fence):
    outcome = run(project, f"touch {project}/new || true").outcome
    assert (outcome.status, outcome.metric, outcome.tried_to_change) == ("ok", 5, (f"{project}/new",))


def test_a_later_crash_is_not_blamed_on_a_refusal(project, each_fence):
    outcome = run(project, f"touch {project}/new || true\npython -c 'raise ValueError(7)'").outcome
    assert (outcome.cause, outcome.stopped) == ("ValueError: 7", None)


def test_no_trial_finds_what_another_left_and_all_have_one_working_directory(project, each_fence):
    first, second = (run(project, "test ! -e saved; touch saved; pwd -P") for _ in range(2))
    assert first.outcome.status == "ok" and first.output == second.output


def test_writable_folders_and_caches_are_written_through(project, each_fence, tmp_path):
    caches = ["$HOME/.cache/huggingface/datasets", "$HOME/.triton", "$TORCHINDUCTOR_CACHE_DIR", "$MY_CACHE_DIR"]
    lines = "\n".join(f"echo line >> {folder}/kept" for folder in ("run1", "../data", "new/cache", *caches))
    env = {"MY_CACHE_DIR": str(tmp_path / "mine"), "TORCHINDUCTOR_CACHE_DIR": str(tmp_path / "inductor")}
    for _ in range(2):
        assert run(project, lines, writable=["run1", "../data", "new/cache"], env=env).outcome.status == "ok"
    assert [path.read_text() for path in tmp_path.rglob("kept")] == ["line\nline\n"] * 7
    assert run(project, "mkdir $HOME/.cache/checkpoints").outcome.stopped == StopReason.REFUSED_WRITE


def test_megatrons_index_cache_is_shared(project):
    job = make_job(framework="megatron", command="python p.py --data-path 1 ../data/text", isolation="auto")
    assert any(
        Path(each).resolve().is_relative_to(project.parent / "data/text") for each in JobParts(job).isolation.writable
    )


@pytest.mark.parametrize("name", [".", "..", "/"])
def test_the_working_directory_cannot_be_made_writable(project, name):
    with pytest.raises(raytuner.InputError, match="holds the working directory"):
        run(project, "", writable=[name])


@pytest.mark.parametrize("keys", [{"purpose": Purpose.TRAINING}, {"isolation": None}, {"isolation": "none"}])
def test_the_final_training_and_a_job_without_the_key_are_not_isolated(project, keys):
    run(project, "echo new > train.log", **keys)
    assert (project / "train.log").read_text() == "new\n"


def test_a_rehearsal_is_isolated(project, each_fence):
    run(project, f"rm train.log; rm {project}/train.log", Purpose.REHEARSAL)
    assert (project / "train.log").exists()


def test_a_folder_of_very_many_files_is_read_through_a_link(project, each_fence):
    (project / "shards/train").mkdir(parents=True)
    for number in range(1100):
        (project / f"shards/train/{number}.bin").touch()
        (project / str(number)).mkdir()
    search = "python -c \"import pathlib; print(len([*pathlib.Path('shards').rglob('*.bin')]))\""
    assert run(project, f"test -L shards; touch run1/new; {search}").output == "1100\ntps: 5\n"


def test_caches_that_the_script_names_and_staged_data_are_there(project, each_fence, tmp_path):
    lines = 'export HF_HOME=~/hf\nTRITON_CACHE_DIR="$HF_HOME/../triton"\ntouch $HF_HOME/hub/a $TRITON_CACHE_DIR/a'
    env = {"TMPDIR": str(project.parent / "data"), "TOKEN_CACHE_PATH": "tokens.pt"}
    assert (
        run(project, f"{lines}\ntest -s $TMPDIR/text", env=env | {"TORCHINDUCTOR_CACHE_DIR": "~/ti"}).outcome.status
        == "ok"
    )
    assert len([*tmp_path.glob("home/**/a")]) == 2 and not (project / "tokens.pt").exists()


def test_without_a_fence_auto_warns_and_mirrors_but_required_refuses(project, no_fence, caplog):
    def check(word):
        check_isolation(JobParts(make_job(command="train", isolation=word)), lambda each: [host_without_fence(each)])

    check("auto")
    assert "trials cannot be fenced" in caplog.text
    assert run(project, "rm -r run1").outcome.status == "ok" and (project / "run1/model.txt").exists()
    with pytest.raises(raytuner.InputError, match="isolation is required"):
        check("required")
    with pytest.raises(RunError, match="isolation: required"):
        run(project, "", isolation="required")


@pytest.mark.skipif(os.getuid() != 0 or not shutil.which("setpriv"), reason="the other tests already run without root")
def test_the_fence_needs_no_root(each_fence):
    as_nobody = [
        "setpriv",
        "--reuid=65534",
        "--regid=65534",
        "--clear-groups",
        os.path.realpath(sys.executable),
        "-I",
        "-S",
    ]
    if each_fence == fence.MOUNTS and subprocess.run([*as_nobody[:4], "unshare", "-Urm", "true"]).returncode:
        pytest.skip("this machine gives its users no namespaces")
    with tempfile.TemporaryDirectory() as folder:
        os.chown(folder, 65534, 65534)
        subprocess.run([*as_nobody, shutil.copy(fence.__file__, folder), each_fence, folder], check=True)
        assert (Path(folder) / "allowed/file").exists() and not (Path(folder) / "file").exists()


def test_a_search_says_once_what_trials_tried_and_ends_at_a_refusal(stub):
    if not available_fence():
        pytest.skip("this kernel has no fence")
    (stub.folder / "train.log").write_text("old")
    (stub.folder / "train.sh").write_text('echo "tps: $1" | tee train.log\n[ "$1" = 1 ] || echo new > "$2/train.log"')
    command = f"bash train.sh {{micro_batch_size}} {stub.folder}"
    stub.write(command=command, isolation="required", mp_degree=None, micro_batch_size=[1], remeasure=0)
    assert stub.run().stdout.count("Trials tried to make, change or remove train.log") == 1
    stub.write(command=command, isolation="required", mp_degree=None, micro_batch_size=[1, 2], remeasure=0)
    assert f"add {stub.folder}/train.log or its folder to the job's `writable`" in stub.run(code=2).stderr
    assert (stub.folder / "train.log").read_text() == "old"
    assert "isolation" not in stub.run("--set", "writable=train.log").stderr and stub.best()["metric"] == 2
