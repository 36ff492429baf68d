"""The examples do what the manual says of them."""

import re
import subprocess
import sys
from pathlib import Path

import pytest
import torch

import skipscope
from examples.findings import EXAMPLES
from examples.train import make_loader, make_model, train

ROOT = Path(__file__).parents[1]


def test_every_finding_has_an_example_and_a_place_in_the_manual():
    codes = (ROOT / "tests" / "public.txt").read_text(encoding="utf-8").partition("# Findings")[2].split()
    manual = (ROOT / "docs" / "findings.md").read_text(encoding="utf-8")
    assert set(codes) == set(EXAMPLES) <= set(re.findall(r"`(\w+)`", manual))


@pytest.mark.parametrize("code", EXAMPLES)
def test_an_example_triggers_its_finding(code):
    torch.manual_seed(0)
    assert EXAMPLES[code]().findings[0].code == code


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
