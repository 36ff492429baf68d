"""Folders of images: flat, with a folder for each class, or with such folders under train and val."""

import json
import os
import re
import unicodedata
from dataclasses import replace
from pathlib import Path

import torch

from skipscope.data.images import SUFFIXES, opened
from skipscope.data.packing import reading
from skipscope.data.sets import Data
from skipscope.data.splits import ImageFiles
from skipscope.errors import InputError
from skipscope.preprocessing import IMAGENET, Preprocessing
from skipscope.progress import Progress

TRAIN_FOLDERS = ("train", "training")
TEST_FOLDERS = ("val", "valid", "validation", "test", "testing")
CLUTTER = (".", "__MACOSX", "__pycache__", "@eaDir", "$RECYCLE.BIN")
MAX_NATIVE_SIDE = 256


def read_folder(root: Path, progress: Progress) -> Data:
    """List the images under `root`. Only a few headers are read; the pixels stream later."""
    name = root.resolve().name
    notes: list[str] = []
    images, folders = _entries(root)
    # An unpacked archive often wraps the set in one more folder.
    while not images and len(folders) == 1 and (inner := _entries(folders[0]))[1] and not inner[0]:
        if _is_loop(folders[0]):
            break
        root, (images, folders) = folders[0], inner

    by_name = {folder.name.lower(): folder for folder in folders}
    train_folder = next((by_name[word] for word in TRAIN_FOLDERS if word in by_name), None)
    test_folder = next((by_name[word] for word in TEST_FOLDERS if word in by_name), None)
    if train_folder is None or (test_folder is None and not _entries(train_folder)[1]):
        train_folder, test_folder = root, None  # "train" may be a class, beside "car"

    train = _by_class(train_folder, notes, progress)
    test = _by_class(test_folder, notes, progress) if test_folder else {}
    if not train:
        raise InputError(
            f"Found no images or data files in {train_folder}. Pass a folder of JPEG or PNG images, "
            "one with MNIST's or CIFAR's files, or the path of a .npy, .npz or .csv file."
        )
    if None in test and None not in train:
        notes.append(f"The images in {test_folder} have no class folders, so they are left out.")
        test = {}
    if strangers := [label for label in test if label not in train]:
        raise InputError(
            f"{test_folder} has a class {strangers[0]!r} that {train_folder} lacks. Name the folders alike."
        )

    classes = tuple(sorted(label for label in train if label is not None))
    numbers = {label: number for number, label in enumerate(classes)}
    preprocessing = _natural_size([path for paths in train.values() for path in paths])

    def split(groups: dict[str | None, list[Path]]) -> ImageFiles:
        paths = tuple(path for group in groups.values() for path in group)
        labels = [numbers[label] for label, group in groups.items() if label is not None for _ in group]
        return ImageFiles(paths, torch.tensor(labels) if labels else None, preprocessing)

    return Data(
        name=name,
        train=split(train),
        test=split(test) if test else None,
        classes=classes,
        notes=tuple(notes),
        imagenet_indices=_imagenet_indices(classes, train_folder),
    )


def read_single(path: Path) -> Data:
    return Data(name=path.name, train=ImageFiles((path,), None, _natural_size([path])))


def _entries(folder: Path) -> tuple[list[Path], list[Path]]:
    """The images and the folders directly in a folder, sorted, without what file managers leave there."""
    with reading(folder), os.scandir(folder) as listing:
        entries = sorted(
            (entry.name, entry.is_dir()) for entry in listing if not entry.name.startswith(CLUTTER)
        )
    paths = [(folder / name, is_folder) for name, is_folder in entries]
    images = [path for path, is_folder in paths if not is_folder and path.suffix.lower() in SUFFIXES]
    return images, [path for path, is_folder in paths if is_folder]


def _is_loop(folder: Path) -> bool:
    return folder.is_symlink() and folder.resolve() in {parent.resolve() for parent in folder.parents}


def all_images(folder: Path) -> list[Path]:
    if _is_loop(folder):
        return []
    images, folders = _entries(folder)
    return images + [image for inner in folders for image in all_images(inner)]


def _by_class(root: Path, notes: list[str], progress: Progress) -> dict[str | None, list[Path]]:
    """The images of each class, or all of them under None where there are no classes."""
    loose, folders = _entries(root)
    groups: dict[str | None, list[Path]] = {}
    for done, folder in enumerate(folders, start=1):
        if images := all_images(folder):
            # macOS spells accents in file names differently from other systems.
            groups.setdefault(unicodedata.normalize("NFC", folder.name), []).extend(images)
        progress(f"Listing {root.name}", done, len(folders))
    if len(loose) > sum(map(len, groups.values())):
        if groups:
            notes.append(f"Most images lie directly in {root}, so its folders are left out.")
        return {None: loose}
    if loose:
        notes.append(f"Images that lie in no class folder are left out: {len(loose):,} in {root}.")
    return groups


def _imagenet_indices(classes: tuple[str, ...], folder: Path) -> dict[str, int]:
    """All 1,000 WordNet ids are in ImageNet's order; fewer need the usual index file beside them."""
    if not classes or not all(re.fullmatch(r"n\d{8}", name) for name in classes):
        return {}
    for path in (home / "imagenet_class_index.json" for home in (folder, folder.absolute().parent)):
        if path.is_file():
            try:
                entries = json.loads(path.read_bytes()).items()
                return {entry[0]: int(index) for index, entry in entries if 0 <= int(index) < 1000}
            except (OSError, ValueError, AttributeError, LookupError, TypeError) as error:
                raise InputError(f"Cannot read {path}: {error}. Replace or remove it.") from error
    return {name: index for index, name in enumerate(classes)} if len(classes) == 1000 else {}


def _natural_size(paths: list[Path]) -> Preprocessing:
    """Small images of one size keep it. Others are read as ImageNet's photos are."""
    sizes, grey = set(), True
    for path in paths[:: max(1, len(paths) // 16)]:
        with opened(path) as image:
            sizes.add(image.size)
            grey = grey and image.mode.startswith(("1", "L", "I", "F"))
    width, height = min(sizes)
    if len(sizes) > 1 or max(width, height) > MAX_NATIVE_SIDE:
        return IMAGENET
    return replace(IMAGENET, shape=(1 if grey else 3, height, width), mean=(0.0,), std=(1.0,), crop=1.0)
