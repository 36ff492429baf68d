"""The examples do what the manual says of them."""

import re
import subprocess
import sys
from pathlib import Path

import pytest
import torch

import skipscope
from docs import generate
from examples.findings import EXAMPLES
from examples.train import make_loader, make_model, train
from skipscope.diagnosis.rules import checks

ROOT = Path(__file__).parents[1]
REGENERATE = "run python -m docs.generate"


def test_every_code_has_an_example_a_page_and_a_place_in_the_list():
    assert set(checks()) == set(EXAMPLES) == {each.stem for each in generate.FOLDER.iterdir()}
    assert generate.INDEX.read_text(encoding="utf-8") == generate.index(), REGENERATE


@pytest.mark.parametrize("code", EXAMPLES)
def test_a_broken_example_gives_its_finding_at_its_line_as_its_page_shows(code):
    example = EXAMPLES[code]
    finding, *_ = (each for each in example().findings[:2] if each.code == code)
    assert Path(finding.location.file).stem == code
    assert finding.location.line in example.lines_at_fault
    assert finding.location.text == example.broken[finding.location.line - 1].strip()
    assert generate.is_current(code, generate.page(finding)), REGENERATE


@pytest.mark.parametrize("code", EXAMPLES)
def test_a_fixed_example_is_healthy(code):
    result = EXAMPLES[code](is_fixed=True)
    assert (result.verdict, result.findings) == ("healthy", ())


def test_a_page_is_stale_with_other_words_or_code_but_not_with_other_measurements():
    page = (generate.FOLDER / "collapse.md").read_text(encoding="utf-8")
    measured = re.sub(r"falls\s+from\s+[\d.]+°", "falls from\n 1.2e-3°", page)
    assert measured != page and generate.is_current("collapse", measured)
    assert not generate.is_current("collapse", page.replace("indistinguishable", "alike"))
    assert not generate.is_current("collapse", page.replace("range(20)", "range(30)"))


def words(text):
    """The last digits differ between CPUs."""
    return re.sub(r"\.\d+", "", text).split()


def test_the_readme_shows_the_real_output(capsys):
    blocks = (ROOT / "README.md").read_text(encoding="utf-8").split("```")
    command, _, shown = blocks[3].strip().partition("\n")
    arguments = [sys.executable, "-m", *command.split()[1:]]
    result = subprocess.run(arguments, cwd=ROOT, capture_output=True, encoding="utf-8", check=True)
    assert words(result.stdout + result.stderr.partition("\n\n")[2]) == words(shown)

    torch.manual_seed(0)
    model, loader = make_model(), make_loader()
    skipscope.repair(model, loader)
    train(model, loader)
    assert words(capsys.readouterr().out)[-4:] == words(blocks[5])[-4:] == ["epoch", "10:", "loss", "0"]
