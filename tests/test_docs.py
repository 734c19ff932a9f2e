"""The manual's commands, snippets and links."""

import os
import re
import runpy
import shlex
import shutil
import subprocess
import sys

import pytest

import raytuner
from raytuner.cli import main
from raytuner.cli.parser import parse_arguments
from raytuner.core.documents import parse_yaml
from raytuner.job.schema import Job
from raytuner.model.keys import ModelKeys
from tests.support import ROOT

PAGES = [*sorted(ROOT.glob("*.md")), *sorted((ROOT / "docs").glob("*.md"))]
# Real trainers run the commands of the quick starts, in tests/frameworks/real and tests/cluster.
OTHER_PAGES = [page for page in PAGES if not page.name.startswith("quick-start")]


def blocks(language, pages=PAGES):
    return [block for page in pages for block in re.findall(rf"```{language}\n(.*?)```", page.read_text(), re.DOTALL)]


EXAMPLE_JOB = parse_yaml(blocks("yaml", [ROOT / "docs/job.md"])[0], "job.md")
SHELL_LINES = [
    line for block in blocks("sh", OTHER_PAGES) for line in block.replace("\\\n", " ").splitlines() if line.strip()
]


@pytest.fixture
def workplace(stub, monkeypatch):
    """The job of docs/job.md, with a stub as its train.py."""
    monkeypatch.chdir(stub.folder)
    (stub.folder / "job.yaml").write_text(blocks("yaml", [ROOT / "docs/job.md"])[0])
    (stub.folder / "train.py").write_text("print('tokens/s: 5')")
    (stub.folder / "train.log").write_text("tokens/s: 5\n")
    return stub


@pytest.mark.parametrize("line", SHELL_LINES)
def test_commands(line, workplace):
    """Those that launch nothing are run. The others' flags and files are checked."""
    words = shlex.split(re.sub(r".*python -m raytuner\.run", "raytuner run", line), comments=True)
    if words[0] == "make":
        subprocess.run(["make", "--dry-run", "-C", ROOT, *words[1:]], check=True, capture_output=True)
    elif words[0] == "python":
        assert (ROOT / words[1]).is_file()
    elif words[0] != "raytuner":
        assert words[0] == "source" or shutil.which(words[0])
    elif words[1] in ("run", "report", "doctor"):
        assert parse_arguments(words[1:]).subcommand == words[1]
    else:
        if words[1] == "init":
            if os.environ.get("HF_HUB_OFFLINE"):
                pytest.skip("fetches one config.json from Hugging Face")
            (workplace.folder / "job.yaml").unlink()
        assert main(words[1:]) == 0


@pytest.mark.parametrize("block", blocks("yaml"), ids=lambda block: block[:30])
def test_job_snippets(block, caplog):
    keys = parse_yaml(block, "snippet")
    if ":" not in keys.get("framework", ""):
        assert raytuner.Search(raytuner.load_job(EXAMPLE_JOB | keys)).candidates
    assert keys.keys() <= Job.model_fields.keys() and "is unknown" not in caplog.text


@pytest.mark.parametrize("block", blocks("python"), ids=lambda block: block[-40:])
def test_python_snippets(block, workplace):
    done = subprocess.run(
        [sys.executable, "-c", block], env=os.environ | workplace.env, capture_output=True, text=True, check=False
    )
    assert done.returncode == 0, done.stderr
    if "TBXLoggerCallback" in block:
        assert len([*workplace.folder.glob("results/tune/*/events.out.tfevents*")]) == 2


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links(page):
    for path, _, anchor in (target.partition("#") for target in re.findall(r"\]\((?!http)([^)]+)\)", page.read_text())):
        target = page.parent / path if path else page
        assert target.exists(), path
        headings = re.findall(r"(?m)^#+ (.*)", target.read_text().lower()) if anchor else []
        assert not anchor or anchor in [re.sub(r"[^\w -]", "", each).replace(" ", "-") for each in headings], anchor


def test_every_key_is_in_the_reference():
    reference = (ROOT / "docs/job.md").read_text()
    assert [key for key in (*Job.model_fields, *ModelKeys.model_fields) if f"`{key}`" not in reference] == ["source"]


def test_the_command_reference_is_that_of_the_parser():
    assert (ROOT / "docs/commands.md").read_text() == runpy.run_path(str(ROOT / "docs/write_commands.py"))["page"]()


def test_every_message_under_troubleshooting_is_one_that_raytuner_prints():
    source = "".join(path.read_text() for path in ROOT.glob("raytuner/**/*.py"))
    # A long message is written in several pieces.
    source = re.sub(r'"\n\s*f?"', "", source)
    cells = re.findall(r"(?m)^\| (`.*?`) \|", (ROOT / "docs/troubleshooting.md").read_text())
    assert [words for cell in cells for words in re.findall("`(.*?)`", cell) if words not in source] == []
