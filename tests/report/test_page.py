"""report.html in a real Chromium."""

import os
import shutil

import pytest
from playwright.sync_api import sync_playwright

from raytuner.cli import main
from raytuner.report.insights import explanation
from raytuner.results.measurement import Ending, EndReason, Outcome
from tests.support import make_job, stored_queue

HOSTILE = '</script><img src=x onerror="window.hacked=1"><b>$rows</b>'
CHROMIUM = shutil.which("chromium") or shutil.which("chromium-browser")
QUIET = ["--disable-background-networking", "--disable-component-update", "--disable-sync", "--disable-quic"]
QUIET += ["--no-first-run", "--host-resolver-rules=MAP * ~NOTFOUND"]


def answer(c):
    if c.micro_batch_size == 4:
        return Outcome("oom", cause="CUDA out of memory", exhausted="gpu", duration_s=5)
    if c.custom[0][1] == HOSTILE and c.micro_batch_size == 1:
        return Outcome("error", cause=HOSTILE, log="workerlog.0", duration_s=5)
    speed = 500.0 * c.micro_batch_size + 100 * (c.custom[0][1] == HOSTILE)
    return Outcome("ok", speed, peak_memory_mib=speed * 50, memory_source="nvml", duration_s=20)


@pytest.fixture
def report(tmp_path):
    keys = {"mp_degree": 8, "use_recompute": False, "custom_search_dim": {"kernel": ["plain", HOSTILE]}}
    job = make_job(search_algo="grid", current_layout={"mp_degree": 8}, gpu_name="H100", gpu_memory_gib=80, **keys)
    queue, journal = stored_queue(job, tmp_path)
    while attempt := queue.next_attempt():
        queue.complete(attempt, answer(attempt.trial.layout))
    best = {"shell_command": f"train {HOSTILE}", "changes": {"remove": ["--old"], "add": [HOSTILE], "files": {}}}
    best["observed"] = {"step_time_s": 2.0, "data_wait_share": 0.1}
    journal.end_run(Ending(EndReason.EXHAUSTED, "done"), best, explanation(queue.engine))
    assert main(["report", str(tmp_path)]) == 0
    return tmp_path / "report.html"


@pytest.mark.skipif(not CHROMIUM and not os.environ.get("CI"), reason="needs chromium on PATH")
def test_the_page_draws_sorts_and_keeps_text_as_text(report):
    with sync_playwright() as playwright, playwright.chromium.launch(executable_path=CHROMIUM, args=QUIET) as browser:
        page, problems, requests = browser.new_page(), [], []
        page.on("pageerror", lambda error: problems.append(error))
        page.on("request", lambda request: requests.append(request.url))
        page.goto(report.as_uri())
        assert page.inner_text("#winner") == f"mp8 mbs2 kernel={HOSTILE}"
        assert page.inner_text("#command") == f"train {HOSTILE}"
        assert "+10.0%" in page.inner_text("dl") and "+120.0%" in page.inner_text("dl")
        assert page.locator("figure h3").all_inner_texts()[-2:] == ["micro_batch_size", "kernel"]
        assert page.locator("figure svg a").count() > 20 and report.stat().st_size < 1_500_000
        assert "over your current layout (mp8 mbs1 kernel=plain): +120.0%" in page.inner_text("#gain")
        assert page.inner_text("#diff") == f"- --old\n+ {HOSTILE}"
        assert page.locator("#overview figure").count() == 4
        insights = page.inner_text("#insights")
        assert all(
            text in insights for text in (f"kernel={HOSTILE}", "step time goes", "compute", "activations", "ruled out")
        )
        assert "estimated step" in insights and "observed step" in insights
        assert "failed" in page.text_content("#overview svg")
        page.set_viewport_size({"width": 375, "height": 700})
        page.wait_for_function("document.documentElement.scrollWidth <= 375")
        assert HOSTILE in page.inner_text("#trials") and HOSTILE[:18] in page.text_content("#axes")

        def column():
            return page.locator("#trials tbody td:nth-child(4)").all_inner_texts()

        assert column()[:3] == ["1,100", "1,000", "500"]
        page.click("#trials th:nth-child(4)")
        assert column()[:4] == ["500", "1,000", "1,100", ""]
        assert page.evaluate("window.hacked") is None and not page.locator("img").count()
        assert not problems and requests == [report.as_uri()]


def test_a_folder_without_a_search(tmp_path, capsys):
    assert main(["report", str(tmp_path)]) == 2
    assert "holds no search" in capsys.readouterr().err
