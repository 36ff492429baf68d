"""Folders of images: flat, with a folder for each class, or with such folders under train and val.

torchvision's `make_dataset` is not used, since it follows loops of links and does not say what it skips.
"""

import json
import os
import re
import unicodedata
from collections import Counter
from dataclasses import replace
from itertools import filterfalse
from pathlib import Path

import torch

from skipscope._utils.progress import Progress
from skipscope.data.archives import reading
from skipscope.data.image_scan import scan_images
from skipscope.data.images import SUFFIXES, opened
from skipscope.data.preprocessing import IMAGENET, Preprocessing, unstandardised
from skipscope.data.sets import Data
from skipscope.data.splits import ImageFiles
from skipscope.errors import InputError

TRAIN_FOLDERS = ("train", "training")
TEST_FOLDERS = ("val", "valid", "validation", "test", "testing")
IGNORED_PREFIXES = (".", "__MACOSX", "__pycache__", "@eaDir", "$RECYCLE.BIN", "Thumbs.db", "desktop.ini")
CLASS_INDEX = "imagenet_class_index.json"
MAX_NATIVE_SIDE = 256  # the size to which ImageNet's photos are reduced before their crop
MAX_SUFFIXES = 5  # in a note, to keep it one line long
SIZE_SAMPLES = 16  # images whose sizes stand for those of the set


def read_folder(root: Path, progress: Progress) -> Data:
    """List the images under `root`. Their pixels stream later."""
    name = root.resolve().name
    notes: list[str] = []
    files, folders = _entries(root)
    unread: list[Path] = []
    # An unpacked archive often wraps the set in one more folder.
    while not any(map(is_image, files)) and len(folders) == 1 and not _is_loop(folders[0]):
        inner_files, inner_folders = _entries(folders[0])
        if any(map(is_image, inner_files)) or not inner_folders:
            break
        unread += files
        root, files, folders = folders[0], inner_files, inner_folders

    by_name = {folder.name.lower(): folder for folder in folders}
    train_folder = next((by_name[word] for word in TRAIN_FOLDERS if word in by_name), None)
    test_folder = next((by_name[word] for word in TEST_FOLDERS if word in by_name), None)
    if train_folder is None or (test_folder is None and not _entries(train_folder)[1]):
        train_folder, test_folder = root, None  # "train" may be a class, beside "car"
    else:
        unread += files
        if others := [folder.name for folder in folders if folder not in (train_folder, test_folder)]:
            notes.append(f"Folders beside {train_folder} that are left out: {', '.join(others)}.")

    train = _by_class(train_folder, notes, unread, progress)
    test = _by_class(test_folder, notes, unread, progress) if test_folder else {}
    notes += unread_notes(unread)
    if not train:
        advice = (
            "Pass a folder of JPEG or PNG images, one with MNIST's or CIFAR's files, "
            "or the path of a .npy, .npz or .csv file."
        )
        raise InputError(" ".join([f"Found no images or data files in {train_folder}.", *notes, advice]))
    if None in test and None not in train:
        notes.append(f"The images in {test_folder} have no class folders, so they are left out.")
        test = {}
    if unknown := [label for label in test if label not in train]:
        raise InputError(
            f"{test_folder} has a class {unknown[0]!r} that {train_folder} lacks. Name the folders alike."
        )

    classes = tuple(sorted(label for label in train if label is not None))
    numbers = {label: number for number, label in enumerate(classes)}
    found = scan_images([path for paths in (*train.values(), *test.values()) for path in paths], progress)
    preprocessing = _natural_size([path for paths in train.values() for path in paths])
    preprocessing = replace(preprocessing, pixel_range=found.pixel_range)

    def split(groups: dict[str | None, list[Path]]) -> ImageFiles:
        paths = tuple(path for group in groups.values() for path in group)
        labels = [numbers[label] for label, group in groups.items() if label is not None for _ in group]
        return ImageFiles(paths, torch.tensor(labels) if labels else None, preprocessing)

    return Data(
        name=name,
        train=split(train),
        test=split(test) if test else None,
        classes=classes,
        notes=(*notes, *found.notes),
        imagenet_indices=_imagenet_indices(classes, train_folder),
    )


def read_single(path: Path) -> Data:
    found = scan_images([path])
    preprocessing = replace(_natural_size([path]), pixel_range=found.pixel_range)
    return Data(name=path.name, train=ImageFiles((path,), None, preprocessing), notes=found.notes)


def unread_notes(files: list[Path]) -> list[str]:
    """Counts the files that were skipped, by suffix."""
    counts = Counter(path.suffix.lower() or "without a suffix" for path in files if path.name != CLASS_INDEX)
    if not counts:
        return []
    listing = ", ".join(f"{count:,} {suffix}" for suffix, count in counts.most_common(MAX_SUFFIXES))
    if rest := sum(count for _, count in counts.most_common()[MAX_SUFFIXES:]):
        listing += f" and {rest:,} more"
    advice = " Convert HEIC photos to JPEG to use them." if counts.keys() & {".heic", ".heif"} else ""
    return [f"Files that are left out: {listing}.{advice}"]


def is_image(path: Path) -> bool:
    return path.suffix.lower() in SUFFIXES


def _entries(folder: Path) -> tuple[list[Path], list[Path]]:
    """The files and the folders directly in a folder, sorted, without what file managers leave there."""
    with reading(folder), os.scandir(folder) as listing:
        entries = sorted(
            (entry.name, entry.is_dir()) for entry in listing if not entry.name.startswith(IGNORED_PREFIXES)
        )
    files = [folder / name for name, is_folder in entries if not is_folder]
    return files, [folder / name for name, is_folder in entries if is_folder]


def _is_loop(folder: Path) -> bool:
    return folder.is_symlink() and folder.resolve() in {parent.resolve() for parent in folder.parents}


def all_files(folder: Path) -> list[Path]:
    if _is_loop(folder):
        return []
    files, folders = _entries(folder)
    return files + [file for inner in folders for file in all_files(inner)]


def _by_class(
    root: Path, notes: list[str], unread: list[Path], progress: Progress
) -> dict[str | None, list[Path]]:
    """The images of each class, or all of them under None where there are no classes."""

    def images_among(files: list[Path]) -> list[Path]:
        unread.extend(filterfalse(is_image, files))
        return list(filter(is_image, files))

    files, folders = _entries(root)
    unlabelled = images_among(files)
    groups: dict[str | None, list[Path]] = {}
    for done, folder in enumerate(folders, start=1):
        if images := images_among(all_files(folder)):
            # macOS spells accents in file names differently from other systems.
            groups.setdefault(unicodedata.normalize("NFC", folder.name), []).extend(images)
        progress(f"Listing {root.name}", done, len(folders))
    if len(unlabelled) > sum(map(len, groups.values())):
        if groups:
            notes.append(f"Most images lie directly in {root}, so its folders are left out.")
        return {None: unlabelled}
    if unlabelled:
        notes.append(f"Images that lie in no class folder are left out: {len(unlabelled):,} in {root}.")
    return groups


def _imagenet_indices(classes: tuple[str, ...], folder: Path) -> dict[str, int]:
    """All 1,000 WordNet ids are in ImageNet's order; fewer need the usual index file beside them."""
    if not classes or not all(re.fullmatch(r"n\d{8}", name) for name in classes):
        return {}
    for path in (parent / CLASS_INDEX for parent in (folder, folder.absolute().parent)):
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
    for path in paths[:: max(1, len(paths) // SIZE_SAMPLES)]:
        with opened(path) as image:
            sizes.add(image.size)
            grey = grey and image.mode.startswith(("1", "L", "I", "F"))
    width, height = min(sizes)
    if len(sizes) > 1 or max(width, height) > MAX_NATIVE_SIDE:
        return IMAGENET
    return unstandardised((1 if grey else 3, height, width))
