"""From a name or a path to a data set."""

import difflib
import os
import re
from pathlib import Path

from skipscope._utils.files import expand_user
from skipscope._utils.global_state import on_cpu
from skipscope._utils.progress import Progress, silent
from skipscope.data.archives import StoredFile, is_archive, plain_name, reading
from skipscope.data.arrays import read_numpy
from skipscope.data.builtin import NAMES, read_named
from skipscope.data.folders import read_folder, read_single
from skipscope.data.images import SUFFIXES
from skipscope.data.mnist_cifar import find_data_sets, read_idx_file, read_official
from skipscope.data.sets import Data
from skipscope.errors import InputError

TABLES = (".csv", ".tsv", ".txt")


@on_cpu()
def load_data(
    source: str | os.PathLike[str], *, label: str | None = None, progress: Progress = silent
) -> Data:
    """Read a data set by its name or path. `label` is the column of a table that holds the classes.

    The names are digits, photos, mnist, fashion-mnist, cifar10 and cifar100. A folder in the working
    directory with one of those names takes its place. A table's column may also follow its path, as in
    "iris.csv:species". "iris.csv:" has no label.
    """
    if table := find_table(source, label):
        from skipscope.data.tables.reader import read_table  # pandas is slow to import

        return read_table(StoredFile.of(table[0]), table[1])
    source, _ = _split_label(source)
    path = expand_user(source)
    names = {name.replace("-", ""): name for name in NAMES}
    with reading(path):
        exists = bool(str(source)) and path.exists()
    if not exists:
        if name := names.get(re.sub("[-_ ]", "", str(source).lower())):
            return read_named(name, progress)
        near = difflib.get_close_matches(str(source).lower(), NAMES, n=1)
        hint = f" Did you mean {near[0]}?" if near else ""
        raise InputError(
            f"There is no data set or file called {str(source)!r}.{hint} "
            f"Give a path, or one of {', '.join(NAMES)}."
        )

    if path.is_dir():
        found = find_data_sets(path)
        if len(found) > 1:
            raise InputError(f"{path} holds several data sets. Pass one: {', '.join(map(str, found))}.")
        return read_official(found[0], progress) if found else read_folder(path, progress)
    if is_archive(path):
        return read_official(path, progress)
    if plain_name(path.name).endswith(("ubyte", ".idx")):
        return read_idx_file(path)
    if path.suffix.lower() in (".npy", ".npz"):
        return read_numpy(path)
    if path.suffix.lower() in SUFFIXES:
        return read_single(path)
    if path.suffix.lower() == ".bin":
        raise InputError(
            f"{path} can only be read as token ids, by diagnose, compare, predict or repair, and for a model "
            "that starts with an embedding. For CIFAR's files, pass their folder."
        )
    raise InputError(
        f"Cannot tell what kind of data {path} is. Pass a .npy, .npz, .csv or IDX file, "
        "a folder of images, or the folder that holds MNIST's or CIFAR's files."
    )


def find_table(source: str | os.PathLike[str], label: str | None) -> tuple[Path, str | None] | None:
    """The file and the label column, if `source` names a table."""
    source, column = _split_label(source)
    path = expand_user(source)
    with reading(path):
        found = plain_name(path.name).endswith(TABLES) and path.exists() and not path.is_dir()
    return (path, column if label is None else label) if found else None


def _split_label(source: str | os.PathLike[str]) -> tuple[str, str | None]:
    table = re.fullmatch(r"(.+\.(?:csv|tsv|txt)(?:\.\w+)?):(.*)", str(source), re.IGNORECASE)
    return (table[1], table[2]) if table else (str(source), None)
