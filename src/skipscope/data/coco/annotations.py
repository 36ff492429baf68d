"""Reads and checks a data set in COCO's format."""

import hashlib
import json
import os
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Annotated, Any, TypeVar

from pydantic import BaseModel, ConfigDict, Field, ValidationError

from skipscope._utils.files import expand_user
from skipscope._utils.progress import Progress, silent
from skipscope.data.coco import masks
from skipscope.data.coco.paths import find_annotations, find_images
from skipscope.data.coco.scenes import Instance, Scene, sizes_of, with_range
from skipscope.data.image_scan import scan_images
from skipscope.errors import InputError, first_few

MAX_BYTES = 2**32

Id = Annotated[int | str, Field(union_mode="left_to_right")]


class _Record(BaseModel):
    model_config = ConfigDict(allow_inf_nan=False, str_strip_whitespace=True, coerce_numbers_to_str=True)


class _Category(_Record):
    id: int
    name: str


class _Image(_Record):
    id: Id
    file_name: str
    width: int | None = None
    height: int | None = None


class _Annotation(_Record):
    id: Id | None = None
    image_id: Id
    category_id: int
    bbox: tuple[float, float, float, float]
    area: float | None = None
    iscrowd: bool | None = None
    segmentation: Any = None


Record = TypeVar("Record", bound=_Record)


@dataclass(frozen=True, kw_only=True, eq=False)
class Coco:
    """One annotation file, with its images."""

    path: Path
    scenes: tuple[Scene, ...] = field(repr=False)
    categories: Mapping[int, str] = field(repr=False)
    """Names by id, in the order of the ids."""
    notes: tuple[str, ...] = ()

    @property
    def has_masks(self) -> bool:
        return any(each.mask for _, each in objects_in(self))

    def fingerprint(self) -> str:
        """Tells data sets apart by their annotations, wherever they are stored."""
        digest = hashlib.sha256(ascii(self.categories).encode())
        for scene in self.scenes:
            objects = [(each.category, each.box, each.crowd) for each in scene.instances]
            digest.update(ascii((scene.path.name, objects)).encode())
        return digest.hexdigest()[:16]


def read_coco(
    source: str | os.PathLike[str],
    *,
    split: str | None = None,
    images: str | os.PathLike[str] | None = None,
    limit: int | None = None,
    progress: Progress = silent,
) -> Coco:
    """Read annotations, and check them against their images.

    Args:
        source: A COCO JSON file, or a data set's folder.
        split: In a folder, "train", "val" or "test". By default the held-out file, or the only one.
        images: The folder of the images, if it is not in a usual place near the file.
        limit: Keep only this many images, the first in the file.
    """
    if limit is not None and limit < 1:
        raise InputError(f"Cannot keep {limit} images. Choose a limit of 1 or more.")
    path = find_annotations(expand_user(source), split)
    progress(f"Reading {path.name}", 0, 0)
    document = _document(path)
    categories = {each.id: each.name for each in _records(path, document, "categories", _Category)}
    listed = _records(path, document, "images", _Image)
    if not listed or not categories:
        raise InputError(
            f"{path} lists no {'categories' if listed else 'images'}. Export the data set again."
        )
    scenes = _scenes(path, listed[:limit], expand_user(images) if images else None, progress)

    known = {image.id for image in listed}
    for place, record in enumerate(_records(path, document, "annotations", _Annotation)):
        name = f"at place {place}" if record.id is None else record.id
        try:
            if record.image_id not in known:
                raise ValueError(f"no image has its image_id, {record.image_id}")
            if record.category_id not in categories:
                raise ValueError(f"no category has its category_id, {record.category_id}")
            if scene := scenes.get(record.image_id):
                scene.instances.append(_instance(name, record, scene))
        except ValueError as error:
            raise InputError(
                f"Cannot use annotation {name} of {path}: {error}. Correct or remove it."
            ) from None
    found = scan_images([scene.path for scene in scenes.values()], progress)
    return Coco(
        path=path,
        scenes=with_range(list(scenes.values()), found.pixel_range),
        categories=dict(sorted(categories.items())),
        notes=(*_box_notes(path, list(scenes.values())), *found.notes),
    )


def objects_in(data: Coco) -> Iterator[tuple[Scene, Instance]]:
    """The annotations that are not crowds, each with its image."""
    return ((scene, each) for scene in data.scenes for each in scene.instances if not each.crowd)


def list_annotations(found: Sequence[tuple[Scene, Instance]]) -> str:
    """The first few of these annotations, each with its image."""
    return first_few([f"annotation {instance.id} in {scene.path.name}" for scene, instance in found])


def _document(path: Path) -> dict[str, Any]:
    try:
        if path.stat().st_size > MAX_BYTES:
            raise InputError(f"{path} is over {MAX_BYTES >> 30} GB, the limit. Split the data set.")
        document = json.loads(path.read_bytes())
    except InputError:
        raise
    except OSError as error:
        raise InputError(
            f"Cannot read {path}: {error.strerror}. Give a COCO JSON file or its folder."
        ) from error
    except (ValueError, RecursionError) as error:
        raise InputError(f"{path} is not JSON in Unicode: {error}. Export the annotations again.") from error
    if not isinstance(document, dict):
        raise InputError(
            f"{path} is not a COCO data set. Give an object with images, annotations and categories."
        )
    return document


def _records(path: Path, document: dict[str, Any], key: str, kind: type[Record]) -> list[Record]:
    if not isinstance(document.get(key), list):
        raise InputError(f'{path} has no list "{key}". A COCO file has images, annotations and categories.')
    records: list[Any] = document.pop(key)
    for place, record in enumerate(records):
        try:
            records[place] = kind.model_validate(record)
        except ValidationError as error:
            fault = error.errors()[0]
            where = "".join(f".{name}" for name in fault["loc"][:1])
            raise InputError(
                f"Cannot use {key}[{place}]{where} in {path}: {fault['msg']}. Correct it."
            ) from None
    if kind is not _Annotation:  # nothing refers to an annotation's id
        for repeated, count in Counter(record.id for record in records).most_common(1):
            if count > 1:
                raise InputError(f"{count} {key} in {path} have the id {repeated}. Give each its own.")
    return records


def _scenes(
    path: Path, listed: list[_Image], given: Path | None, progress: Progress
) -> dict[int | str, Scene]:
    names = [image.file_name.replace("\\", "/") for image in listed]
    folder = find_images(path, names, given)
    if missing := [name for name in names if not os.path.isfile(folder / name)]:
        others = f", and so are {len(missing) - 1:,} more" if missing[1:] else ""
        raise InputError(
            f"The image {missing[0]} is missing from {folder}{others}. "
            f"Restore it, or remove it from {path.name}."
        )
    scenes = {}
    for done, (image, name) in enumerate(zip(listed, names, strict=True)):
        progress("Checking the images", done, len(names))
        upright, stored = sizes_of(folder / name)
        width, height = image.width or upright[0], image.height or upright[1]
        if (width, height) not in (upright, stored):
            raise InputError(
                f"{folder / name} is {upright[0]}×{upright[1]}, and {path.name} says {width}×{height}. "
                "Use the images at the size at which they were annotated."
            )
        scenes[image.id] = Scene(id=image.id, path=folder / name, width=width, height=height)
    return scenes


def _instance(name: int | str, record: _Annotation, scene: Scene) -> Instance:
    if min(record.bbox[2:]) < 0:
        raise ValueError(
            f"its bbox {list(record.bbox)} has a negative size, where [x, y, width, height] is due"
        )
    return Instance(
        id=name,
        category=record.category_id,
        box=record.bbox,
        area=record.bbox[2] * record.bbox[3] if record.area is None else record.area,
        crowd=bool(record.iscrowd),
        mask=masks.validated(record.segmentation, scene.height, scene.width),
    )


def _box_notes(path: Path, scenes: list[Scene]) -> tuple[str, ...]:
    """Boxes without size are only named, because COCO's own training set has some."""
    found = [(scene, instance) for scene in scenes for instance in scene.instances]
    if 0 < max((max(instance.box) for _, instance in found), default=0) <= 1:
        raise InputError(
            f"The boxes in {path} are fractions of the image. Give [x, y, width, height] in pixels."
        )
    notes = []
    if empty := [(scene, instance) for scene, instance in found if not scene.corners(instance)]:
        notes.append(
            "A box of zero size in its image is not trained on, and scores as missed: "
            f"{list_annotations(empty)}."
        )
    if overhanging := [
        (scene, each)
        for scene, each in found
        if each.box[0] + each.box[2] > 1.1 * scene.width or each.box[1] + each.box[3] > 1.1 * scene.height
    ]:
        notes.append(
            f"A box reaches well outside its image: {list_annotations(overhanging)}. "
            "Check that boxes are [x, y, width, height], and not two corners."
        )
    return tuple(notes)
