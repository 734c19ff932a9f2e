"""The output folder leaves the user's files alone, and notices when the user's configuration has changed."""

import pytest

from raytuner.build import JobParts
from raytuner.session.fingerprint import job_fingerprint
from tests.support import make_job


@pytest.mark.parametrize("name", ["best.json", "history.csv", "report.html", "journal.jsonl", "best/model.pt"])
def test_a_file_that_is_not_ours_is_never_replaced(stub, name):
    (mine := stub.out / name).parent.mkdir(parents=True)
    mine.write_text('{"epoch": 3}\n')
    assert "will not replace it" in stub.run(code=2).stderr
    assert mine.read_text() == '{"epoch": 3}\n' and not stub.launches()


@pytest.mark.parametrize(
    ("keys", "is_an_input"),
    [
        ({"command": "train --config cfg.yaml"}, True),
        ({"command": "train --config=cfg.yaml"}, True),
        ({"command": "train", "env": {"CONFIG": "cfg.yaml"}}, True),
        ({"command": "train --output_file cfg.yaml"}, False),
    ],
)
def test_an_edit_to_a_named_config_file_changes_the_fingerprint(tmp_path, monkeypatch, keys, is_an_input):
    def fingerprint(content):
        (tmp_path / "cfg.yaml").write_bytes(content)
        job = make_job(**keys)
        return job_fingerprint(job, JobParts(job).builder)

    monkeypatch.chdir(tmp_path)
    assert (fingerprint(b"length: 4\n") != fingerprint(b"length: 8\n")) is is_an_input
    assert fingerprint(b"length: 4\n") == fingerprint(b"\xef\xbb\xbflength: 4\r\n")
