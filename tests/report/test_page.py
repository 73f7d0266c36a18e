import json
import re
import shutil

import numpy as np
import pytest
from playwright.sync_api import sync_playwright

from moe_ft.report import tables
from moe_ft.report.page import write_report
from tests.conftest import cli

MARKUP = '<img src=x onerror="document.title=1">$\\frac$ [bold]'


@pytest.fixture
def report(finished_run):
    return json.loads((finished_run / "report.json").read_text())


def test_a_large_model_stays_under_3_mb(report, tmp_path):
    rng = np.random.default_rng(0)

    def rates():
        return rng.dirichlet(np.ones(256), 60).tolist()

    report |= {"layers": list(range(60)), "training_hit_rate": rates()}
    report["routing"] = {
        name: {"before": rates(), "after": rates(), "drift": rng.random(60).tolist()} for name in report["routing"]
    }
    report["history"] = [{"step": step, "loss": rng.random()} for step in range(50_000)]
    write_report(report, tmp_path)
    assert (tmp_path / "report.html").stat().st_size < 3e6


def test_in_a_browser_the_page_is_offline_and_text_stays_text(report, tmp_path):
    browser_path = shutil.which("chromium") or shutil.which("google-chrome") or pytest.skip("needs Chromium on PATH")
    report["model"] = report["answers"]["rows"][0]["after"] = MARKUP
    for part in ("original", "routing"):
        report[part][MARKUP] = report[part].pop("code")
    write_report(report, tmp_path)
    with sync_playwright() as playwright:
        page = playwright.chromium.launch(executable_path=browser_path).new_page(
            viewport={"width": 1000, "height": 800}
        )
        requests = []
        page.on("request", lambda request: requests.append(request.url))
        page.goto((tmp_path / "report.html").as_uri())
        text = page.inner_text("body")
        assert text.count(MARKUP) >= 3 and page.title() != "1"
        assert text.index("held-out examples, loss went") < text.index("Loss before")
        assert page.evaluate("document.images.length > 8 && [...document.images].every(image => image.naturalWidth)")
        assert page.evaluate("document.documentElement.scrollWidth <= innerWidth")
    assert [url for url in requests if not url.startswith("data:")] == [(tmp_path / "report.html").as_uri()]


def test_new_experts_traffic_is_shown_for_a_run_and_for_its_export(finished_run, base, data, tmp_path):
    assert cli("export", finished_run, "--to", tmp_path / "export") == 0
    flags = "--eval_data", data, "--eval_tokens 20 --sample_answers 0 --skill_requests 1 --output_dir", tmp_path / "out"
    assert cli("eval --model", tmp_path / "export", "--base", base, *flags) == 0
    for folder in (finished_run, tmp_path / "out"):
        routing = json.loads((folder / "report.json").read_text())["routing"]["prose"]
        firing, picks = np.array(routing["plugin_firing"]), 2 * np.array(routing["after"])[:, 8:]  # top-2 of 8 + 2
        assert firing.any() and (picks.max(1) - 1e-4 <= firing).all() and (firing <= picks.sum(1) + 1e-4).all()
        assert "Tokens that pick a new expert" in (folder / "report.html").read_text()


def test_answers_that_got_worse_come_first_and_heat_maps_are_folded(report, tmp_path):
    report["worse_answers"] = [{"skill": "formats", "request": "Ask", "before": "Right", "after": MARKUP}]
    write_report(report, tmp_path)
    page = (tmp_path / "report.html").read_text()
    assert page.index("Answers that got worse") < page.index("Loss before") and MARKUP not in page
    assert (
        page.index("<details>") < page.index('class="heat"') <= page.rindex('class="heat"') < page.index("</details>")
    )


def test_no_figure_is_split_in_a_narrow_terminal(report, monkeypatch, capsys):
    monkeypatch.setenv("FORCE_COLOR", "1"), monkeypatch.setenv("COLUMNS", "80"), monkeypatch.setenv("TERM", "xterm")
    rows = tables.figure_rows(report)
    tables.print_rows(rows)
    printed = re.sub(r"\x1b\[\d*m", "", capsys.readouterr().out)
    assert max(map(len, printed.splitlines())) <= 80 and all(cell in printed for row in rows for cell in row)
