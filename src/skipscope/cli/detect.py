"""`skipscope detect train`, `evaluate` and `predict`."""

from collections import Counter
from collections.abc import Mapping
from dataclasses import asdict
from enum import StrEnum
from functools import partial
from pathlib import Path
from typing import Annotated, Any

import typer

import skipscope
from skipscope.cli import options as opt
from skipscope.cli.console import note, progress_bar, say, say_json
from skipscope.cli.outputs import check_writable
from skipscope.cli.train import RunFlags
from skipscope.errors import InputError

detect = typer.Typer(help="Train, score and run detectors on data in COCO's format.", no_args_is_help=True)


class SplitName(StrEnum):
    TRAIN = "train"
    VAL = "val"
    TEST = "test"


Model = Annotated[
    str,
    typer.Argument(
        metavar="MODEL",
        help="A name such as faster-rcnn-resnet50 or mask-rcnn-highway18, or a run folder.",
        show_default=False,
    ),
]
_DATA = typer.Option("--data", metavar="D", help="A COCO JSON file, or a data set's folder.")
Data = Annotated[str, _DATA]
Weights = Annotated[
    str | None,
    typer.Option(
        metavar="W",
        help="Weights to load: coco, a file, hf:REPO or a run folder. A classifier's fill the backbone.",
    ),
]
Split = Annotated[
    SplitName | None,
    typer.Option(help="The folder's split; by default the held-out one."),
]
Images = Annotated[
    Path | None, typer.Option(metavar="DIR", help="The images' folder, if it is not near the annotations.")
]
Limit = Annotated[int | None, typer.Option(min=1, metavar="N", help="Use only the first N images.")]


@detect.command()
@opt.with_flag_groups
def train(
    model: Model,
    data: Data,
    flags: RunFlags,
    weights: Weights = None,
    val: Annotated[
        Path | None, typer.Option(metavar="D", help="Annotations to score on; by default the val split.")
    ] = None,
    images: Images = None,
    limit: Limit = None,
    json: opt.Json = False,
) -> None:
    """Train a detector. The run folder is then itself a MODEL.

    Try: skipscope detect train mask-rcnn-resnet18 --weights hf:timm/resnet18.a1_in1k --data coco --out runs/a
    """
    run = flags.run(
        partial(skipscope.detection.train, model, data, val=val, images=images, limit=limit, weights=weights)
    )
    last = run.metrics
    held_out = _summary("Held out", last) if "box_map" in last else "No images were held out: see --val."
    flags.show(run, [f"Epoch {last['epoch']}: training loss {last['train_loss']:.3f}", held_out], json=json)


@detect.command()
def evaluate(
    model: Model,
    data: Data,
    weights: Weights = None,
    option: opt.ModelOptions = None,
    split: Split = None,
    images: Images = None,
    limit: Limit = None,
    device: opt.Device = "auto",
    json: opt.Json = False,
) -> None:
    """Measure box and mask mAP, and the top-5 localisation error."""
    with progress_bar() as progress:
        coco = skipscope.detection.read_coco(data, split=split, images=images, limit=limit, progress=progress)
        scores = skipscope.detection.evaluate(
            model, coco, weights=weights, options=opt.parse_options(option), device=device, progress=progress
        )
    note(*scores.notes)
    if json:
        say_json({"data": coco.path, **asdict(scores)})
    else:
        title = f"{scores.images:,} of the images in {coco.path}" if limit else str(coco.path)
        say(_summary(title, asdict(scores)))


@detect.command()
def predict(
    model: Model,
    out: Annotated[Path, typer.Option(metavar="DIR", help="The folder for the pictures and results.json.")],
    files: Annotated[
        list[Path] | None, typer.Argument(metavar="IMAGE", help="Image files, or folders of them.")
    ] = None,
    data: Annotated[str | None, _DATA] = None,
    weights: Weights = None,
    option: opt.ModelOptions = None,
    split: Split = None,
    images: Images = None,
    limit: Limit = None,
    threshold: Annotated[float, typer.Option(metavar="SCORE", help="The lowest score to draw.")] = 0.5,
    device: opt.Device = "auto",
    json: opt.Json = False,
) -> None:
    """Draw labelled boxes and masks, and write COCO results."""
    from skipscope.data.image_scan import scan_images
    from skipscope.detection.inference import list_images

    if bool(files) == bool(data) or (files and (split or images or limit)):
        raise InputError(
            "Name either images, or a data set with --data and its --split, --images and --limit."
        )
    check_writable(out / "results.json")
    with progress_bar() as progress:
        if files:
            paths, left_out = list_images(files)
            note(*left_out, *scan_images(paths).notes)
        results = skipscope.detection.predict(
            model,
            files
            or skipscope.detection.read_coco(
                data or "", split=split, images=images, limit=limit, progress=progress
            ),
            out=out,
            threshold=threshold,
            weights=weights,
            options=opt.parse_options(option),
            device=device,
            progress=progress,
        )
    drawn = Counter(result["category_name"] for result in results if result["score"] >= threshold)
    if json:
        say_json(
            {"out": out, "results": out / "results.json", "detections": len(results), "drawn": dict(drawn)}
        )
        return
    found = ", ".join(f"{name} × {count:,}" for name, count in drawn.most_common(10)) or "nothing"
    say(f"With a score of {threshold:g} or more: {found}{', …' if len(drawn) > 10 else ''}")
    say(f"Wrote the pictures to {out}, and all {len(results):,} detections to {out / 'results.json'}")


def _summary(title: str, scores: Mapping[str, Any]) -> str:
    lines = [
        f"{name}: mAP {scores[f'{kind}_map50']:.1%} at 0.5, and {mean:.1%} at 0.5:0.95"
        for kind, name in (("box", "Boxes"), ("mask", "Masks"))
        if (mean := scores.get(f"{kind}_map")) is not None
    ]
    lines.append(f"Top-5 localisation error: {scores['top5_localisation_error']:.1%}")
    return "\n  ".join([f"{title}:", *lines])
