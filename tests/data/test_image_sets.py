"""A set of images as a whole: the scale of 16-bit pixels, and notes on what is not read."""

import json
import struct
import zlib
from contextlib import nullcontext
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image
from pydantic import TypeAdapter

import skipscope
from skipscope import InputError, Preprocessing, detection
from skipscope.data import load_data
from skipscope.data.coco.scenes import Scene
from skipscope.data.preparing import take
from skipscope.loading.detector_batch import scaled_for
from skipscope.training import classify_images as classifying

RAMP = np.tile(np.linspace(0, 1, 8), (8, 1))
HEIC = b"\0\0\0\x18ftypheic\0\0\0\0mif1heic" + bytes(99)


def ramps(root, *tops, dtype="uint16"):
    """An image for each brightest value, in two classes."""
    for number, top in enumerate(tops):
        (folder := root / "ab"[2 * number // len(tops)]).mkdir(parents=True, exist_ok=True)
        Image.fromarray((RAMP * top).astype(dtype)).save(folder / f"{number}.tif")
    return root


def brightest(split):
    return take(split, torch.arange(len(split))).flatten(1).amax(1).tolist()


@given(
    st.lists(st.integers(1, 65535), min_size=2, max_size=5), st.sampled_from(["uint16", "int32", "float32"])
)
def test_a_set_has_one_scale(tmp_path_factory, tops, dtype):
    data = load_data(ramps(tmp_path_factory.mktemp("set"), *tops, dtype=dtype))
    white = 2 ** max(tops).bit_length() - 1
    assert brightest(data.train) == pytest.approx([255 * top / white for top in tops], abs=0.51)
    assert f"0 to {white:,}" in data.notes[0]


@pytest.mark.parametrize(("low", "span"), [(0, 0.001), (290, 4), (-50, 0.01)])
def test_a_narrow_range_of_floats_keeps_its_contrast(tmp_path, low, span):
    for name, fraction in (("a", 0.2), ("b", 1)):
        Image.fromarray((low + RAMP * span * fraction).astype("float32")).save(tmp_path / f"{name}.tif")
    assert brightest(load_data(tmp_path).train) == [51, 255]


def png(pixels):
    height, width, channels = pixels.shape
    rows = pixels.astype(">u2").reshape(height, -1).view(np.uint8)
    filtered = np.c_[np.full(height, 2, np.uint8), np.diff(rows, axis=0, prepend=np.uint8(0))]
    chunks = (
        b"IHDR" + struct.pack(">IIBBBBB", width, height, 16, {2: 4, 3: 2, 4: 6}[channels], 0, 0, 0),
        b"IDAT" + zlib.compress(filtered.tobytes()),
        b"IEND",
    )
    framed = (
        struct.pack(">I", len(each) - 4) + each + struct.pack(">I", zlib.crc32(each)) for each in chunks
    )
    return b"\x89PNG\r\n\x1a\n" + b"".join(framed)


def tiff(pixels, order="<", *, deflate=False, planar=1):
    body = pixels.astype(f"{order}u2").tobytes()
    body = zlib.compress(body) if deflate else body
    tags = {
        256: 8,
        257: 8,
        258: 16,
        259: 8 if deflate else 1,
        262: 2,
        273: 8,
        277: 3,
        279: len(body),
        284: planar,
    }
    entries = b"".join(struct.pack(f"{order}HHIHH", tag, 3, 1, value, 0) for tag, value in tags.items())
    start = (b"II" if order == "<" else b"MM") + struct.pack(f"{order}HI", 42, 8 + len(body))
    return start + body + struct.pack(f"{order}H", len(tags)) + entries + bytes(4)


TWELVE_BITS = np.random.default_rng(0).integers(4096, size=(8, 8, 3))
OPAQUE = np.full((8, 8), 65535)
DEEP_COLOUR = {
    "rgb.png": png(TWELVE_BITS),
    "alpha.png": png(np.dstack([TWELVE_BITS, OPAQUE])),
    "grey and alpha.png": png(np.dstack([TWELVE_BITS[..., 0], OPAQUE])),
    "little-endian.tif": tiff(TWELVE_BITS),
    "big-endian.tif": tiff(TWELVE_BITS, ">"),
    "deflated.tif": tiff(TWELVE_BITS, ">", deflate=True),
    "rgb.ppm": b"P6 8 8 65535\n" + TWELVE_BITS.astype(">u2").tobytes(),
}


@pytest.mark.parametrize("name", DEEP_COLOUR)
def test_16_bit_colour_is_scaled_as_grey_is(tmp_path, name):
    (path := tmp_path / name).write_bytes(DEEP_COLOUR[name])
    expected = np.rint(TWELVE_BITS[..., [0, 0, 0] if "grey" in name else [0, 1, 2]] * (255 / 4095))
    split = load_data(tmp_path).train
    assert split.preprocessing.pixel_range == (0, 4095)
    assert np.array_equal(split[0][0].permute(1, 2, 0), expected)
    assert np.array_equal(Scene(id=1, path=path, width=8, height=8).picture(), expected)


def test_16_bit_colour_shares_the_scale_of_its_set(tmp_path):
    for name, top in (("a.png", 819), ("b.png", 4095)):
        (tmp_path / name).write_bytes(png(np.full((8, 8, 3), top)))
    assert brightest(load_data(tmp_path).train) == [51, 255]


@pytest.mark.parametrize("top", [1, 60_000])
def test_floats_and_integers_in_other_units_are_refused(tmp_path, top):
    ramp = np.linspace(0, 1, 64).reshape(8, 8)
    for name, pixels in (("a", (ramp * top).astype(np.float32)), ("b", (ramp * 60_000).astype(np.uint16))):
        (tmp_path / name).mkdir()
        Image.fromarray(pixels).save(tmp_path / name / "0.tif")
    with pytest.raises(InputError, match="same units") if top == 1 else nullcontext():
        assert len(load_data(tmp_path).train) == 2


def test_16_bit_colour_in_planes_is_refused(tmp_path):
    (tmp_path / "planes.tif").write_bytes(tiff(TWELVE_BITS, planar=2))
    with pytest.raises(InputError, match="separate planes"):
        load_data(tmp_path).train[0]


@pytest.mark.parametrize("shape", [[3, 8, 8], [192]])
def test_a_run_that_was_stored_without_colour_bits_reads_the_upper_eight(tmp_path, shape):
    (path := tmp_path / "a.png").write_bytes(png(TWELVE_BITS))
    stored = json.dumps({"shape": shape, "mean": [0], "std": [1], "pixel_range": None})
    old = TypeAdapter(Preprocessing).validate_json(stored)
    assert np.array_equal(load_data(tmp_path).train.fitted(old)[0][0].permute(1, 2, 0), TWELVE_BITS >> 8)
    (scene,) = scaled_for(SimpleNamespace(preprocessing=old), [Scene(id=1, path=path, width=8, height=8)])
    assert np.array_equal(scene.picture(), TWELVE_BITS >> 8)


@pytest.mark.parametrize("model", ["mlp-2", "cifar-resnet8"])
def test_a_run_reads_later_files_by_its_own_scale(model, tmp_path):
    skipscope.train(model, ramps(tmp_path / "set", 500, 900, 3000, 4095), out=tmp_path / "run", epochs=1)
    loaded, later = skipscope.load_model(tmp_path / "run"), load_data(ramps(tmp_path / "later", 819, 9000))
    assert brightest(later.train.fitted(loaded.preprocessing)) == [51, 255]
    chosen, notes = classifying.choose_preprocessing(loaded, later.train.paths)
    assert chosen.pixel_range == (0, 4095) and "clipped" in notes[-1]
    dark = load_data(ramps(tmp_path / "dark", 1, 1, dtype="float32"))
    assert "black" in classifying.choose_preprocessing(loaded, dark.train.paths)[1][-1]


def test_a_run_stored_without_a_scale_scales_each_image(tmp_path):
    adapter, split = TypeAdapter(Preprocessing), load_data(ramps(tmp_path, 1023, 4095)).train
    new = Preprocessing(shape=(1, 8, 8), mean=(0.0,), std=(1.0,))
    old = adapter.validate_json('{"shape": [1, 8, 8], "mean": [0], "std": [1]}')
    for preprocessing, expected in ((new, [64, 255]), (old, [255, 255])):
        assert brightest(split.fitted(adapter.validate_json(adapter.dump_json(preprocessing)))) == expected


def test_a_detector_keeps_its_scale(tmp_path, monkeypatch):
    ramps(tmp_path, 819, 4095)
    images = [{"id": n, "file_name": f"{'ab'[n]}/{n}.tif"} for n in range(2)]
    boxes = [{"id": n, "image_id": n, "category_id": 1, "bbox": [1, 1, 5, 5]} for n in range(2)]
    document = {"images": images, "annotations": boxes, "categories": [{"id": 1, "name": "ramp"}]}
    (path := tmp_path / "boxes.json").write_text(json.dumps(document))
    seen, picture = set(), Scene.picture

    def watched(scene):
        seen.add(np.array(result := picture(scene)).max())
        return result

    monkeypatch.setattr(Scene, "picture", watched)
    options = {"min_size": 32, "max_size": 32, "width": 8}
    detection.train("faster-rcnn-cifar-resnet8", path, options=options, epochs=1, out=tmp_path / "run")
    assert seen == {51, 255}
    seen.clear()
    detection.predict(tmp_path / "run", tmp_path / "a")
    assert seen == {51}


def test_whatever_is_not_read_is_counted(tmp_path):
    for part in ("train", "val", "test"):
        ramps(tmp_path / part, 9, 9, dtype="uint8")
    for name in ("train/a/1.HEIC", "val/b/2.heic", "train/list.txt", "README", "train/a/Thumbs.db"):
        (tmp_path / name).write_bytes(HEIC)
    page = Image.new("L", (8, 8))
    page.save(tmp_path / "train/a/pages.tif", save_all=True, append_images=[page])
    folders, files, pages = load_data(tmp_path).notes
    assert folders.endswith("left out: test.")
    assert "2 .heic, 1 without a suffix, 1 .txt." in files and "Convert HEIC" in files
    assert "first page" in pages and "pages.tif" in pages
    assert load_data(tmp_path / "train/a/pages.tif").notes == (pages,)


@pytest.mark.parametrize("name", ["photo.HEIC", "photo.jpg"])
def test_heic_is_named_as_the_cause(name, tmp_path):
    (tmp_path / name).write_bytes(HEIC)
    with pytest.raises(InputError, match=r"HEIC.* JPEG"):
        load_data(tmp_path)
