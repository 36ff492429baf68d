"""Where a data set keeps its annotations and its images."""

import os
import re
from collections.abc import Sequence
from pathlib import Path

from skipscope.errors import InputError

SPLITS = {"train": r"train(ing)?(val)?", "val": r"val(id|idation)?", "test": r"test(ing)?"}
OTHER_TASKS = ("captions_", "person_keypoints_", "image_info_", "stuff_", "panoptic_")


def find_annotations(source: Path, split: str | None) -> Path:
    """The file itself, or a folder's file for `split`. By default the held-out one, or the only one."""
    if split is not None and split not in SPLITS:
        raise InputError(f"There is no split {split!r}. Choose one of {', '.join(SPLITS)}.")
    if not os.path.isdir(source):
        return source
    files = _candidates(source)
    found = files_of(source, split) if split else files_of(source, "val") or files_of(source, "test") or files
    if not found and len(files) == 1 and split == "train" and not any(files_of(source, s) for s in SPLITS):
        found = files
    if len(found) == 1:
        return found[0]
    if not files:
        raise InputError(f"{source} holds no annotations. Give a COCO JSON file, or the folder that has one.")
    listing = ", ".join(str(file.relative_to(source)) for file in (found or files)[:6])
    wanted = f"is the {split} split" if split else "to read"
    raise InputError(f"Cannot tell which file in {source} {wanted}: {listing}. Give the file itself.")


def files_of(folder: Path, split: str) -> list[Path]:
    """The annotation files whose path has the split's name as a word."""
    return [
        file
        for file in _candidates(folder)
        if any(
            re.fullmatch(SPLITS[split], word)
            for word in re.findall("[a-z]+", str(file.relative_to(folder)).lower())
        )
    ]


def find_images(annotations: Path, names: Sequence[str], given: Path | None) -> Path:
    """The usual place, or the `given` one, that has the most of these files."""
    here, split = annotations.absolute().parent, annotations.stem.removeprefix("instances_")
    roots = [given] if given else [here, here.parent]
    places = [root / inner for root in roots for inner in (split, f"images/{split}", "", "images", "data")]
    best = max(places, key=lambda place: sum(os.path.isfile(place / name) for name in names[:50]))
    if not any(os.path.isfile(best / name) for name in names[:50]):
        raise InputError(
            f"The image {names[0]} of {annotations} is missing from {given or 'the folders near it'}. "
            "Name the folder that holds the images with --images."
        )
    return best


def _candidates(folder: Path) -> list[Path]:
    files = sorted({*folder.glob("*.[jJ][sS][oO][nN]"), *folder.glob("*/*.[jJ][sS][oO][nN]")})
    return [
        file
        for file in files
        if not any(part.startswith(".") for part in file.relative_to(folder).parts)
        and not file.name.startswith(OTHER_TASKS)
        and file.name not in ("run.json", "results.json")
    ]
