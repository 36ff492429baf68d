"""A head that starts as a logistic regression, and features that are computed once."""

import copy

import pytest
import torch
from sklearn.linear_model import LogisticRegression
from torch import nn
from torch.utils.data import Dataset

import skipscope
from skipscope.training import linear_probe

QUIET = {"notify": lambda note: None, "tensorboard": False, "validation": 0}


def network(outputs=3, *after, bias=True):
    torch.manual_seed(0)
    return nn.Sequential(
        nn.Linear(6, 16), nn.BatchNorm1d(16), nn.ReLU(), nn.Linear(16, outputs, bias), *after
    )


@pytest.mark.parametrize(
    ("classes", "outputs", "bias"), [(3, 3, True), (3, 3, False), (2, 2, True), (2, 1, True), (3, 5, True)]
)
def test_a_fitted_head_gives_the_probabilities_of_a_logistic_regression(classes, outputs, bias, blobs):
    inputs, labels = blobs[0], blobs[1] % classes
    model = network(outputs, bias=bias).eval()
    features = model[:3](inputs).detach()
    expected = LogisticRegression(fit_intercept=bias).fit(features, labels).predict_proba(features)
    skipscope.train(model, (inputs, labels), fit_head=True, freeze_norms=True, lr=1e-9, epochs=1, **QUIET)
    scores = model(inputs).detach()
    found = scores.sigmoid() if outputs == 1 else scores[:, :classes].softmax(1)
    assert found[:, -1].numpy() == pytest.approx(expected[:, -1], abs=0.01)


@pytest.mark.parametrize("normalised", [False, True])
def test_a_head_that_cannot_be_fitted_is_trained_at_the_usual_rate(normalised, blobs):
    model = network() if normalised else network(3, nn.Softplus())
    if normalised:
        nn.utils.parametrizations.weight_norm(model[-1])
    run = skipscope.train(model, blobs, fit_head=True, epochs=1, **QUIET)
    assert any("not fitted first" in note for note in run.notes)
    assert run.recipe.lr == 0.003


@pytest.mark.parametrize("settings", [{"head_only": True, "lr": 0.05}, {"fit_head": True, "lr": 1e-6}])
def test_the_features_are_those_of_the_repaired_body(settings, blobs):
    model = skipscope.create_model("mlp-30", in_features=6, width=32, num_classes=3, weight_var=0.33, seed=0)
    run = skipscope.train(model, blobs, repair=True, epochs=10, batch_size=16, **QUIET, **settings)
    assert any(note.startswith("Repaired") for note in run.notes)
    assert run.history[-1]["train_top1"] > 0.8
    assert (model(blobs[0]).argmax(1) == blobs[1]).float().mean() > 0.8


def test_a_norm_without_parameters_is_frozen_too(blobs):
    model = network()
    model[1] = nn.BatchNorm1d(16, affine=False)
    skipscope.train(model, blobs, freeze_norms=True, epochs=1, **QUIET)
    assert (model[1].running_var == 1).all()


def test_a_new_head_is_fitted_unless_the_rate_is_given(pictures, photos, tmp_path):
    first = skipscope.train("cifar-resnet8", pictures, options={"width": 4}, out=tmp_path, epochs=1, **QUIET)
    gentle, own = (skipscope.train(tmp_path, photos, epochs=1, lr=lr, **QUIET) for lr in (None, 1e-3))
    assert (gentle.recipe.fit_head, gentle.recipe.lr, own.recipe.fit_head) == (True, 9.2e-7, False)
    assert gentle.model.bn1.running_var.equal(first.model.bn1.running_var)
    assert not own.model.bn1.running_var.equal(first.model.bn1.running_var)
    assert not skipscope.train(tmp_path, pictures, epochs=1, **QUIET).recipe.fit_head


def examples_seen(data, **settings):
    model, sizes = network(), []
    model[0].register_forward_pre_hook(lambda _, inputs: sizes.append(len(inputs[0])))
    skipscope.train(model, data, head_only=True, **QUIET | settings)
    return sum(sizes)


def test_the_frozen_body_is_not_run_again_in_later_epochs(blobs):
    assert examples_seen(blobs, epochs=2, validation=0.2) == examples_seen(blobs, epochs=20, validation=0.2)


def test_a_datasets_random_transforms_still_run_in_each_epoch(blobs):
    class Noisy(Dataset):
        def __len__(self):
            return 90

        def __getitem__(self, index):
            return blobs[0][index] + torch.randn(6), blobs[1][index]

    assert examples_seen(Noisy(), epochs=3) >= examples_seen(Noisy(), epochs=2) + 80


def test_cached_features_train_the_head_as_whole_passes_do(blobs, monkeypatch):
    cached = network()
    whole = copy.deepcopy(cached)
    settings = QUIET | {"head_only": True, "epochs": 3, "validation": 0.2}
    first = skipscope.train(cached, blobs, **settings)
    monkeypatch.setattr(linear_probe, "MOST_CACHED", 0)
    second = skipscope.train(whole, blobs, **settings)
    torch.testing.assert_close(cached.state_dict(), whole.state_dict())
    assert first.metrics["loss"] == pytest.approx(second.metrics["loss"], rel=1e-4)


@pytest.mark.parametrize("head_only", [False, True])
def test_a_resumed_run_takes_its_head_and_its_body_from_the_checkpoint(head_only, blobs, tmp_path):
    def stop(task, done, total):
        if task.startswith("Epoch 2"):
            raise KeyboardInterrupt

    settings = QUIET | {"fit_head": True, "head_only": head_only, "epochs": 3}
    with pytest.raises(KeyboardInterrupt):
        skipscope.train(network(), blobs, out=tmp_path, progress=stop, **settings)
    other = network()
    nn.init.normal_(other[0].weight)
    resumed = skipscope.train(other, blobs, out=tmp_path, resume=True, **settings)
    unbroken = skipscope.train(network(), blobs, **settings)
    torch.testing.assert_close(resumed.model.state_dict(), unbroken.model.state_dict(), rtol=0, atol=0)


@pytest.mark.parametrize("setting", ["head_only", "freeze_norms"])
def test_a_repair_suits_the_statistics_that_the_run_will_freeze(setting, blobs):
    blocks = [each for _ in range(40) for each in (nn.Linear(32, 32), nn.BatchNorm1d(32), nn.ReLU())]
    model = nn.Sequential(nn.Linear(6, 32), *blocks, nn.Linear(32, 3))
    run = skipscope.train(model, blobs, repair=True, epochs=3, batch_size=16, **QUIET, **{setting: True})
    assert run.history[-1]["train_loss"] < 1.2
