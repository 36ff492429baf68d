"""Arrays in a .npz file: one scale for all of them, and notes on what is doubtful or left out."""

import numpy as np
import pytest
import torch

from skipscope.data import fit_preprocessing, load_data, prepare

X, Y = np.ones((6, 4), np.float32), np.arange(6) % 3


@pytest.fixture
def load(tmp_path):
    def save_and_load(**arrays):
        np.savez(tmp_path / "set.npz", **arrays)
        return load_data(tmp_path / "set.npz")

    return save_and_load


@pytest.mark.parametrize("shape", [(8, 8), (3, 8, 8)])
def test_a_dark_part_of_16_bit_arrays_keeps_their_scale(load, shape):
    bright = np.random.default_rng(0).integers(4096, size=(6, *shape), dtype=np.uint16)
    data = load(x_train=bright, x_test=bright // 32)
    assert np.array_equal(data.test.inputs, bright // 32)
    preprocessing = fit_preprocessing(data)
    later = load(x=bright // 32).train.inputs
    torch.testing.assert_close(prepare(later, preprocessing), prepare(data.test.inputs, preprocessing))


@pytest.mark.parametrize(
    ("arrays", "note"),
    [
        ({"x": X, "species": Y}, "left out: species."),
        ({"x": X, "y": Y, "x_val": X, "y_val": Y, "x_test": X, "y_test": Y}, "left out: x_val, y_val."),
        ({"x_train": X, "x_test": X, "y_test": Y}, "left out: y_test."),
        ({"x": X, "y": np.array(["a", "b", np.nan])[Y]}, "may mark a gap are taken as classes: 'nan'"),
        ({"x": X, "y": 1e20 + Y * 1e10}, "targets of set.npz are left out"),
    ],
)
def test_what_is_doubtful_or_left_out_gets_a_note(load, arrays, note):
    assert note in load(**arrays).notes[0]


def test_names_may_be_utf8_bytes(load):
    assert load(x=X, y=np.char.encode(np.array(["ash", "oak", "érable"])[Y])).classes == (
        "ash",
        "oak",
        "érable",
    )
