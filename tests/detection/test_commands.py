import json
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image
from pycocotools.coco import COCO
from pycocotools.cocoeval import COCOeval
from typer.testing import CliRunner

from skipscope import InputError, detection, load_model
from skipscope._utils.devices import resolve_device
from skipscope.cli.app import build
from skipscope.data.coco import masks
from skipscope.detection.drawing import draw_detections

SAMPLE = Path(__file__).parents[1] / "samples" / "run-v1-detector"
MODEL = "mask-rcnn-cifar-resnet8"
OPTIONS = {"min_size": 48, "width": 16, "anchor_size": 8, "proposals": 30, "box_batch_size_per_image": 16}
QUICK = {"options": OPTIONS, "epochs": 2, "limit": 2, "batch_size": 1, "tensorboard": False}


def skipscope(*words, status=0):
    result = CliRunner().invoke(build(), list(map(str, words)), catch_exceptions=False)
    assert result.exit_code == status, result.stderr
    return json.loads(result.stdout) if "--json" in words else result.stdout + result.stderr


@pytest.fixture(scope="module")
def run(tmp_path_factory, make_shapes):
    root = tmp_path_factory.mktemp("detect")
    options = [word for name, value in OPTIONS.items() for word in ("-o", f"{name}={value}")]
    recipe = ["--epochs", 24, "--batch-size", 1, "--lr", 3e-3, "--set", "validate_every=24"]
    recipe += ["--set", "checkpoint_seconds=600", "--set", "tensorboard=false", "--set", "precision=float32"]
    said = skipscope(
        "detect",
        "train",
        MODEL,
        "--data",
        make_shapes(root / "shapes"),
        "--out",
        root / "run",
        *options,
        *recipe,
    )
    assert "Masks: mAP" in said
    return root / "run"


def test_a_run_learns_and_the_coco_tools_agree_on_its_results(run, shapes, tmp_path):
    scores = skipscope("detect", "evaluate", run, "--data", shapes, "--json")
    assert min(scores["box_map50"], scores["mask_map50"]) > 0.5
    skipscope("detect", "predict", run, "--data", shapes, "--out", tmp_path / "out")
    truth = COCO(shapes / "annotations/instances_val2017.json")
    for name, kind in (("box", "bbox"), ("mask", "segm")):
        tool = COCOeval(truth, truth.loadRes(str(tmp_path / "out/results.json")), kind)
        tool.evaluate()
        tool.accumulate()
        tool.summarize()
        assert [scores[f"{name}_map"], scores[f"{name}_map50"]] == pytest.approx(tool.stats[:2], abs=1e-12)


def test_predictions_are_the_models_own(run, shapes, tmp_path):
    results = detection.predict(
        run, [shapes / "val2017/0.png", shapes / "train2017/0.png"], out=tmp_path / "out"
    )
    assert {path.name for path in (tmp_path / "out").iterdir()} == {"1-0.jpg", "2-0.jpg", "results.json"}
    device = resolve_device()  # a GPU rounds its convolutions otherwise, which may change the detections
    with torch.no_grad():
        own = load_model(run).model.to(device)([detection.read_coco(shapes).scenes[0].pixels().to(device)])[0]
    first = [result for result in results if result["image_id"] == 1]
    assert [r["category_id"] for r in first] == [[None, 3, 17, 40][label] for label in own["labels"]]
    found, expected = (
        np.array([masks.decode(r["segmentation"]) for r in first]),
        own["masks"][:, 0].cpu().numpy(),
    )
    assert np.array_equal(found[abs(expected - 0.5) > 1e-4], expected[abs(expected - 0.5) > 1e-4] > 0.5)


def test_categories_are_matched_by_name(run, shapes, edited):
    def renumber(document):
        for each in document["categories"]:
            each.update(id=50 - each["id"], name=each["name"].upper())
        for each in document["annotations"]:
            each["category_id"] = 50 - each["category_id"]

    before = detection.evaluate(run, shapes / "annotations/instances_train2017.json")
    assert detection.evaluate(run, edited(renumber)).mask_map == pytest.approx(before.mask_map)
    renamed = edited(lambda document: document["categories"][0].update(name="navy"))
    assert "navy" in detection.evaluate(run, renamed).notes[0]
    tuned = detection.train(run, renamed, epochs=1, limit=2)
    assert "Replaced" in tuned.notes[0]
    assert tuned.classes == ("UNSEEN", "navy", "RED")


def test_the_sample_of_version_1_still_detects(shapes):
    scores = detection.evaluate(SAMPLE, shapes)
    assert min(scores.box_map50, scores.mask_map50) > 0.5
    assert load_model(SAMPLE).class_ids == ("3", "17", "40")


def test_a_result_of_train_keeps_its_categories(shapes):
    options = OPTIONS | {"box_score_thresh": 0.0}
    trained = detection.train(
        MODEL, shapes, options=options, config=SAMPLE / "config.toml", epochs=1, limit=2
    )
    assert trained.recipe.lr == 0.004
    found = detection.predict(trained, shapes / "val2017/0.png")
    assert found
    assert {(r["category_id"], r["category_name"]) for r in found} <= {
        (3, "red"),
        (17, "blue"),
        (40, "unseen"),
    }


def test_a_resumed_run_equals_an_unbroken_one(shapes, tmp_path):
    def interrupt(task, done, total):
        if task.startswith("Epoch") and done == 3:
            raise KeyboardInterrupt

    unbroken = detection.train(MODEL, shapes, **QUICK)
    with pytest.raises(KeyboardInterrupt):
        detection.train(MODEL, shapes, out=tmp_path / "run", progress=interrupt, **QUICK)
    with pytest.raises(InputError, match="other data"):
        detection.train(MODEL, shapes, out=tmp_path / "run", resume=True, limit=3)
    resumed = detection.train(MODEL, shapes, out=tmp_path / "run", resume=True, limit=2)
    torch.testing.assert_close(resumed.model.state_dict(), unbroken.model.state_dict(), rtol=0, atol=0)


def test_data_without_masks_needs_a_detector_without_them(edited):
    path = edited(lambda document: [each.pop("segmentation") for each in document["annotations"]])
    with pytest.raises(InputError, match="faster-rcnn"):
        detection.train(MODEL, path, **QUICK)
    trained = detection.train("faster-rcnn-cifar-resnet8", path, **QUICK)
    assert detection.evaluate(trained.model, path).mask_map is None


@pytest.mark.parametrize("mode", ["--train", "--eval"])
def test_diagnose(run, shapes, mode):
    assert skipscope("diagnose", run, mode, "--data", shapes, "--json")["verdict"] != "failing"


def test_a_trial_trains_on_the_boxes(run, shapes):
    trial = skipscope("diagnose", run, "--data", shapes, "--steps", 2, "--batch-size", 2, "--json")["trial"]
    assert (len(trial["losses"]), max(trial["lr"])) == (2, 2e-4)
    assert "COCO's format" in skipscope("diagnose", run, "--data", "digits", "--steps", 2, status=2)


def test_refusals(run, shapes, tmp_path):
    out, picture = ("--out", tmp_path / "out"), shapes / "val2017/0.png"
    for words, message in [
        (("detect", "evaluate", MODEL, "--data", shapes), "untrained"),
        (("detect", "evaluate", "cifar-resnet8", "--data", shapes), "not a Faster R-CNN"),
        (("detect", "train", MODEL, "--data", shapes, *out, "--set", "repair=true"), "classifiers only"),
        (("detect", "predict", run, *out), "either images"),
        (("detect", "predict", run, tmp_path / "gone.png", *out), "gone.png"),
        (("detect", "predict", run, picture, "--out", picture.parent), "could replace"),
        (("evaluate", run, "--data", "digits"), "skipscope detect"),
        (("classify", run, picture), "skipscope detect"),
    ]:
        assert message in skipscope(*words, status=2)
    assert not (tmp_path / "out").exists()


@pytest.mark.parametrize("command", ["train", "evaluate", "predict"])
def test_without_the_coco_tools_the_message_says_what_to_install(shapes, tmp_path, monkeypatch, command):
    monkeypatch.setitem(sys.modules, "pycocotools.mask", None)
    out = () if command == "evaluate" else ("--out", tmp_path / "out")
    said = skipscope("detect", command, MODEL, "--data", shapes, *out, status=2)
    assert "pip install pycocotools" in said


def test_a_mask_tints_only_its_own_pixels():
    pixels = np.zeros((200, 200), bool)
    pixels[100:150, 60:100] = True
    result = {
        "bbox": [50, 60, 100, 100],
        "score": 0.9,
        "category_name": "a\nb",
        "segmentation": masks.encode(pixels),
    }
    drawn = np.array(draw_detections(Image.new("RGB", (200, 200)), [result])).any(-1)
    assert np.array_equal(drawn[62:158, 52:148], pixels[62:158, 52:148])
    assert drawn[60:160, 50].all()
    assert drawn[50:58, 50:70].mean() > 0.8  # the label
