"""All that a release offered keeps working. Never edit a file in data/surface; add one for each release."""

import json
import re
from dataclasses import asdict, replace

import pytest

import raytuner
from raytuner.job.schema import SHIPPED_SCHEMA
from tests import public_surface
from tests.support import DATA, ROOT, make_job

RELEASES = [json.loads(path.read_text()) for path in sorted((DATA / "surface").glob("*.json"))]
each_release = pytest.mark.parametrize("released", RELEASES)


@each_release
def test_every_call_that_was_valid_still_is(released):
    current = public_surface.callables()
    for name, parameters in released["callables"].items():
        assert current[name][: len(parameters)] == parameters, name
        assert all(default != "required" for _, _, default in current[name][len(parameters) :]), name


@each_release
def test_results_keep_their_fields(released):
    for name, current in public_surface.result_fields().items():
        assert current[: len(released["result_fields"][name])] == released["result_fields"][name]


@each_release
def test_every_flag_remains(released):
    current = public_surface.flags()
    for subcommand, flags in released["flags"].items():
        assert flags.items() <= current[subcommand].items()


@each_release
def test_every_job_key_remains_with_its_default(released):
    assert released["job_keys"].items() <= public_surface.job_keys().items()


def test_candidates_and_jobs_remain_plain_values():
    candidate = raytuner.Candidate(2, 1, 4, global_batch_size=8)
    assert asdict(replace(candidate, micro_batch_size=2))["pp_degree"] == 4 and candidate in {replace(candidate)}
    job = make_job(mp_degree={"min": 1, "max": 2})
    assert job == job.model_copy() and (job.mp_degree.min, job.pp_degree) == (1, "auto")


def test_what_installations_and_job_files_point_to_stays_in_place():
    assert re.search(r'^raytuner = "raytuner.cli:main"$', (ROOT / "pyproject.toml").read_text(), re.MULTILINE)
    assert SHIPPED_SCHEMA.is_file() and SHIPPED_SCHEMA.parts[-3:] == ("raytuner", "config", "job.schema.json")
