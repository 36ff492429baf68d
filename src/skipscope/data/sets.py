"""A data set: a training split, perhaps a test split, and the names of its classes."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Self

import torch
from torch import Tensor

from skipscope.data.splits import Split
from skipscope.data.table_schema import TableSchema
from skipscope.errors import InputError

MAX_CLASSES = 1_000_000  # a larger label is a code or a quantity, and not the index of an output
OWN_LOOP = (
    "skipscope trains and evaluates with one class for each input. For regression or any other task, use "
    "diagnose and repair, and then a loop of your own."
)


class AmbiguousError(InputError):
    """A table does not show which column is its label, or whether its first row is a header."""


class ColumnsError(InputError):
    """A table does not have the columns that a model was trained on."""


@dataclass(frozen=True, kw_only=True, eq=False)
class Data:
    """Labels index `classes`, which is empty where there are no labels."""

    name: str
    train: Split
    test: Split | None = None
    classes: tuple[str, ...] = ()
    notes: tuple[str, ...] = ()
    """Choices made in reading that a user should know of, such as which column holds the labels."""
    imagenet_indices: Mapping[str, int] = field(default_factory=dict, repr=False)
    """Where the classes are WordNet ids, and this is known, their indices among ImageNet's 1,000."""
    table: TableSchema | None = field(default=None, repr=False)
    """How a table's columns became the features."""
    may_be_regression: bool = field(default=False, repr=False)
    """Private. Whether the labels are whole numbers that look like a quantity, such as prices or ages."""

    @property
    def shape(self) -> tuple[int, ...]:
        return self.train.shape

    def with_validation(self, fraction: float = 0.1, *, seed: int = 0) -> "Data":
        """Hold out this fraction of each class, unless there is a test split already."""
        if self.test is not None:
            return self
        if not 0 < fraction < 1:
            raise InputError(f"The validation fraction must lie between 0 and 1, not {fraction}.")
        return holding_out(self, random_part(self, fraction, seed))

    def few_labels(self, per_class: int, *, seed: int = 0) -> Self:
        """Keep this many training examples of each class. With one seed, larger subsets hold smaller ones."""
        if per_class < 1:
            raise InputError(f"Choose at least one label per class, not {per_class}.")
        groups = _shuffled_classes(self, seed)
        label, rarest = min(groups.items(), key=lambda group: len(group[1]))
        if len(rarest) < per_class:
            raise InputError(
                f"Class {self.classes[label]!r} of {self.name} has only {len(rarest)} training examples. "
                f"Ask for at most {len(rarest)} labels per class, not {per_class}."
            )
        chosen = torch.cat([members[:per_class] for members in groups.values()])
        return replace(self, train=self.train.subset(chosen.sort().values))


def _shuffled_classes(data: Data, seed: int) -> dict[int, Tensor]:
    labels = require_labels(data, data.train)
    order = torch.randperm(len(labels), generator=torch.Generator().manual_seed(seed))
    order = order[labels[order].argsort(stable=True)]
    present, counts = labels.unique(return_counts=True)
    return dict(zip(present.tolist(), order.split(counts.tolist()), strict=True))


def random_part(data: Data, fraction: float, seed: int) -> Tensor:
    """A mask of the training examples, with this fraction of each class."""
    held = torch.zeros(len(data.train), dtype=torch.bool)
    for members in _shuffled_classes(data, seed).values():
        held[members[: min(len(members) - 1, max(1, round(fraction * len(members))))]] = True
    if not held.any():
        raise InputError(f"{data.name} has one example a class, so none can be held out. Add more.")
    return held


def holding_out(data: Data, held: Tensor) -> Data:
    train, test = (data.train.subset(mask.nonzero()[:, 0]) for mask in (~held, held))
    return replace(data, train=train, test=test)


def with_notes(data: Data, *notes: str) -> Data:
    return replace(data, notes=(*data.notes, *notes))


def require_labels(data: Data, split: Split) -> Tensor:
    if split.labels is None:
        advice = "Give each input one class, by a folder per class, an array named y or a label column."
        raise InputError(" ".join([f"{data.name} has no class labels.", *data.notes, advice, OWN_LOOP]))
    return split.labels


def refuse_regression(data: Data, way_out: str = "give them names") -> None:
    if data.may_be_regression:
        raise InputError(
            f"The labels of {data.name} are {len(data.classes):,} different numbers that do not count up "
            f"from 0 or 1, so this looks like regression. {OWN_LOOP} If they are classes, {way_out}."
        )


def match_classes(data: Data, classes: Sequence[str], class_ids: Sequence[str] | None = None) -> Data:
    """Relabel `data` in a model's order of classes, matching by id, else by name, else by number."""

    def simplified(name: str) -> str:
        return name.casefold().replace("_", " ").strip()

    known: dict[str, set[int]] = {}
    for index, name in enumerate(classes):
        for synonym in name.split(","):
            known.setdefault(simplified(synonym), set()).add(index)
    exact = {name: i for names in (classes, class_ids or ()) for i, name in enumerate(names)}
    numbered = not any(name.isdecimal() for name in classes)

    def position(name: str) -> int:
        if name in exact and classes.count(name) < 2:
            return exact[name]
        if len(candidates := known.get(simplified(name), set())) == 1:
            return min(candidates)
        if name in data.imagenet_indices and len(classes) == 1000:
            return data.imagenet_indices[name]
        if numbered and name.isdecimal() and int(name) < len(classes):
            return int(name)
        raise InputError(
            f"Class {name!r} of {data.name} matches {len(candidates) or 'none'} of the model's "
            f"{len(classes)} classes ({', '.join(classes[:3])}, …). "
            "Name the data's classes as the model does, or fine-tune the model on them."
        )

    if data.classes == tuple(classes):
        return data
    return relabel(data, [position(name) for name in data.classes], classes)


def relabel(data: Data, positions: Sequence[int], classes: Sequence[str]) -> Data:
    """Move each class to its position among other `classes`."""
    new = torch.tensor(positions)
    train = replace(data.train, labels=new[require_labels(data, data.train)])
    test = data.test and replace(data.test, labels=new[require_labels(data, data.test)])
    return replace(data, train=train, test=test, classes=tuple(classes))


def with_numbered_classes(data: Data) -> Data:
    """Where the classes are numbers, such as 3 and 7, make each its own index among 0 to 7."""
    if not data.classes or not all(name.isdecimal() and int(name) < MAX_CLASSES for name in data.classes):
        return data
    numbers = list(map(int, data.classes))
    return relabel(data, numbers, list(map(str, range(max(numbers) + 1))))
