import json
import struct
import unicodedata
import zlib
from dataclasses import replace

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image
from torchvision.transforms import InterpolationMode
from torchvision.transforms import functional as reference

from skipscope import InputError
from skipscope.data import load_data, prepare, sample_batch
from skipscope.data.images import read_image
from skipscope.data.preprocessing import IMAGENET
from skipscope.data.sets import match_classes

SMALL = replace(IMAGENET, shape=(3, 32, 48), crop=1.0)
RAMP = np.add.outer(np.linspace(0, 200, 32), np.linspace(0, 55, 48)).astype(np.uint8)


def fill(root, *names):
    for name in names:
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        Image.fromarray(RAMP).save(root / name, "PNG")
    return root


def rotated(path):
    exif = Image.Exif()
    exif[0x0112] = 6
    Image.fromarray(RAMP).rotate(90, expand=True).save(path, exif=exif, quality=95)


FORMS = {
    "grey.png": Image.fromarray(RAMP).save,
    "palette.gif": Image.fromarray(RAMP).convert("P").save,
    "alpha.png": Image.fromarray(RAMP).convert("RGBA").save,
    "cmyk.jpg": Image.fromarray(RAMP).convert("CMYK").save,
    "16-bit.png": Image.fromarray(RAMP.astype(np.uint16) * 257).save,
    "12-bit.tif": Image.fromarray(RAMP.astype(np.uint16) * 16).save,
    "float.tif": Image.fromarray(RAMP.astype(np.float32) / 255).save,
    "ink on nothing.png": Image.fromarray(np.dstack([RAMP * 0, 255 - RAMP])).save,
    "rotated.jpg": rotated,
}


@pytest.mark.parametrize("name", FORMS)
def test_every_kind_of_image_loads_upright_with_its_contrast(name, tmp_path):
    FORMS[name](tmp_path / name)
    batch, _ = next(iter(torch.utils.data.DataLoader(load_data(tmp_path).train.fitted(SMALL))))
    assert batch.shape == (1, 3, 32, 48)
    assert np.abs(batch.numpy().astype(int) - RAMP).max() <= 4


@given(st.integers(20, 120), st.integers(20, 120), st.sampled_from(["bilinear", "bicubic"]))
def test_resizing_and_cropping_equal_torchvisions(tmp_path_factory, width, height, interpolation):
    image = Image.fromarray(np.random.default_rng(0).integers(256, size=(height, width, 3), dtype=np.uint8))
    image.save(path := tmp_path_factory.getbasetemp() / "noise.png")
    preprocessing = replace(IMAGENET, shape=(3, 28, 28), interpolation=interpolation)
    theirs = reference.center_crop(reference.resize(image, 32, InterpolationMode(interpolation)), 28)
    theirs = reference.normalize(reference.to_tensor(theirs), IMAGENET.mean, IMAGENET.std)
    torch.testing.assert_close(prepare(read_image(path, preprocessing)[None], preprocessing)[0], theirs)


def test_augmentation_follows_torchs_seed(tmp_path):
    split = load_data(fill(tmp_path, "a.png")).train.fitted(SMALL, augment=True)
    crops = []
    for seed in (0, 0, 1):
        torch.manual_seed(seed)
        crops.append(split[0][0])
    assert torch.equal(crops[0], crops[1]) and not torch.equal(crops[0], crops[2])


def test_clutter_changes_neither_classes_nor_labels(tmp_path):
    fill(tmp_path, "cat/1.JPG", "cat/deeper/2.png", "犬/ワン.jpeg", "Zebra/1.png")
    fill(tmp_path, ".ipynb_checkpoints/1.png", "cat/._1.JPG", "cat/.thumbs/1.png", "__MACOSX/cat/1.png")
    for clutter in ("Thumbs.db", "cat/Thumbs.db", "cat/.DS_Store", "notes.txt"):
        (tmp_path / clutter).write_text("clutter")
    (tmp_path / "empty").mkdir()
    (tmp_path / "cat" / "loop").symlink_to(tmp_path)
    data = load_data(tmp_path)
    assert data.classes == ("Zebra", "cat", "犬")
    assert data.train.labels.tolist() == [0, 1, 1, 2]
    assert data.shape == (1, 32, 48) and data.test is None


def test_a_validation_folder_shares_the_training_labels(tmp_path):
    decomposed = unicodedata.normalize("NFD", "café")
    fill(tmp_path / "set", "Train/bar/1.png", "Train/café/1.png", f"val/{decomposed}/1.png")
    data = load_data(tmp_path)
    assert data.classes == ("bar", "café") and data.test.labels.tolist() == [1]
    with pytest.raises(InputError, match="'pub'"):
        load_data(fill(tmp_path, "set/val/pub/1.png"))


def test_train_can_be_a_class(tmp_path):
    assert load_data(fill(tmp_path, "car/1.png", "train/1.png")).classes == ("car", "train")


def test_a_folder_without_classes_and_one_without_images(tmp_path):
    with pytest.raises(InputError, match="no images"):
        load_data(tmp_path)
    sample = sample_batch(load_data(fill(tmp_path, "1.png", "2.png")), shape=(64,))
    assert sample.inputs.shape == (2, 64) and sample.labels is None


def test_a_truncated_image_is_named_when_it_is_read(tmp_path):
    path = fill(tmp_path, "a/1.png", "a/cut.png") / "a" / "cut.png"
    path.write_bytes(path.read_bytes()[:70])
    split = load_data(tmp_path).train
    assert split[0][0].shape == (1, 32, 48)
    with pytest.raises(InputError, match=r"cut\.png"):
        split[1]


@pytest.mark.parametrize("side", [12_500, 100_000])
def test_an_oversized_image_is_refused_from_its_header(tmp_path, side):
    content = (path := fill(tmp_path, "huge.png") / "huge.png").read_bytes()
    header = b"IHDR" + struct.pack(">II", side, side) + content[24:29]
    path.write_bytes(content[:12] + header + struct.pack(">I", zlib.crc32(header)) + content[33:])
    with pytest.raises(InputError, match=r"huge\.png has more than .* pixels"):
        read_image(path, IMAGENET)


def test_a_long_strip_is_cropped_before_it_is_enlarged(tmp_path):
    Image.new("L", (500_000, 1), 7).save(tmp_path / "strip.png")
    assert read_image(tmp_path / "strip.png", IMAGENET).unique().tolist() == [7]


def test_wordnet_folders_follow_the_index_file(tmp_path):
    fill(tmp_path, "images/n01440764/1.png", "images/n01484850/1.png")
    index = {"0": ["n01440764", "tench"], "2": ["n01484850", "shark"]}
    (tmp_path / "imagenet_class_index.json").write_text(json.dumps(index))
    for source in (tmp_path, tmp_path / "images"):
        data = match_classes(load_data(source), [f"class {n}" for n in range(1000)])
        assert data.train.labels.tolist() == [0, 2]
