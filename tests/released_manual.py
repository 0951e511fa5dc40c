"""The last release's manual runs on today's source. The session `released` runs this file.

It sets BNNCORE_RELEASE to a folder with that release's README.md, docs and examples.
"""

import os
import re
from pathlib import Path
from typing import NamedTuple

import pytest
from test_docs import run

ROOT, RELEASE = Path(__file__).parents[1], Path(os.environ["BNNCORE_RELEASE"])
PAGES = ["README.md", *sorted(f"docs/{page.name}" for page in RELEASE.glob("docs/*.md"))]


class Break(NamedTuple):
    """On this `page`, users must write `new` for `old`. CHANGELOG.md says so in these `words`."""

    page: str
    old: str
    new: str
    words: str


BREAKS: list[Break] = []


def blocks(path):
    text = path.read_text() if path.exists() else ""
    return re.findall(r"^```(python|sh)\n(.*?)^```", text, re.M | re.S)


def program(root, page):
    """A page's blocks, each with the scripts that it runs."""

    def scripts(code):
        names = re.findall(r"examples/\S+\.py", code)
        return [path.read_text() for name in names for path in root.glob(name)]

    return [(language, code, scripts(code)) for language, code in blocks(root / page)]


def is_in_todays_manual(page):
    """A block may need those before it, so one of today's pages must have them all, in order."""
    released = program(RELEASE, page)
    pages = (iter(program(ROOT, own)) for own in ["README.md", *ROOT.glob("docs/*.md")])
    return any(all(block in today for block in released) for today in pages)


def follow(page, breaks, folder):
    (folder / "examples").symlink_to(RELEASE / "examples")
    namespace = {"__name__": "page"}
    for number, (language, code) in enumerate(blocks(RELEASE / page), 1):
        for step in breaks:
            code = code.replace(step.old, step.new) if step.page == page else code
        if language == "python":
            exec(compile(code, f"block {number} of the released {page}", "exec"), namespace)
            continue
        for line in code.splitlines():
            if not line.startswith("python run.py"):  # these are for a checkout
                run(line, folder)


@pytest.mark.parametrize("page", PAGES)
def test_a_released_page_runs_after_its_upgrade_steps(page, tmp_path, monkeypatch):
    if is_in_todays_manual(page):
        pytest.skip("today's page has the same code, which the session tests runs")
    monkeypatch.chdir(tmp_path)
    follow(page, BREAKS, tmp_path)


@pytest.mark.parametrize("step", BREAKS, ids=lambda step: step.page)
def test_a_break_is_real_and_is_in_the_changelog(step, tmp_path, monkeypatch):
    assert step.words in " ".join((ROOT / "CHANGELOG.md").read_text().split())
    assert any(step.old in code for _, code in blocks(RELEASE / step.page))
    monkeypatch.chdir(tmp_path)
    with pytest.raises(Exception):  # noqa: B017 - the test above shows that the step cures it
        follow(step.page, [other for other in BREAKS if other != step], tmp_path)


def test_the_release_has_code_to_run():
    assert blocks(RELEASE / "README.md") and any(blocks(RELEASE / page) for page in PAGES[1:])
