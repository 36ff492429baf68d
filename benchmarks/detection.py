"""Whether Mask R-CNN can fit 16 images. SKIPSCOPE_DATA must hold coco-tiny/. The backbone is downloaded."""

import os
from pathlib import Path

from benchmarks.output import print_table
from skipscope import detection

OPTIONS = {"min_size": 256, "width": 64, "anchor_size": 16, "proposals": 300, "box_batch_size_per_image": 96}
SETTINGS = {"epochs": 60, "batch_size": 1, "lr": 6e-4, "flip": False, "validate_every": 60}


def main():
    data, weights = Path(os.environ["SKIPSCOPE_DATA"]) / "coco-tiny", "hf:timm/resnet18.a1_in1k"
    run = detection.train("mask-rcnn-resnet18", data, limit=16, weights=weights, options=OPTIONS, **SETTINGS)
    scores = detection.evaluate(run, detection.read_coco(data, split="train", limit=16))
    figures = scores.box_map50, scores.box_map, scores.mask_map50, scores.mask_map
    print_table(
        ["Box mAP at 0.5", "At 0.5:0.95", "Mask mAP at 0.5", "At 0.5:0.95"],
        [[f"{each:.1%}" for each in figures]],
    )


if __name__ == "__main__":
    main()
