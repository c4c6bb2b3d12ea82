import re
import shlex
from pathlib import Path

import pytest

from refcompiler import cli

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


def test_first_steps_run_as_written(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    lesson = (ROOT / "docs/first-steps.md").read_text().partition("## Compile a model")[2]
    names = {}
    for language, code in re.findall(r"```(\w+)\n(.*?)```", lesson, re.DOTALL):
        if language == "python":
            exec(code, names)
        else:
            for line in code.splitlines():
                assert cli.main(shlex.split(line)[1:]) == 0
    assert {path.name for path in tmp_path.iterdir()} == {"model.pt2", "model.rcm", "model.svg"}


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    broken = []
    for link in re.findall(r"\]\((?!https:)([^)\s]+)\)", page.read_text()):
        name, _, anchor = link.partition("#")
        target = page.parent / name if name else page
        if not target.exists() or (anchor and anchor not in anchors(target)):
            broken.append(link)
    assert not broken


def anchors(page):
    headings = re.findall(r"^#+ (.+)", page.read_text(), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}
