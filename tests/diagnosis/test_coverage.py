"""A verdict is healthy only if the checks could tell, and `checked` lists only what they read."""

import math

import pytest
import torch
import torch.nn.functional as F
from torch import nn, optim
from torch.utils.data import DataLoader, Dataset, IterableDataset, TensorDataset

import skipscope
from benchmarks.pairs.networks import mlp
from tests.diagnosis.digits import IMAGES, LABELS, diagnose


def noise(seed):
    torch.manual_seed(seed)
    model = nn.Sequential(nn.Linear(16, 256), nn.ReLU(), nn.Linear(256, 4))
    loader = DataLoader(TensorDataset(torch.randn(4000, 16), torch.randint(4, (4000,))), 32)
    return model, loader, optim.Adam(model.parameters(), 1e-2)


@pytest.mark.parametrize("seed", range(6))
def test_labels_that_are_noise_are_never_healthy(seed):
    model, loader, optimizer = noise(seed)
    assert diagnose(model, loader, loss=F.cross_entropy, optimizer=optimizer).verdict != "healthy"
    with skipscope.watch(steps=20 + 20 * (seed % 2)) as run:
        for inputs, labels in loader:
            optimizer.zero_grad()
            F.cross_entropy(model(inputs), labels).backward()
            optimizer.step()
    assert run.verdict != "healthy"


def test_an_unclear_diagnosis_says_why_and_is_shown_and_stored(tmp_path):
    def policy_gradient(scores, labels):
        choice = torch.distributions.Categorical(logits=scores)
        actions = choice.sample()
        return -(choice.log_prob(actions) * (actions == labels)).mean()

    model = mlp(64, 64, 10)
    found = diagnose(model, loss=policy_gradient, optimizer=optim.Adam(model.parameters(), 3e-3))
    assert (found.verdict, found.findings) == (None, ())
    assert found.unchecked[0].startswith("The trial cannot tell")
    both = skipscope.Comparison(diagnoses=(found, found))
    for result in (found, both):
        assert "UNCLEAR" in result.summary() and 'class="badge unclear"' in result.to_html()
        assert "healthy" not in result.summary().lower()
    found.save(tmp_path / "report.json")
    assert skipscope.load_report(tmp_path / "report.json").verdict is None


class Photos(Dataset):
    """Four classes in order. Seven batches use up the numbers that the search for bad values may read."""

    def __init__(self, each):
        self.each = each

    def __len__(self):
        return 4 * self.each

    def __getitem__(self, row):
        READ.append(row)
        return torch.randn(3, 2, 2).repeat_interleave(112, 1).repeat_interleave(112, 2), row // self.each


READ = []


def small_classifier():
    return nn.Sequential(nn.Conv2d(3, 16, 1, 112), nn.ReLU(), nn.Flatten(), nn.Linear(64, 4))


@pytest.mark.parametrize("each", [300, 30_000])
def test_large_photos_that_are_sorted_by_class_are_found(each):
    READ.clear()
    found = diagnose(small_classifier(), DataLoader(Photos(each), 32))
    assert (found.verdict, found.findings[0].code) == ("at_risk", "bad_data")
    assert "19 batches" in found.checked and 19 <= len({row // 32 for row in READ}) <= 20
    assert "The search for bad values covered only 19 of the batches." in found.unchecked


@pytest.mark.parametrize("size", [4, 32])
@pytest.mark.parametrize(
    "form", [lambda y: y, lambda y: F.one_hot(y, 10).float()], ids=["numbers", "one-hot"]
)
def test_sorted_classes_are_found_in_any_form_and_size_of_batch(form, size):
    order, model = LABELS.argsort(), mlp(64, 64, 10)
    data = TensorDataset(IMAGES[order], form(LABELS[order]))
    assert diagnose(model, DataLoader(data, size), loss=F.cross_entropy).findings[0].code == "bad_data"
    assert not diagnose(model, DataLoader(data, size, True), loss=F.cross_entropy).findings
    assert diagnose(model, data[:32][0], labels=data[:32][1], loss=F.cross_entropy).verdict is None


def test_a_stream_of_which_only_one_class_was_read_is_unclear():
    class Sorted(IterableDataset):
        def __iter__(self):
            return ((IMAGES[row % 999], row // 5000) for row in range(50_000))

    model = mlp(64, 64, 10)
    found = diagnose(model, DataLoader(Sorted(), 32))
    assert found.verdict is None and "60 batches" in found.checked
    assert any("are of one class" in each for each in found.unchecked)


def test_the_checks_that_a_failure_has_cut_short_are_not_listed():
    images, model = IMAGES.clone(), mlp(64, 64, 10)
    images[70, 0] = math.nan
    loader = DataLoader(TensorDataset(images, LABELS), 32)
    found = diagnose(model, loader, loss=F.cross_entropy, optimizer=optim.Adam(model.parameters()))
    assert (found.findings[0].code, found.checked) == ("bad_data", ("each layer's signal", "3 batches"))
