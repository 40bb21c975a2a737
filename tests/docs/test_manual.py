"""The manual's code runs, its links lead somewhere, and the README's examples pass a drill."""

import os
import re
import sys
from pathlib import Path

import pytest
from support.command import spawn
from support.processes import Child

ROOT = Path(__file__).parents[2]
PAGES = [ROOT / "README.md", ROOT / "CHANGELOG.md", *sorted((ROOT / "docs").rglob("*.md"))]


def blocks(page, language):
    return re.findall(f"^```{language}\n(.*?)^```", page.read_text("utf-8"), re.DOTALL | re.M)


def side(diff, sign):
    return "\n".join(line[1:] for line in diff.splitlines() if line[:1] in ("", " ", sign))


def code_of(page):
    """A page's Python, as one program."""
    return "\n".join([side(diff, "+") for diff in blocks(page, "diff")] + blocks(page, "python"))


def run_in(folder, code):
    def work():
        os.chdir(folder)
        exec(compile(code, "manual", "exec"), {"__name__": "manual"})

    return Child(work).wait()


@pytest.mark.parametrize("page", list(filter(code_of, PAGES)), ids=lambda page: page.name)
def test_code_runs(tmp_path, page):
    assert run_in(tmp_path, code_of(page)) == 0


def test_a_plain_loop_changes_by_three_lines(tmp_path):
    (diff,) = blocks(PAGES[0], "diff")
    assert run_in(tmp_path, side(diff, "-")) == 0
    assert sum(line.startswith("+") for line in diff.splitlines()) <= 3


def test_the_readmes_examples_pass_a_drill(tmp_path):
    code = "import sys\n" + code_of(PAGES[0]).replace('"runs/', 'sys.argv[1] + "/')
    (script := tmp_path / "readme.py").write_text(code)
    spawn("drill", "--kills", 2, "--seed", 0, "--", sys.executable, script, "{}").ok()


def anchors(page):
    headings = re.findall(r"^#+ (.*)$", page.read_text("utf-8"), re.M)
    return {re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings}


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    broken = []
    for link in re.findall(r"\]\((?!https?:)([^)\s]+)\)", page.read_text("utf-8")):
        path, _, anchor = link.partition("#")
        target = page.parent / path if path else page
        if not target.exists() or (anchor and anchor not in anchors(target)):
            broken.append(link)
    assert broken == []
