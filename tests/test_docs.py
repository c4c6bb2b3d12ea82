import re
import shlex
from pathlib import Path

import pytest

from refcompiler import cli

ROOT = Path(__file__).parents[1]
PAGES = [*sorted(ROOT.glob("*.md")), *sorted((ROOT / "docs").glob("*.md"))]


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


def test_the_readmes_first_example_runs(capsys):
    exec(re.search(r"```python\n(.*?)```", (ROOT / "README.md").read_text(), re.DOTALL)[1], {})
    assert "3 of 3 ops run in 1 TensorRT segment" in capsys.readouterr().out


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_paths_that_are_named_exist(page):
    named = re.findall(r"`((?:[\w-]+/)+[\w-]*(?:\.py|\.txt)?)`", page.read_text())
    paths = [name for name in named if name.endswith(("/", ".py", ".txt"))]
    homes = [ROOT / home for home in ("", "refcompiler", "refcompiler/testing", "conformance")]
    assert [name for name in paths if not any((home / name).exists() for home in homes)] == []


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
