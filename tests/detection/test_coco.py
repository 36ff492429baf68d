import json
import shutil

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.extra.numpy import arrays
from PIL import Image

from skipscope import InputError
from skipscope.data.coco import masks
from skipscope.data.coco.targets import mirrored, to_example
from skipscope.detection import read_coco

LABELS = {3: 1, 17: 2, 40: 3}


@pytest.mark.parametrize("flip", [False, True])
def test_targets_cover_their_objects_in_every_encoding(shapes, flip):
    data = read_coco(shapes, split="train")
    assert list(data.categories.items()) == [(3, "red"), (17, "blue"), (40, "unseen")]
    counts = []
    for scene in data.scenes:
        image, target = to_example(scene, LABELS, (48, 64), with_masks=True)
        image, target = mirrored(image, target) if flip else (image, target)
        assert image.shape == (3, 48, 64)
        counts.append(len(target["boxes"]))
        for box, mask in zip(target["boxes"].int(), target["masks"], strict=True):
            left, top, right, bottom = box
            painted = (image == image[:, top, left, None, None]).all(0)
            assert torch.equal(mask.bool(), painted)
            assert mask[top:bottom, left:right].sum() == mask.sum() == (right - left) * (bottom - top)
    assert counts == [2, 2, 2, 2, 1, 0]


def test_a_large_image_shrinks_with_its_targets(shapes):
    scene = read_coco(shapes).scenes[0]
    _, full = to_example(scene, LABELS, (48, 64), with_masks=True)
    image, half = to_example(scene, LABELS, (24, 100), with_masks=True)
    assert image.shape == (3, 24, 32)
    assert torch.equal(half["boxes"], full["boxes"] / 2)
    assert torch.equal(half["masks"], full["masks"][:, 1::2, 1::2])


@settings(max_examples=60, deadline=None, derandomize=True)
@given(arrays(bool, st.tuples(st.integers(1, 70), st.integers(1, 70))))
def test_run_lengths_survive_checking(pixels):
    checked = masks.validated(masks.encode(pixels), *pixels.shape)
    assert np.array_equal(masks.decode(masks.to_rle(checked, *pixels.shape)), pixels)


def first(key, **fields):
    return lambda document: document[key][0].update(fields)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (first("images", file_name="gone.png"), "gone.png is missing"),
        (first("images", width=640), "0.png is 64×48"),
        (first("images", id=93), "2 images .* the id 93"),
        (first("annotations", image_id=5), "annotation 1 .* image_id, 5"),
        (first("annotations", category_id=4), "annotation 1 .* category_id, 4"),
        (first("annotations", bbox=[9, 9, -4, 4]), "negative size"),
        (first("annotations", bbox=[9, 9, 4]), r"annotations\[0\].bbox"),
        (first("annotations", bbox=[9, 9, 4, float("nan")]), "finite"),
        (first("annotations", segmentation=[[1, 2, 3]]), "x, y pairs"),
        (first("annotations", segmentation=[[0, 0, 1e9, 0, 5, 5]]), "far outside"),
        (first("annotations", segmentation={"size": [48, 64], "counts": "0a"}), "do not add up"),
        (first("annotations", segmentation={"size": [64, 48], "counts": [3072]}), "has the size"),
        (lambda d: [a.update(bbox=[0.1, 0.1, 0.5, 0.5]) for a in d["annotations"]], "fractions"),
        (lambda d: d.pop("categories"), 'no list "categories"'),
    ],
)
def test_faults_are_named(edited, change, message):
    with pytest.raises(InputError, match=message):
        read_coco(edited(change))


@pytest.mark.parametrize("box", [[9, 9, 0, 4], [64, 9, 4, 4]])
def test_a_box_of_zero_size_is_named_and_not_trained_on(edited, box):
    data = read_coco(edited(first("annotations", bbox=box)))
    assert "zero size" in data.notes[0]
    assert "annotation 1 in 0.png" in data.notes[0]
    assert to_example(data.scenes[0], LABELS, (48, 64), with_masks=True)[1]["labels"].tolist() == [2]


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_loose_export_reads_as_the_clean_one(shapes, edited, encoding):
    def loosen(document):
        for image in document["images"]:
            image.update(id=str(image["id"]), file_name="train2017\\" + image["file_name"], width=None)
        for each in document["annotations"]:
            each.update(id=0, bbox=list(map(str, each["bbox"])), iscrowd=bool(each["iscrowd"]), area=None)

    clean, path = read_coco(shapes, split="train"), edited(loosen)
    path.write_text(json.dumps(json.loads(path.read_text()), indent=1), encoding, newline="\r\n")
    assert read_coco(path).fingerprint() == clean.fingerprint()


def test_layouts(shapes, tmp_path):
    for split, name in (("train2017", "train"), ("val2017", "valid")):
        shutil.copytree(shapes / split, tmp_path / "export" / name)
        shutil.copy(shapes / f"annotations/instances_{split}.json", tmp_path / f"export/{name}/_labels.json")
    (shapes / "annotations/captions_val2017.json").write_text("{}")
    for split in ("train", "val", None):
        assert (
            read_coco(tmp_path / "export", split=split).fingerprint()
            == read_coco(shapes, split=split).fingerprint()
        )
    assert "val2017" in read_coco(shapes).path.name
    with pytest.raises(InputError, match="is the test split"):
        read_coco(shapes, split="test")
    moved = (shapes / "val2017").rename(tmp_path / "elsewhere")
    with pytest.raises(InputError, match="--images"):
        read_coco(shapes)
    assert len(read_coco(shapes, images=moved, limit=2).scenes) == 2


@pytest.mark.parametrize("size", [(48, 64), (64, 48)])
def test_a_turned_photo_is_read_as_it_was_annotated(shapes, edited, size):
    exif = Image.Exif()
    exif[0x0112] = 6
    Image.new("RGB", (64, 48)).save(shapes / "train2017/turned.jpg", exif=exif)
    turned = {"id": 1, "file_name": "turned.jpg", "width": size[0], "height": size[1]}
    assert read_coco(edited(lambda d: d["images"].append(turned))).scenes[-1].picture().size == size
