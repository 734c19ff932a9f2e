import pytest

from raytuner import Candidate
from raytuner.build import JobParts
from raytuner.preflight import warn_of_command
from raytuner.session.best_command import export_command
from raytuner.store.best import rank_mesh
from tests.support import make_job

LAYOUT = Candidate(mp_degree=2, dp_degree=4, micro_batch_size=2, global_batch_size=16, nodes=2)


def test_placeholders_are_filled_and_other_braces_stay():
    command = ["t", "{mp_degree}x{gradient_accumulation_steps}", '{"a": {nodes}}', "{other}", "${nodes}", "{node_rank}"]
    rendered = (
        JobParts(make_job(command=command, env={"G": "{gpus_per_node}"})).builder.render(LAYOUT).resolve(node_rank=1)
    )
    assert rendered.argv == ["t", "2x2", '{"a": 2}', "{other}", "${nodes}", "1"]
    assert rendered.env == {"G": "4"}


def test_a_misspelled_placeholder_gets_a_warning():
    assert "did you mean 'micro_batch_size'" in JobParts(make_job(command="t {micro_batch}")).builder.warnings[0]


@pytest.mark.parametrize(
    ("keys", "per_node"),
    [
        ({"command": "python t.py"}, False),
        ({"command": "/opt/bin/torchrun t.py"}, True),
        ({"command": "python -m torch.distributed.run t.py"}, True),
        ({"command": "bash t.sh", "launcher": "per_node"}, True),
    ],
)
def test_known_launchers_run_once_per_node(keys, per_node):
    assert JobParts(make_job(**keys)).builder.is_per_node is per_node


def test_the_exported_line_can_be_pasted_on_every_node(tmp_path):
    builder = JobParts(
        make_job(command=["torchrun", "--nproc_per_node", "4", "t.py", "a b", "{master_addr}:1"])
    ).builder
    assert export_command(builder, LAYOUT, tmp_path)["shell_command"] == (
        'torchrun --nnodes=2 --master-addr="$MASTER_ADDR" --master-port="$MASTER_PORT" --node-rank="$NODE_RANK" '
        "--nproc_per_node 4 t.py 'a b' \"$MASTER_ADDR\":1"
    )


def test_tensor_parallel_ranks_are_neighbours():
    mesh = rank_mesh(LAYOUT)
    assert mesh["shape"] == [1, 4, 1, 2] and mesh["ranks"][0][1] == [[2, 3]]


def test_the_exported_line_has_the_layouts_variables_and_not_the_users(tmp_path):
    best = export_command(
        JobParts(make_job(command="t", env={"MBS": "{micro_batch_size}", "KEY": "k"})).builder, LAYOUT, tmp_path
    )
    assert best["shell_command"].startswith("MBS=2 torchrun") and best["env_names"] == ["KEY"]


@pytest.mark.parametrize(
    ("is_there", "is_local", "warns"), [(False, True, True), (True, True, False), (False, False, False)]
)
def test_a_missing_script_is_said_before_the_first_trial(tmp_path, caplog, is_there, is_local, warns):
    (tmp_path / ("train.py" if is_there else "other.py")).touch()
    job = make_job(command="torchrun train.py", cwd=str(tmp_path))
    warn_of_command(JobParts(job).builder, on_cpu=False, is_local=is_local)
    assert ("train.py is not in" in caplog.text) == warns
