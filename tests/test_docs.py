"""The manual's links lead somewhere, and its commands and settings are ones that exist."""

import re
import shlex
from pathlib import Path

import pytest
from typer.main import get_command

from stepscope.cli import app
from stepscope.rules import default_rules

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", ROOT / "CONTRIBUTING.md", *sorted((ROOT / "docs").glob("*.md"))]
EVERY_PAGE = pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
FENCED = re.compile(r"^```(\w*)\n(.*?)^```", re.DOTALL | re.MULTILINE)


def text_of(page):
    return page.read_text(encoding="utf-8")


def anchors(page):
    headings = re.findall(r"^#+ (.*)", FENCED.sub("", text_of(page)), re.MULTILINE)
    return {re.sub(r"[^\w\- ]", "", each.lower()).replace(" ", "-") for each in headings}


@EVERY_PAGE
def test_every_link_has_its_file_and_heading(page):
    broken = []
    for link in re.findall(r"\]\((?!https?:)([^)]+)\)", FENCED.sub("", text_of(page))):
        path, _, anchor = link.partition("#")
        target = page.parent / path if path else page
        if not target.exists() or (anchor and anchor not in anchors(target)):
            broken.append(link)
    assert broken == []


def test_the_readme_lists_every_page():
    listed = set(re.findall(r"docs/([\w-]+\.md)", text_of(ROOT / "README.md")))
    assert listed == {page.name for page in PAGES[2:]}


def test_every_default_rule_is_described():
    described = text_of(ROOT / "docs/rules.md") + text_of(ROOT / "docs/speed-rules.md")
    assert [rule.name for rule in default_rules() if f"`{rule.name}`" not in described] == []


def commands():
    for page in PAGES:
        for _, block in FENCED.findall(text_of(page)):
            yield from re.findall(r"^(?:\$ )?stepscope (.*)", block.replace("\\\n", " "), re.M)


@pytest.mark.parametrize("line", [*commands()])
def test_every_command_in_an_example_parses(line):
    name, *arguments = shlex.split(line, comments=True)
    context = get_command(app).commands[name].make_context(name, arguments)
    assert any(context.params.values())
