"""The quick form of each experiment, through the command, with assertions on its numbers."""

import json
import math
from pathlib import Path

import numpy as np
import pytest
from PIL import Image
from typer.testing import CliRunner

from skipscope.cli.app import build
from skipscope.experiments import NAMES

SAMPLE = Path(__file__).parents[1] / "samples" / "reproduction-v1.json"


@pytest.fixture
def found(request, tmp_path):
    """Runs the experiment that the test is named after, and gives its JSON."""
    name = request.node.name.removeprefix("test_").replace("_", "-")
    result = CliRunner().invoke(build(), ["reproduce", name, "--quick", "--out", str(tmp_path)])
    assert result.exit_code == 0, result.output
    document = json.loads((tmp_path / f"{name}.json").read_text(encoding="utf-8"))
    page = (tmp_path / f"{name}.html").read_text(encoding="utf-8")
    assert page.count('<span class="badge') == len(document["claims"])
    assert "quick form" in page
    with Image.open(tmp_path / f"{name}.png") as picture:
        assert picture.width > 800
    return document


def numbers(document, step, name):
    return np.array(document["measurements"][step][name])


def statuses(document):
    return [claim["status"] for claim in document["claims"]]


def test_each_experiment_has_a_test():
    assert {f"test_{name.replace('-', '_')}" for name in NAMES} <= set(globals())


def test_angle_map(found):
    before = numbers(found, "theory", "before")[0]
    arc_cosine = np.arccos((np.sin(before) + (np.pi - before) * np.cos(before)) / np.pi)
    assert numbers(found, "theory", "after")[0] == pytest.approx(arc_cosine, abs=1e-3)
    sampled = numbers(found, "networks", "after").mean(1)
    assert abs(sampled - numbers(found, "theory", "after")).mean(1).max() < math.radians(1)
    assert set(statuses(found)) == {"holds"}


def test_angle_depth(found):
    plain, residual, normalised = numbers(found, "theory", "angle")
    assert plain[99] == pytest.approx(0.0846, rel=0.02)
    assert residual[99] == pytest.approx(0.16084, rel=0.02)
    assert normalised[-1] == pytest.approx(math.acos(1 / math.pi), abs=0.03)
    exponential, _, *bounds, table_1, _, _ = statuses(found)
    assert exponential == table_1 == "does not hold"
    assert bounds == ["holds", "holds"]


def test_training_angles(found):
    gaps = (numbers(found, "training", "between") - numbers(found, "training", "within")).mean(1)
    assert (gaps[:, 1] > gaps[:, 0] + math.radians(5)).all()

    sample = json.loads(SAMPLE.read_text(encoding="utf-8"))
    assert all(type(found[key]) is type(value) for key, value in sample.items())
    assert (found["format"], found["version"]) == (sample["format"], sample["version"])
    assert found["claims"][0] | {"published": ""} == sample["claims"][0] | {"published": ""}
    old, new = (numbers(each, "training", "within") for each in (sample, found))
    assert new[:, :, 0] == pytest.approx(old[:, :, 0], abs=1e-3)


def test_few_labels(found):
    kernel, trained = (numbers(found, "accuracy", name).mean(2) for name in ("kernel", "trained"))
    assert (kernel[:, 1] > 0.88).all()
    assert (kernel[:, 1] > kernel[:, 0] + 0.05).all()
    plain, *_, normalised = trained[:, :, -1].mean(1)
    assert normalised > plain + 0.1


def test_highway_depth(found):
    plain, highway, repaired = numbers(found, "best", "loss")[:, -1].min(1)
    assert plain > 1.5
    assert max(highway, repaired) < 0.4 * plain
    assert "does not hold" not in statuses(found)


def test_highway_gates(found):
    unbiased, closed = numbers(found, "biases", "loss").min(1)
    assert closed < unbiased - 0.2
    biases, before = (numbers(found, "gates", name) for name in ("gate_bias", "open_before"))
    assert (before.mean(1) > 1 / (1 + np.exp(-biases))).all() and before.max() < 0.3
    loss, lesioned = (numbers(found, "gates", name) for name in ("loss", "closed_loss"))
    assert loss.min() < 0.4
    assert 0 < abs(lesioned / loss[:, None] - 1).mean() < 0.2


def test_degradation(found):
    plain20, plain56, resnet20, _, repaired = numbers(found, "errors", "train")[:, -1]
    assert plain56 > plain20 + 0.05
    assert plain20 > max(resnet20, repaired)
    assert "does not hold" not in statuses(found)


def test_depth_revolution(found):
    assert numbers(found, "sizes", "depth").tolist() == [8, 19, 152]
    assert numbers(found, "sizes", "parameters").tolist() == [61_100_840, 143_667_240, 60_192_808]
    assert numbers(found, "sizes", "multiply_adds") == pytest.approx([0.71e9, 19.63e9, 11.51e9], rel=0.01)
    _, vgg, resnet = numbers(found, "diagnoses", "angle")[:, 0, 75]
    assert vgg < resnet
    assert statuses(found)[2] == "not measured"
