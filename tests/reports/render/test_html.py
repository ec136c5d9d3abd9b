"""The HTML reports in a real browser, with no network, on a desk's screen and on a phone's."""

import shutil
from pathlib import Path

import pytest
from msgspec.structs import replace

from harness.history.run import read_history
from harness.results.folder import load_results, save_results
from harness.results.metrics import Estimate
from harness.results.run import Command
from harness.results.tuning import Ending, Stage, Trial, Tuning
from reports.document import Code, Document, Table
from reports.formats import RENDERERS
from reports.views.history import history_document
from reports.views.report import run_document
from tests.reports.samples import full_run, repeats, results

SIZED = Path(__file__).parents[2] / "tokendyno" / "calibration-1"
SCREENS = [(1200, "light"), (360, "dark")]
NO_CALLING_HOME = [
    "--disable-background-networking",
    "--disable-component-update",
    "--disable-quic",
    "--disable-sync",
]
LAYOUT_FAULTS = """() => {
    const faults = [], page = document.documentElement;
    if (page.scrollWidth > page.clientWidth) faults.push("the page scrolls sideways");
    for (const figure of document.querySelectorAll("figure")) {
        const shown = [...figure.querySelectorAll("svg")].filter(svg => svg.checkVisibility());
        if (shown.length != 1) faults.push(`${shown.length} pictures of ${figure.ariaLabel}`);
        for (const svg of shown) {
            const frame = svg.getBoundingClientRect();
            if (frame.width < svg.viewBox.baseVal.width) faults.push(`tiny: ${figure.ariaLabel}`);
            for (const text of svg.querySelectorAll("text")) {
                const box = text.getBoundingClientRect();
                if (box.left < frame.left - 4 || box.right > frame.right + 4)
                    faults.push(`cut off: ${text.textContent}`);
            }
        }
    }
    return faults;
}"""


@pytest.fixture(scope="module")
def browser():
    if not (program := shutil.which("chromium") or shutil.which("google-chrome")):
        pytest.skip("needs chromium on PATH")
    from playwright.sync_api import sync_playwright

    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=program, args=NO_CALLING_HOME)


def faults(browser, html, folder):
    file = folder / "page.html"
    file.write_text(html, encoding="utf-8")
    found = []
    with browser.new_page(offline=True) as page:
        page.on("console", lambda message: found.append(message.text))
        page.on("pageerror", lambda error: found.append(error.message))
        page.on("request", lambda sent: sent.url == file.as_uri() or found.append(sent.url))
        page.goto(file.as_uri())
        page.evaluate("document.querySelectorAll('details').forEach(each => each.open = true)")
        for width, scheme in SCREENS:
            page.set_viewport_size({"width": width, "height": 800})
            page.emulate_media(color_scheme=scheme)
            found += page.evaluate(LAYOUT_FAULTS)
    return found


def bench(folder):
    return run_document(full_run(("ref", "llamacpp Q4_K_M+kv-q4_0"), loads=(1, 8)))


def tune(folder):
    flags = ("--max-num-batched-tokens", "16384")
    measured = {"stage": Stage.SEARCH, "ending": Ending.MEASURED}
    trials = (
        Trial(setting=(), engine="ref", value=100, score=100, ended_s=30, **measured),
        Trial(setting=(flags,), engine="ref #1", value=150, score=150, ended_s=60, **measured),
    )
    tuning = Tuning(
        engine="ref",
        flags=flags,
        setting=(flags,),
        command=("tokendyno", "serve", "/models/" + "long" * 30, *flags),
        gain=Estimate(1.5, 1.4, 1.6),
        baseline="ref",
        challenger="ref #1",
        objective="output_tokens_per_s",
        budget_s=90,
        work="abc",
        settings=9,
        trials=trials,
    )
    cells = repeats("ref", 8, [100]) + repeats("ref #1", 8, [150])
    return run_document(results(cells, made_by=Command.TUNE, tuning=(tuning,)))


def size(folder):
    return run_document(load_results(SIZED))


def history(folder):
    for day in range(10, 22):
        run = results(repeats("ref", 8, [(100 if day < 17 else 80) + day % 3]))
        dated = replace(run.environment, started=f"2026-01-{day}T00:00:00+00:00")
        (folder / str(day)).mkdir()
        save_results(folder / str(day), replace(run, environment=dated, tags={"commit": "ab" * 20}))
    return history_document(read_history(folder), folder)


@pytest.mark.parametrize("document", [bench, tune, size, history])
def test_a_report_loads_offline_and_fits_the_screen(browser, document, tmp_path):
    html = RENDERERS["html"](document(tmp_path))
    assert "<figure" in html
    assert faults(browser, html, tmp_path) == []


def test_the_contents_lead_to_each_section_and_a_point_shows_its_value(browser):
    with browser.new_page(offline=True) as page:
        page.set_content(RENDERERS["html"](bench(None)))
        links = page.eval_on_selector_all(
            "nav a", "all => all.map(a => [a.text, document.querySelector(a.hash).textContent])"
        )
        assert links == [[text, text] for text in page.locator("h2").all_inner_texts()]
        page.locator("figure .for-wide use[style*='fill: #2f7de1']").first.hover(force=True)
        tip = page.locator(".tips > :hover").text_content()
        assert tip.startswith("ref: output tok/s 900 ± 22.4")


def test_a_command_is_copied_as_it_was_written(browser):
    command = """tokendyno bench --engine 'a=ref --x-y' --body '{"<b>": "&amp;"}'"""
    with browser.new_page(offline=True) as page:
        page.set_content(
            RENDERERS["html"](Document("", [Code(command), Table(["a"], [[command]])]))
        )
        assert page.inner_text("pre") == page.inner_text("td") == command


@pytest.mark.parametrize(
    ("html", "fault"),
    [
        ('<img src="http://127.0.0.1:9/a.png">', "http://127.0.0.1:9/a.png"),
        ("<script>nothing()</script>", "nothing is not defined"),
        ('<svg><path d="nonsense"/></svg>', "Expected moveto"),
        ('<details><p style="width: 400px">wide</p></details>', "scrolls sideways"),
        ('<figure><svg viewBox="0 0 700 200"></svg></figure>', "tiny"),
        ('<figure><svg viewBox="0 0 99 9"><text x="90">label</text></svg></figure>', "cut off"),
    ],
)
def test_the_check_finds_each_kind_of_fault(browser, html, fault, tmp_path):
    assert fault in " ".join(faults(browser, html, tmp_path))
