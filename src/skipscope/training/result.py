"""`Run`, the result that training returns."""

from dataclasses import dataclass
from pathlib import Path

from torch import nn

from skipscope.data.preprocessing import Preprocessing
from skipscope.loading.model import ModelSource
from skipscope.models.building import Loaded
from skipscope.report.format import plural
from skipscope.results import Diagnosis
from skipscope.results.records import Separation
from skipscope.runs.manifest import Manifest
from skipscope.runs.recipe import Recipe


@dataclass(frozen=True, kw_only=True, repr=False)
class Run:
    """A trained model, and the record of its training."""

    model: nn.Module
    folder: Path | None
    history: tuple[dict[str, float], ...]
    """A row for each epoch. Keys that start with "train_" are means over it; "top1" is held out."""
    angles: tuple[Separation, ...]
    diagnosis: Diagnosis | None
    """Made before the first step, so None for a resumed run."""
    manifest: Manifest
    """The contents of `run.json`."""

    @property
    def metrics(self) -> dict[str, float]:
        """The last row of `history`."""
        return self.history[-1]

    @property
    def recipe(self) -> Recipe:
        return self.manifest.recipe

    @property
    def classes(self) -> tuple[str, ...]:
        return self.manifest.classes

    @property
    def preprocessing(self) -> Preprocessing:
        return self.manifest.preprocessing

    @property
    def notes(self) -> tuple[str, ...]:
        return self.manifest.notes

    def __repr__(self) -> str:
        last = self.metrics
        accuracy = f", held-out top-1 {last['top1']:.2%}" if "top1" in last else ""
        return f"Run({plural(len(self.history), 'epoch')}, training loss {last['train_loss']:.3g}{accuracy})"


def trained_model(run: Run | ModelSource) -> ModelSource:
    """A run's model, with what `load_model` would know of it. Any other model is returned as it is."""
    if not isinstance(run, Run):
        return run
    return Loaded(
        model=run.model,
        name=run.manifest.model or "",
        factory=lambda: run.model,
        preprocessing=run.preprocessing,
        classes=run.classes,
        class_ids=run.manifest.class_ids,
        pretrained=True,
    )
