"""What labels mean, in whatever form they are passed."""

import numpy as np
import pandas as pd
import pytest
import torch
from sklearn.datasets import load_diabetes
from torch import nn
from torch.utils.data import TensorDataset
from typer.testing import CliRunner

import skipscope
from skipscope.cli.app import build
from skipscope.data import load_data
from skipscope.loading.batch_for_model import load_with_batch

QUICK = {"tensorboard": False, "snapshots": 0, "epochs": 1}


@pytest.mark.parametrize(
    "relabel",
    [
        lambda y: y + 1,
        lambda y: 2 * y - 2,
        lambda y: np.array(["cat", "dog", "eel"])[y],
        lambda y: np.eye(3)[y],
    ],
)
def test_a_pair_is_read_as_a_npz_file(blobs, tmp_path, relabel):
    x, y = blobs[0].numpy(), relabel(blobs[1].numpy())
    np.savez(tmp_path / "d.npz", x=x, y=y)
    classes = load_data(tmp_path / "d.npz").classes
    for model in ("mlp-2", nn.Linear(6, 3)):
        run = skipscope.train(model, (x, y if y.ndim > 1 else pd.Series(y)), **QUICK)
        assert run.classes == classes and run.model(blobs[0]).shape == (90, 3)
        assert skipscope.evaluate(run, (x, y), split="all").labels.bincount().tolist() == [30] * 3


@pytest.mark.parametrize("wrap", [lambda *pair: pair, TensorDataset])
def test_labels_3_and_7_are_the_outputs_of_a_module_that_has_them(blobs, wrap):
    x, y = blobs[0], torch.tensor([3, 7, 7])[blobs[1]]
    run = skipscope.train(model := nn.Linear(6, 10), wrap(x, y), **QUICK | {"epochs": 10, "lr": 0.1})
    hits = model(x).argmax(1) == y
    assert hits.float().mean() > 0.9
    for trained in (model, run):
        assert skipscope.evaluate(trained, wrap(x, y), split="all").top1 == hits.double().mean()


def test_one_class_keeps_its_output(blobs):
    x, y, model = blobs[0], torch.ones(90), nn.Linear(6, 1)
    assert skipscope.evaluate(model, (x, y)).top1 == (model(x) > 0).double().mean()
    with pytest.raises(skipscope.InputError, match="number of its output"):
        skipscope.evaluate(nn.Linear(6, 3), (x, 3 * y))


def test_many_rare_labels_are_classes_for_a_module_with_their_outputs(blobs):
    run = skipscope.train(nn.Linear(6, 1000), (blobs[0], torch.arange(90) * 11 + 5), **QUICK)
    assert len(run.classes) == 89 * 11 + 6


@pytest.mark.parametrize("form", ["csv", "npz", "pair", "dataset"])
@pytest.mark.parametrize("scale", [1, 0.37])
def test_regression_is_named(tmp_path, form, scale):
    x, y = load_diabetes(return_X_y=True)
    y = y * scale
    pd.DataFrame(x).add_prefix("x").assign(target=y).to_csv(tmp_path / "d.csv", index=False)
    np.savez(tmp_path / "d.npz", x=x, y=y)
    forms = {"pair": (x, y), "dataset": TensorDataset(torch.tensor(x), torch.tensor(y))}
    for model in ("mlp-2", nn.Linear(10, 1)):
        with pytest.raises(skipscope.InputError, match=r"regression.*a loop of your own"):
            skipscope.train(model, forms.get(form, tmp_path / f"d.{form}"), **QUICK)


PRICES = 80_000 + 2_150 * (np.arange(260) * 5 % 97)


@pytest.mark.parametrize(
    "targets", [PRICES, 18 + np.arange(600) % 50, PRICES[:15]], ids=["prices", "ages", "few rows"]
)
def test_a_quantity_is_regression_however_often_its_values_recur(targets):
    with pytest.raises(skipscope.InputError, match=r"regression.*num_classes="):
        skipscope.train("mlp-2", (torch.randn(len(targets), 3), targets), **QUICK)


@pytest.fixture
def houses(tmp_path):
    table = pd.DataFrame({"size": np.arange(260) / 8, "age": np.arange(260) % 6, "target": PRICES})
    table.to_csv(tmp_path / "houses.csv", index=False)
    return str(tmp_path / "houses.csv")


def test_such_numbers_are_classes_if_the_user_says_so(houses, tmp_path):
    assert len(skipscope.train("mlp-2", (torch.randn(260, 3), PRICES.astype(str)), **QUICK).classes) == 97
    run = skipscope.train("mlp-2", houses, options={"num_classes": 97}, out=tmp_path / "run", **QUICK)
    assert skipscope.evaluate(run.folder, houses).loss == pytest.approx(run.metrics["loss"])
    assert len(skipscope.train("mlp-2", houses, out=run.folder, resume=True, epochs=2).history) == 2
    assert load_with_batch(str(run.folder), data=houses).labels is not None


def test_the_other_commands_do_not_take_a_quantity_for_classes(houses):
    assert load_with_batch("mlp-2", data=houses).labels is None
    assert "regression" in CliRunner().invoke(build(), ["fewshot", "--data", houses]).stderr
