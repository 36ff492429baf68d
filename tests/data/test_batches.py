import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from skipscope import InputError
from skipscope.data import Data, Tensors, fit_preprocessing, load_data, prepare, sample_batch
from skipscope.data.sets import match_classes

X = np.random.default_rng(0).integers(256, size=(6, 5, 4, 3), dtype=np.uint8)
Y = np.array([7, 3, 7, 3, 9, 9])


def counted(*counts):
    labels = torch.arange(len(counts)).repeat_interleave(torch.tensor(counts))
    inputs = torch.arange(len(labels), dtype=torch.float32)[:, None]
    return Data(name="set", train=Tensors(inputs, labels), classes=tuple("abcdef"[: len(counts)]))


def members(split):
    return set(split.inputs.flatten().tolist())


@pytest.mark.parametrize(
    "arrays",
    [
        {"x": X, "y": Y},
        {"arr_0": X, "arr_1": Y.astype(float)},
        {"Images": X.transpose(0, 3, 1, 2).astype(int), "Labels": Y[:, None], "class_weights": Y},
        {"X_train": X, "y_train": Y.astype(str), "X_test": X[:2], "y_test": Y[:2].astype(str)},
    ],
)
def test_npz_files_as_people_name_them(tmp_path, arrays):
    np.savez(tmp_path / "set.npz", **arrays)
    data = load_data(tmp_path / "set.npz")
    assert np.array_equal(data.train.inputs, X.transpose(0, 3, 1, 2))
    assert [int(data.classes[label]) for label in data.train.labels] == Y.tolist()
    assert data.test is None or data.test.labels.tolist() == [1, 0]


@pytest.mark.parametrize(
    ("arrays", "message"),
    [
        ({"p": X, "q": Y}, "Name the arrays"),
        ({"x": X, "y": Y[:2]}, "6 inputs"),
        ({"x": np.array([[0, 1], [np.nan, 2]])}, "Example 1 .* NaN"),
        ({"x": np.array([[{}]])}, "pickles are never loaded"),
        ({"x": Y}, "first axis"),
    ],
)
def test_bad_arrays(tmp_path, arrays, message):
    np.savez(tmp_path / "set.npz", **arrays)
    with pytest.raises(InputError, match=message):
        load_data(tmp_path / "set.npz")


@pytest.mark.parametrize("targets", [Y / 2, X[..., 0] > 99], ids=["regression", "segmentation"])
def test_targets_that_are_no_classes_serve_a_diagnosis_but_not_training(tmp_path, targets):
    np.savez(tmp_path / "set.npz", x=X, y=targets)
    data = load_data(tmp_path / "set.npz")
    sample = sample_batch(data)
    assert sample.labels is None and len(sample.inputs) == 6 and "left out" in sample.notes[0]
    with pytest.raises(InputError, match=r"no class labels.*whole number"):
        data.few_labels(1)


def test_token_ids_stay_as_they_are(tmp_path):
    np.save(tmp_path / "ids.npy", ids := np.arange(600).reshape(2, 300))
    data = load_data(tmp_path / "ids.npy")
    assert np.array_equal(sample_batch(data, vocabulary=600).inputs, ids)
    assert np.array_equal(prepare(data.train.inputs, fit_preprocessing(data, tokens=True)), ids)
    with pytest.raises(InputError, match="from 0 to 99"):
        sample_batch(data, vocabulary=100)


@given(st.lists(st.integers(3, 20), min_size=1, max_size=6), st.integers(0, 99))
def test_subsets_are_balanced_nested_and_seeded(counts, seed):
    data = counted(*counts)
    two, three = (data.few_labels(k, seed=seed).train for k in (2, 3))
    assert three.labels.bincount().tolist() == [3] * len(counts)
    assert torch.equal(data.train.labels[three.inputs[:, 0].long()], three.labels)
    assert members(two) < members(three) == members(data.few_labels(3, seed=seed).train)

    held = data.with_validation(0.25, seed=seed)
    assert members(held.train) ^ members(held.test) == members(data.train)
    assert held.test.labels.bincount().tolist() == [round(count / 4) for count in counts]


def test_seeds_differ_and_a_rare_class_is_named():
    assert members(counted(50, 50).few_labels(5).train) != members(
        counted(50, 50).few_labels(5, seed=1).train
    )
    with pytest.raises(InputError, match=r"'b' .* only 2"):
        counted(9, 2).few_labels(3)


def test_classes_are_matched_by_name():
    assert match_classes(counted(1, 2), ["z", "B, bee", "a"]).train.labels.tolist() == [2, 1, 1]
    with pytest.raises(InputError, match=r"'b' .* matches none"):
        match_classes(counted(1, 2), ["a", "c"])


def test_tables_are_standardised_by_column_and_images_by_channel():
    table = torch.randn(99, 3) * torch.tensor([1e3, 1e-3, 0]) + 0.1
    images = (torch.rand(9, 3, 4, 4) * torch.tensor([50, 100, 250]).view(3, 1, 1)).byte()
    for inputs, expected in ((table, [1, 1, 0]), (images, [1, 1, 1])):
        ready = prepare(inputs, fit_preprocessing(Data(name="set", train=Tensors(inputs))))
        std, mean = torch.std_mean(ready.transpose(0, 1).flatten(1), 1, correction=0)
        assert std.tolist() == pytest.approx(expected, abs=1e-3) and mean.abs().max() < 1e-3


@pytest.mark.parametrize(
    ("shape", "what"),
    [
        ((64,), "digits"),
        ((784,), "digits, resized"),
        ((1, 28, 28), "digits, resized"),
        ((30,), "projected"),
        ((3, 32, 48), "photos"),
        ((3072,), "photos"),
        ((16, 8), "noise"),
        ((5, 9, 9), "noise"),
    ],
)
def test_synthetic_inputs_fit_the_model_and_say_what_they_are(shape, what):
    state = torch.get_rng_state()
    sample = sample_batch(shape=shape, size=24)
    assert torch.equal(state, torch.get_rng_state())
    assert sample.inputs.shape == (24, *shape) and len(sample.inputs.unique(dim=0)) == 24
    assert sample.inputs.square().mean().sqrt().item() == pytest.approx(1, abs=0.2)
    assert "synthetic inputs" in sample.notes[0] and what in sample.notes[0]


def test_made_up_token_ids():
    sample = sample_batch(vocabulary=5, shape=(7,), size=20)
    assert sample.inputs.shape == (20, 7) and sample.inputs.unique().tolist() == [0, 1, 2, 3, 4]
    assert "made-up" in sample.notes[0]


def test_a_sample_of_real_data_spreads_over_the_classes():
    sample = sample_batch(counted(200, 5, 5), size=12)
    assert sample.labels.bincount().tolist() == [4, 4, 4] and not sample.notes
    assert sample_batch(counted(5, 5, 5), outputs=2).labels is None
    with pytest.raises(InputError, match=r"shape \(1,\), but the model takes \(9,\)"):
        sample_batch(counted(5, 5), shape=(9,))
    with pytest.raises(InputError, match="at most"):
        sample_batch(shape=(3, 224, 224), size=10**6)


def test_the_loader_starts_with_the_sample_and_repeats_no_example():
    inputs = torch.arange(50.0)[:, None].repeat(1, 3)
    data = Data(name="rows", train=Tensors(inputs, torch.arange(50) % 2), classes=("even", "odd"))
    sample = sample_batch(data, size=8)
    batches = list(sample.loader)
    assert torch.equal(batches[0][0], sample.inputs)
    rows = torch.cat([x[:, 0] for x, _ in batches]) * inputs[:, 0].std(correction=0) + 24.5
    assert len(rows.round().unique()) == len(rows) == 48
    assert torch.equal(rows.round().long() % 2, torch.cat([y for _, y in batches]))
    assert sample_batch(shape=(5,)).loader is None
