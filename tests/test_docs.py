"""The manual's examples run, its command lines parse, and its links lead somewhere.

A page's Python blocks run in order, in an empty folder, and start with the names of `given`. A block that
follows `<!-- not run: WHY -->` is only compiled.
"""

import re
import shlex
import tomllib
from itertools import pairwise
from pathlib import Path
from unittest import mock

import pytest
import torch
import typer
from markdown_it import MarkdownIt
from torch import nn

import skipscope
from benchmarks.__main__ import with_output
from benchmarks.headlines import TABLE, headlines
from skipscope.cli.app import build
from skipscope.data import load_data, sample_batch
from skipscope.models.registry import FAMILIES
from skipscope.theory.registry import RULES

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", ROOT / "CHANGELOG.md", *sorted(ROOT.glob("docs/*.md"))]
COMMAND_LINE = re.compile(r"(?:^|^\$ |-m )skipscope (.+)")

each_page = pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)


def tokens(page):
    return MarkdownIt("commonmark").enable("table").parse(page.read_text(encoding="utf-8"))


def inline(page, *kinds):
    return [child for token in tokens(page) for child in token.children or () if child.type in kinds]


@pytest.fixture
def given(tmp_path, monkeypatch):
    """What examples take for granted. The rules and families that they register are removed afterwards."""
    monkeypatch.chdir(tmp_path)
    sample, families = sample_batch(load_data("digits")), list(FAMILIES)
    with mock.patch.dict(RULES):
        yield {
            "torch": torch,
            "skipscope": skipscope,
            "model": skipscope.create_model("cifar-resnet8", in_channels=1, width=4),
            "Net": lambda: nn.Sequential(nn.Flatten(), nn.Linear(64, 16), nn.ReLU(), nn.Linear(16, 10)),
            "inputs": sample.inputs,
            "labels": sample.labels,
        }
    FAMILIES[:] = families


@each_page
def test_the_python_examples_run(page, given):
    for before, block in pairwise(tokens(page)):
        if block.type == "fence" and block.info == "python":
            code = compile("\n" * (block.map[0] + 1) + block.content, str(page), "exec")
            if not before.content.startswith("<!-- not run:"):
                exec(code, given)


def innermost(words):
    """The command that the first words name, and the other words."""
    command = typer.main.get_command(build())
    while words and words[0] in getattr(command, "commands", ()):
        command, words = command.commands[words[0]], words[1:]
    return command, words


@each_page
def test_the_command_lines_parse(page):
    blocks = [token.content for token in tokens(page) if token.type == "fence" and token.info != "python"]
    for line in "".join(blocks).replace("\\\n", " ").splitlines():
        if found := COMMAND_LINE.search(line):
            command, words = innermost(shlex.split(found[1], comments=True))
            assert not hasattr(command, "commands"), f"No such command: {line}"
            command.make_context(command.name, words)


@each_page
def test_commands_in_the_text_have_their_flags(page):
    """These may be outlines, with capitals for what the reader fills in."""
    for span in inline(page, "code_inline"):
        if found := COMMAND_LINE.search(span.content):
            command, words = innermost(found[1].split())
            flags = {"--help"}.union(*(each.opts + each.secondary_opts for each in command.params))
            assert {word for word in words if word.startswith("--")} <= flags, span.content
            if words and hasattr(command, "commands"):
                assert words[0] in flags or words[0].isupper(), span.content


def anchors(page):
    headings = [text.content for opening, text in pairwise(tokens(page)) if opening.type == "heading_open"]
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


@pytest.mark.parametrize(
    "page", [*PAGES, *sorted(ROOT.glob("docs/findings/*.md"))], ids=lambda page: page.name
)
def test_the_links_resolve(page):
    for link in inline(page, "link_open", "image"):
        address = link.attrs.get("href") or link.attrs["src"]
        if "://" not in address:
            file, _, anchor = address.partition("#")
            target = page.parent / file if file else page
            assert target.exists(), address
            assert not anchor or anchor in anchors(target), address


def test_the_architecture_page_has_the_levels_that_the_linter_holds():
    page = (ROOT / "docs" / "architecture.md").read_text(encoding="utf-8")
    contract, *_ = tomllib.loads((ROOT / "pyproject.toml").read_text())["tool"]["importlinter"]["contracts"]
    rows = re.findall(r"^\| (`.*?`) \|", page.partition("\n## ")[0], re.MULTILINE)
    assert [set(re.findall(r"\w+", row)) for row in rows] == [
        set(re.findall(r"\w+", level)) for level in reversed(contract["layers"])
    ]


def test_the_headline_figures_are_those_of_the_results():
    results = (ROOT / "docs" / "results.md").read_text(encoding="utf-8")
    (table,) = TABLE.findall(PAGES[0].read_text(encoding="utf-8"))
    assert table == headlines(results), "run python -m benchmarks.headlines"
    swapped = (
        results.replace("| LSUV |", "| _ |")
        .replace("| AnyInit |", "| LSUV |")
        .replace("| _ |", "| AnyInit |")
    )
    assert table != headlines(swapped)


def test_a_benchmark_rewrites_only_its_own_block():
    page = "<!-- benchmarks.a -->\n1\n<!-- end -->\nText\n<!-- benchmarks.a --long -->\n2\n<!-- end 0f -->\n"
    first, text, second = with_output(page, "a --long", "| 3\\d |\n\n").partition("Text")
    assert page.startswith(first + text)
    assert second.splitlines()[2:-1] == ["| 3\\d |"]
