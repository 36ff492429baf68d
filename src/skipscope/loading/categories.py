"""Matches a detector's labels to the categories of a data set."""

import unicodedata
from collections.abc import Mapping
from typing import Any

from skipscope.models.building import Loaded


def count_labels(model: Any) -> int:
    """The background, label 0, counts."""
    return model.roi_heads.box_predictor.cls_score.out_features


def own_categories(loaded: Loaded) -> dict[int, tuple[int, str]]:
    """Those that the weights were trained on, if that is known. Otherwise a label stands for itself."""
    if loaded.classes and loaded.class_ids:
        return dict(enumerate(zip(map(int, loaded.class_ids), loaded.classes, strict=True), start=1))
    return {label: (label, f"class {label}") for label in range(1, count_labels(loaded.model))}


def matched_categories(loaded: Loaded, categories: Mapping[int, str]) -> dict[int, tuple[int, str]]:
    """The categories of a data set that the model has labels for.

    They are matched by name. A model without names has them in order, or else has their ids as labels.
    """
    if not loaded.classes:
        count = count_labels(loaded.model)
        if count == len(categories) + 1:
            return dict(enumerate(categories.items(), start=1))
        return (
            {id: (id, name) for id, name in categories.items()}
            if 0 < min(categories) <= max(categories) < count
            else {}
        )
    own = own_categories(loaded)
    exact = {(id, _normalised(name)): label for label, (id, name) in own.items()}
    named = {name: label for (_, name), label in exact.items()}
    labels = {
        id: exact.get((id, _normalised(name))) or named.get(_normalised(name))
        for id, name in categories.items()
    }
    return {label: (id, categories[id]) for id, label in labels.items() if label}


def _normalised(name: str) -> str:
    return " ".join(unicodedata.normalize("NFKC", name).casefold().replace("_", " ").split())
