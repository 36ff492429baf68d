"""A run that goes on from another's weights is not validated on examples that those have seen."""

import pytest
import torch

import skipscope
from skipscope.training import classification_task

SETTINGS = {"epochs": 1, "snapshots": 0, "validation": 0.25, "notify": lambda _: None}


@pytest.fixture
def held_out(monkeypatch):
    """The validation split of each run that is prepared."""
    found, original = [], classification_task.ClassificationTask.__init__

    def note(task, data, *rest):
        found.append(data.test)
        original(task, data, *rest)

    monkeypatch.setattr(classification_task.ClassificationTask, "__init__", note)
    return found


def test_after_an_image_is_removed(photos, tmp_path, held_out):
    skipscope.train("mlp-1", photos, out=tmp_path / "first", **SETTINGS)
    first = set(held_out[-1].paths)
    removed = min(set(photos.glob("*/*")) - first)
    removed.unlink()
    skipscope.train("mlp-1", photos, weights=tmp_path / "first", out=tmp_path / "second", **SETTINGS)
    assert set(held_out[-1].paths) == first and len(first) == 6
    skipscope.train("mlp-1", photos, out=tmp_path / "second", resume=True, **SETTINGS | {"epochs": 2})
    assert set(held_out[-1].paths) == first
    assert skipscope.evaluate(tmp_path / "second", photos).examples == 6


def test_with_other_rows_and_another_seed(blobs, tmp_path, held_out):
    inputs, labels = (torch.cat([each, each[:30]]) for each in blobs)  # some rows occur twice
    run = skipscope.train("mlp-1", (inputs, labels), out=tmp_path / "first", **SETTINGS)
    first, result = held_out[-1].inputs, skipscope.evaluate(run, (inputs, labels))
    assert (result.examples, result.loss) == (30, pytest.approx(run.history[-1]["loss"], rel=1e-4))
    more = torch.cat([torch.randn(9, 6), inputs]), torch.cat([labels[:9], labels])
    skipscope.train("mlp-1", more, weights=tmp_path / "first", seed=1, **SETTINGS)
    assert torch.equal(held_out[-1].inputs, first)
    skipscope.train("mlp-1", more, weights=tmp_path / "first", **SETTINGS | {"validation": 0.5})
    assert len(held_out[-1]) > 60
