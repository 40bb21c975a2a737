"""The page as a reader meets it, in Chromium."""

import pytest
from support.browser import Browser
from support.histories import event, eventful, write_run

from surefoot.report.history import read_histories
from surefoot.report.page import render

pytestmark = pytest.mark.xdist_group("browser")

TEXT = "</script></svg><img src=x onerror='document.title=1'>\" $\\frac{a$ &amp; <!-- 损失"


@pytest.fixture(scope="module")
def browser(tmp_path_factory):
    browser = Browser(tmp_path_factory.mktemp("profile"))
    yield browser
    browser.close()


@pytest.fixture(scope="module")
def page(tmp_path_factory):
    path = tmp_path_factory.mktemp("runs")
    return page_of(eventful(path / "a"), eventful(path / "b", lr=0.003))


def page_of(*folders):
    page = folders[0].parent / "page.html"
    page.write_bytes(render(read_histories([str(folder) for folder in folders])))
    return page


def rows(browser, table):
    return browser.each(f"{table} tbody tr", "[...e.cells].map(cell => cell.textContent)")


def point_at_step(browser, step, of):
    box, lane = browser.boxes(".wide .plot")[0], browser.boxes(".wide .lane")[-1]
    browser.point_at(lane["left"] + lane["width"] * step / of, box["top"] + 50)
    return browser.each(".readout div")


def assert_quiet(browser, page):
    """Nothing was fetched, refused or thrown."""
    requests = browser.reported("Network.requestWillBeSent")
    assert [request["request"]["url"] for request in requests] == [page.as_uri()]
    assert browser.reported("Log.entryAdded", "Runtime.exceptionThrown") == []


def test_curves_marks_and_tables_say_what_happened(browser, page):
    browser.open(page)
    titles = ["loss", "accuracy", "learning rate", "gradient norm"]
    assert browser.each("figcaption b") == titles
    lane = browser.boxes(".wide .lane")[0]
    wanted = {"checkpoint": [0, 200, 400], "resume": [200], "skip": [650], "rollback": [700]}
    for kind, steps in wanted.items():
        middles = [b["left"] + b["width"] / 2 for b in browser.boxes(f".run-1.mark-{kind} use")]
        found = [(middle - lane["left"]) / lane["width"] * 1000 for middle in middles]
        assert found == pytest.approx(steps, abs=2)
    assert rows(browser, "#lost")[0] == ["a", "1", "1", "1", "1", "330", "about 33.0 s"]
    assert rows(browser, ".differences") == [["optimizer.0.lr", "0.001", "0.003"]]
    assert "100 ms a step · 320 samples/s" in browser.each("#time")[0]
    widths = [box["width"] for box in browser.boxes(".bar i")[:4]]
    assert [width / sum(widths) for width in widths] == pytest.approx([0.25, 0.25, 0.4, 0.1], 0.02)
    assert_quiet(browser, page)


def test_the_pointer_finds_a_spike_and_a_box_hides_a_run(browser, page):
    browser.open(page)
    lines = point_at_step(browser, 334, of=1000)
    assert len(lines) == 4
    assert "to 900 in steps 33" in lines[0]
    browser.ask("document.querySelector('input').click()")
    assert {box["width"] for box in browser.boxes(".run-0")} == {0}
    assert max(box["width"] for box in browser.boxes(".run-1")) > 1000
    assert [line[0] for line in point_at_step(browser, 500, of=1000)] == ["b", "b"]
    assert_quiet(browser, page)


def test_a_phone_needs_no_sideways_scrolling(browser, page):
    browser.open(page, width=380)
    assert browser.ask("document.documentElement.scrollWidth") <= 380


def test_users_text_stays_text(browser, tmp_path):
    name = "<b>$x$ & 'y\""
    config = {TEXT: TEXT, "store": "mock://me:secret@store/x"}
    events = [event(1, "skip", reason=TEXT), event(1, "timing", seconds={TEXT: 1.0})]
    lines = [{"step": 1, TEXT: 1.0}, {"step": 2, TEXT: 2.0}]
    page = page_of(write_run(tmp_path / name, lines, events, settings={"config": config}))
    browser.open(page)
    assert browser.ask("document.title") == f"{name} · surefoot report"
    assert browser.each("h1, figcaption b") == [name, TEXT]
    settings = [[f"config.{TEXT}", TEXT], ["config.store", "mock://me:<redacted>@store/x"]]
    assert rows(browser, "#settings") == settings
    assert rows(browser, "#lost details")[0][3] == f"reason: {TEXT}"
    assert browser.each(".bar i", "e.title")[0].startswith(TEXT)
    assert point_at_step(browser, 2, of=2) == [f"{TEXT}2step 2"]
    assert browser.each("img, script", "e.tagName") == ["SCRIPT"]
    assert_quiet(browser, page)
