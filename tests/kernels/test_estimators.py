"""The estimators, and the command that compares them."""

import json
from pathlib import Path

import numpy as np
import pytest
import torch
from sklearn.datasets import load_digits
from sklearn.utils.estimator_checks import check_estimator
from torch import nn
from typer.testing import CliRunner

import skipscope
from benchmarks.kernel_networks import conv, dense, mlp
from skipscope import KernelClassifier, KernelRegressor
from skipscope.cli.app import build
from skipscope.data import load_data
from skipscope.kernels.ridge import leave_one_out

SAMPLES = Path(__file__).parents[1] / "samples"
X, Y = load_digits(return_X_y=True)


@pytest.mark.parametrize("estimator", [KernelClassifier, KernelRegressor])
def test_scikit_learns_checks(estimator):
    check_estimator(estimator(), on_skip=None)


def test_leave_one_out_equals_refitting():
    generator = np.random.default_rng(0)
    x, y = generator.normal(size=(2, 12, 3))
    matrix = np.exp(x @ x.T / 5)
    found = leave_one_out(matrix, y, np.array([0.3]), np.ones(12, bool)).predictions
    for index in range(12):
        rest = np.arange(12) != index
        weights = np.linalg.solve(matrix[rest][:, rest] + 0.3 * np.eye(11), y[rest])
        np.testing.assert_allclose(found[index], matrix[index, rest] @ weights)


def test_the_default_network_learns_digits_with_honest_probabilities():
    classifier = KernelClassifier().fit(X[:400], Y[:400])
    accuracy = classifier.score(X[1000:], Y[1000:])
    assert accuracy > 0.9
    assert classifier.predict_proba(X[1000:]).max(1).mean() == pytest.approx(accuracy, abs=0.06)


@pytest.mark.parametrize("noise", [0, 1e-9])
@pytest.mark.parametrize("kind", ["nngp", "ntk"])
def test_duplicates_give_a_finite_solution_with_its_jitter_stated(kind, noise):
    x = np.concatenate([X[:30], X[:30] + noise * np.random.default_rng(0).normal(size=(30, 64))])
    y = np.tile(Y[:30], 2)
    regressor = KernelRegressor(kind=kind, ridge=0).fit(x, y)
    mean, deviation = regressor.predict(x, return_std=True)
    assert 0 < regressor.jitter_ < 1e-8
    np.testing.assert_allclose(mean, y, atol=1e-4)
    assert np.isfinite(deviation).all()
    assert KernelClassifier(kind=kind).fit(x, y).score(x, y) == 1
    assert KernelRegressor(kind=kind, ridge=0).fit(x[:30], y[:30]).jitter_ == 0


def test_one_label_a_class_does_not_drown_a_deep_kernel_in_its_ridge():
    centred = (X - X.mean(0)) / X.std()
    assert KernelClassifier(mlp(64, 20)).fit(centred[:10], Y[:10]).score(centred[10:], Y[10:]) > 0.5


def test_intervals_cover_new_observations_and_widen_away_from_the_data():
    generator = np.random.default_rng(0)
    x = generator.normal(size=(1000, 2))
    y = 50 + 10 * np.sin(x[:, 0]) * x[:, 1] + generator.normal(size=1000)
    regressor = KernelRegressor().fit(x[:300], y[:300])
    mean, deviation = regressor.predict(x[300:], return_std=True)
    assert np.mean(np.abs(mean - y[300:]) < 1.96 * deviation) == pytest.approx(0.95, abs=0.04)
    assert regressor.noise_ == pytest.approx(1, abs=0.25)
    assert regressor.predict(x[:9] + 9, return_std=True)[1].min() > 2 * np.median(deviation)


def test_a_prediction_with_batch_norm_does_not_depend_on_its_company():
    model = skipscope.create_model("residual-bn-2", in_features=64, seed=0)
    regressor = KernelRegressor(model).fit(X[:40], Y[:40])
    together = np.array(regressor.predict(X[40:50], return_std=True))
    np.testing.assert_allclose(regressor.predict(X[43:44], return_std=True), together[:, 3:4], rtol=1e-6)


def test_images_as_tensors_or_as_rows():
    model = nn.Sequential(conv(1, 4), nn.ReLU(), nn.Flatten(), dense(144, 1))
    images = torch.tensor(X).view(-1, 1, 8, 8)
    first = KernelClassifier(model).fit(images[:50], torch.tensor(Y[:50])).decision_function(images[50:60])
    second = KernelClassifier(model, input_shape=(1, 8, 8)).fit(X[:50], Y[:50]).decision_function(X[50:60])
    np.testing.assert_allclose(first, second)


def test_whole_numbers_are_ids_only_to_a_model_that_needs_ids():
    pixels, bag = X[:60].astype(np.uint8), nn.Sequential(nn.Embedding(17, 4), nn.Flatten(), nn.Linear(256, 1))
    for model in (bag, mlp(64, 1)):
        assert KernelClassifier(model).fit(pixels[:20], Y[:20]).score(pixels[20:30], Y[20:30]) > 0.5


@pytest.mark.parametrize("options", [{"ridge": -1}, {"input_shape": (3, 3)}, {"kind": "rbf"}])
def test_bad_options(options):
    with pytest.raises(skipscope.InputError):
        KernelClassifier(**options).fit(X[:20], Y[:20])


def test_the_accuracy_of_lee_et_al_at_a_thousand_labels(data_dir):
    def standardised(split):
        images = split.inputs.flatten(1).double()
        return (images - images.mean(1, keepdim=True)) / images.std(1, keepdim=True), split.labels

    data, model = load_data("mnist"), mlp(784, 20, weight_std=1.45**0.5, bias_std=0.28**0.5)
    firsts = torch.cat([(data.train.labels == digit).nonzero()[:100, 0] for digit in range(10)])
    classifier = KernelClassifier(model).fit(*standardised(data.train.subset(firsts)))
    assert classifier.score(*standardised(data.test)) == pytest.approx(0.9279, abs=0.005)


def test_fewshot(tmp_path):
    arguments = ["fewshot", "mlp-2", "--data", "digits", "--labels-per-class", "5", "--draws", "2"]
    result = CliRunner().invoke(build(), [*arguments, "--labels-per-class", "1", "--json"])
    scores = {(each["name"], each["labels_per_class"]): each for each in json.loads(result.stdout)["scores"]}
    for name in ("mlp-2", "logistic regression", "RBF SVM"):
        assert 0.4 < scores[name, 1]["mean"] < 0.8 < scores[name, 5]["mean"]
        assert scores[name, 5]["error"] == pytest.approx(np.ptp(scores[name, 5]["accuracies"]) / 2)
    files = ["--save", str(tmp_path / "plot.svg"), "--save", str(tmp_path / "scores.json")]
    result = CliRunner().invoke(build(), [*arguments, *files])
    assert f"{100 * scores['mlp-2', 5]['mean']:.1f} ±" in result.stdout
    assert (tmp_path / "plot.svg").exists()

    saved = json.loads((tmp_path / "scores.json").read_text())
    sample = json.loads((SAMPLES / "fewshot-v1.json").read_text())
    assert sample | {"scores": None} == {key: saved[key] for key in sample} | {"scores": None}
    for old, new in zip(sample["scores"], saved["scores"], strict=True):
        assert all(new[key] == pytest.approx(value, abs=0.02) for key, value in old.items())


def test_fewshot_takes_a_run(tmp_path):
    np.savez(tmp_path / "two.npz", x=np.tile(np.eye(2, dtype=np.float32), (8, 1)), y=np.arange(16) % 2)
    words = [SAMPLES / "run-v1", "--data", tmp_path / "two.npz", "--labels-per-class", 2, "--json"]
    result = CliRunner().invoke(build(), ["fewshot", *map(str, words)])
    assert json.loads(result.stdout)["scores"][0]["mean"] == 1


@pytest.mark.parametrize(
    ("arguments", "message"),
    [("--labels-per-class 500", "at most"), ("--kind rbf", "nngp"), ("--save a.txt", ".png")],
)
def test_fewshot_refuses_bad_input(arguments, message):
    result = CliRunner().invoke(build(), ["fewshot", "mlp-2", *arguments.split()])
    assert result.exit_code == 2
    assert message in result.stderr
