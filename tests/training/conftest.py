import numpy as np
import pytest
import torch
from PIL import Image

from skipscope.training.run_writer import RunWriter


@pytest.fixture(autouse=True)
def own_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("SKIPSCOPE_CACHE", str(tmp_path / "cache"))


@pytest.fixture(autouse=True)
def undrawn(request, monkeypatch):
    """Drawing takes longer than these runs do, so only tests that ask for `drawn` get a report."""
    if "drawn" not in request.fixturenames:
        monkeypatch.setattr(RunWriter, "draw", lambda *_: None)


@pytest.fixture
def drawn():
    pass


@pytest.fixture
def blobs():
    """Three classes that a line can separate."""
    labels = torch.arange(90) % 3
    return torch.randn(90, 6) + 4 * torch.eye(6)[labels], labels


@pytest.fixture
def pictures():
    labels = torch.arange(40) % 2
    return torch.randn(40, 3, 8, 8) + labels[:, None, None, None], labels


@pytest.fixture
def photos(tmp_path):
    """A folder of reddish, greenish and bluish images."""
    noise = np.random.default_rng(0)
    for channel, name in enumerate(["red", "grün", "<b>blue$"]):
        (tmp_path / "photos" / name).mkdir(parents=True)
        for number in range(8):
            pixels = noise.integers(0, 100, (12, 12, 3), dtype=np.uint8)
            pixels[..., channel] += 150
            Image.fromarray(pixels).save(tmp_path / "photos" / name / f"{number}.png")
    return tmp_path / "photos"
