"""`skipscope classify`."""

from pathlib import Path
from typing import Annotated

import typer

import skipscope
from skipscope.cli import options as opt
from skipscope.cli.console import note, progress_bar, say, say_json


def classify(
    model: opt.Model,
    images: Annotated[list[Path], typer.Argument(metavar="IMAGE", help="Image files.", show_default=False)],
    weights: opt.Weights = None,
    option: opt.ModelOptions = None,
    top: Annotated[int, typer.Option(min=1, metavar="K", help="How many classes to list.")] = 5,
    device: opt.Device = "auto",
    json: opt.Json = False,
) -> None:
    """Name the likeliest classes of each image.

    Try: skipscope classify resnet18 photo.jpg --weights hf:timm/resnet18.a1_in1k
    """
    from skipscope.training.classify_images import classify_images

    with progress_bar() as progress:
        progress("Loading the model", 0, 0)
        loaded = skipscope.load_model(model, weights=weights, options=opt.parse_options(option))
        results, notes = classify_images(loaded, images, top=top, device=device, progress=progress)
    note(*notes)
    pairs = list(zip(images, results, strict=True))
    if json:
        say_json({"images": [{"path": path, "classes": found} for path, found in pairs], "notes": notes})
        return
    for path, found in pairs:
        say("\n".join([str(path), *(f"  {one.probability:6.1%}  {one.label}" for one in found)]))
