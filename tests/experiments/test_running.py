"""Interruptions, bad input, and the judging of a claim."""

import json
from copy import deepcopy

import numpy as np
import pytest
import scipy.stats
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn
from typer.testing import CliRunner

from benchmarks.reproductions import DOCS, section
from skipscope import InputError
from skipscope.cli.app import build
from skipscope.experiments.outcome import Claim, exceeds, unclear_unless
from skipscope.experiments.reproduction import reproduce
from skipscope.experiments.search import Search, start, train_together


def test_an_interrupted_run_keeps_its_steps_and_finishes(tmp_path):
    def interrupt(task, done, total):
        if (task, done) == ("Measuring", 25):
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        reproduce("angle-map", tmp_path, size="quick", progress=interrupt)
    steps = {file: file.stat().st_mtime_ns for file in tmp_path.glob("steps/*/networks_*.json")}
    assert len(steps) == 25
    assert not (tmp_path / "angle-map.json").exists()

    reproduce("Angle_Map", tmp_path, size="quick")
    assert {file: file.stat().st_mtime_ns for file in steps} == steps
    document = json.loads((tmp_path / "angle-map.json").read_text(encoding="utf-8"))
    assert np.shape(document["measurements"]["networks"]["after"]) == (4, 10, 32 * 31 // 2)

    min(steps).write_text("{")
    with pytest.raises(InputError, match="Delete it"):
        reproduce("angle-map", tmp_path, size="quick")


def test_stored_measurements_give_the_same_claims_without_a_step(tmp_path):
    reproduce("angle-map", tmp_path / "first", size="quick")
    stored = json.loads((tmp_path / "first" / "angle-map.json").read_bytes())
    again = reproduce("angle-map", tmp_path, size="quick", measurements=stored["measurements"])
    assert again.document == stored
    assert [file.name for file in tmp_path.glob("steps/*/*")] == ["setting.json"]


@pytest.mark.parametrize("file", sorted((DOCS / "results").glob("*.json")), ids=lambda file: file.stem)
def test_the_manual_has_the_stored_results(file):
    assert section(json.loads(file.read_bytes())) in (DOCS / "reproductions.md").read_text(encoding="utf-8")


@pytest.mark.parametrize("status", ["holds", "does not hold", "unclear"])
def test_only_a_converged_run_refutes_a_claim(status):
    claim = Claim("Published", "Measured", status)
    assert unclear_unless(True, claim) == claim
    assert unclear_unless(False, claim).status == ("holds" if status == "holds" else "unclear")


def test_candidates_that_train_together_take_the_steps_of_torchs_sgd():
    torch.manual_seed(0)
    inputs, labels = torch.randn(16, 5), torch.arange(16) % 3
    models = [nn.Sequential(nn.Linear(5, 8), nn.Tanh(), nn.Linear(8, 3)) for _ in range(3)]
    candidates = Search(counts=(3,), epochs=(1,)).candidates()
    runs = [start(*pair, torch.device("cpu")) for pair in zip(candidates, deepcopy(models), strict=True)]
    for until in (2, 6):
        train_together(runs, lambda step: (inputs, labels), until=until, steps=6)
    for run, model in zip(runs, models, strict=True):
        each = run.candidate
        optimizer = torch.optim.SGD(model.parameters(), each.rate * (1 - each.momentum), each.momentum)
        schedule = torch.optim.lr_scheduler.ExponentialLR(optimizer, each.decay ** (1 / 6))
        for _ in range(6):
            optimizer.zero_grad()
            nn.functional.cross_entropy(model(inputs), labels).backward()
            optimizer.step()
            schedule.step()
        torch.testing.assert_close(run.model.state_dict(), model.state_dict())


def test_only_the_experiments_that_train_need_labels(tmp_path):
    np.save(data := str(tmp_path / "bare.npy"), np.random.default_rng(0).normal(size=(12, 64)))
    found = reproduce("angle-map", tmp_path, size="quick", data=data)
    assert found.document["claims"][0]["status"] == "holds"
    with pytest.raises(InputError, match="no class labels"):
        reproduce("few-labels", tmp_path, size="quick", data=data)


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("angle --out out", "angle-map"),
        ("angle-map --out out --quick --paper", "Choose one"),
        ("angle-map --out table.npz --quick", "Cannot write"),
        ("angle-map --out out --data nowhere", "nowhere"),
        ("degradation --out out --quick --data table.npz", "needs images"),
    ],
)
def test_bad_input_is_refused(line, message, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    np.savez("table.npz", x=np.random.default_rng(0).normal(size=(40, 5)), y=np.arange(40) % 2)
    result = CliRunner().invoke(build(), ["reproduce", *line.split()])
    assert result.exit_code == 2
    assert message in result.stderr


@given(seed=st.integers(0, 1000), count=st.integers(2, 10), shift=st.floats(-3, 3))
def test_a_comparison_is_a_paired_t_test(seed, count, shift):
    first, second = np.random.default_rng(seed).normal([[shift], [0]], size=(2, count))
    p = scipy.stats.ttest_rel(first, second, alternative="greater").pvalue
    assert exceeds(first, second) == ("holds" if p < 0.05 else "does not hold" if p > 0.95 else "unclear")
