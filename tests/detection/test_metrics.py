import copy
import json

import numpy as np
import pytest
from pycocotools.coco import COCO
from pycocotools.cocoeval import COCOeval

from skipscope.data.coco import masks
from skipscope.detection import read_coco
from skipscope.detection.metrics import localisation_error, score_detections


def guesses(data, seed, noise=0.15):
    """Each object moved and resized a little, sometimes under another category, with tied scores."""
    rng, results = np.random.default_rng(seed), []
    for scene in data.scenes:
        for each in scene.instances * 2:
            shift = rng.normal(0, noise, 4) * np.tile(each.box[2:], 2)
            pixels = masks.decode(masks.to_rle(each.mask, scene.height, scene.width))
            results.append(
                {
                    "image_id": scene.id,
                    "category_id": each.category
                    if rng.random() > noise
                    else int(rng.choice(list(data.categories))),
                    "bbox": np.abs(each.box + shift).tolist(),
                    "score": round(rng.random(), 1),
                    "segmentation": masks.encode(np.roll(pixels, int(shift[0]), 1)),
                }
            )
    return results


def assert_equals_coco_tools(data, results):
    ours = score_detections(data, results, masks=True)
    for kind, got in (("bbox", (ours.box_map, ours.box_map50)), ("segm", (ours.mask_map, ours.mask_map50))):
        truth = COCO(data.path)
        tool = COCOeval(truth, truth.loadRes(copy.deepcopy(results)), kind)
        tool.params.imgIds = [scene.id for scene in data.scenes]
        tool.evaluate()
        tool.accumulate()
        tool.summarize()
        assert 0 < got[0] < got[1] < 1
        assert got == pytest.approx(tuple(tool.stats[:2]), abs=1e-12)


@pytest.mark.parametrize("seed", range(4))
def test_map_equals_the_coco_tools(shapes, seed):
    data = read_coco(shapes)
    assert_equals_coco_tools(data, guesses(data, seed))


def test_map_equals_the_coco_tools_on_real_annotations(data_dir):
    data = read_coco(data_dir / "coco-tiny", limit=20)
    assert_equals_coco_tools(data, guesses(data, 0))


def test_annotation_ids_do_not_matter(edited, capsys):
    data = read_coco(edited(lambda d: [each.update(id=0) for each in d["annotations"]]))
    results = guesses(data, 0, noise=0)
    before, scores = json.dumps(results), score_detections(data, results, masks=True)
    assert scores.top5_localisation_error == 0
    assert scores.box_map == scores.mask_map > 0.6
    assert score_detections(data, results[:2], masks=False).by_category["red"]["box_map"] > 0.2
    assert (json.dumps(results), capsys.readouterr().out) == (before, "")


def test_no_detections_score_zero(shapes):
    scores = score_detections(read_coco(shapes), [], masks=True)
    assert (scores.box_map, scores.mask_map50, scores.top5_localisation_error) == (0, 0, 1)


def test_localisation_allows_five_categories_and_one_box_for_each(shapes):
    data = read_coco(shapes, limit=1)
    red, blue = (list(each.box) for each in data.scenes[0].instances)

    def error(*ranked):
        results = [
            {"image_id": 100, "category_id": c, "bbox": box, "score": -i} for i, (c, box) in enumerate(ranked)
        ]
        return localisation_error(data, results[::-1])

    others = [(category, red) for category in range(50, 54)]
    assert error((3, red), (17, blue)) == 0
    assert error((3, blue), (3, red), (17, blue)) == 0.5
    assert error(*others, *others, (3, red), (17, blue)) == 0.5
    assert error((3, [*red[:3], red[3] * 0.51]), (17, [*blue[:3], blue[3] * 0.49])) == 0.5
