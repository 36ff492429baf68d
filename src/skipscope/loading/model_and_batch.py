"""A model with a batch that fits it, and the analyses that the commands run on the two."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from typing import Any, TypeVar

from torch import Tensor, nn
from torch.utils.data import DataLoader

from skipscope._utils.devices import move
from skipscope._utils.global_state import set_to
from skipscope._utils.progress import Progress
from skipscope.capture import preserved, record
from skipscope.capture.modules import device_of
from skipscope.diagnosis import diagnose
from skipscope.diagnosis.locator import FACTORY
from skipscope.errors import InputError
from skipscope.measurement.loss import implied_loss
from skipscope.models.building import Loaded
from skipscope.models.shape_inference import is_detector
from skipscope.report.wording import rate_flag, worded_for
from skipscope.results import Diagnosis, LearningRate, Profile, Repair
from skipscope.theory.prediction import MEMORY, predict
from skipscope.trials.training_setup import TrainingSetup
from skipscope.tuning import find_lr, repair, seed_risk

Analysis = TypeVar("Analysis", Diagnosis, Profile)


@dataclass(frozen=True)
class ModelAndBatch:
    """Its results carry the name that the user typed, and the notes on the model and the batch."""

    name: str
    loaded: Loaded
    inputs: Any
    labels: Tensor | None
    notes: tuple[str, ...]
    loader: DataLoader[Any] | None = None
    """The batch and then further ones, unless the inputs or their targets are synthetic."""
    takes_labels: bool = False
    """Whether the model may make its own loss of the labels, for which it must be given the loader."""

    def diagnose(
        self,
        *,
        seeds: int | None,
        memory: int | None,
        predict: bool,
        ignore: Iterable[str],
        progress: Progress,
        **trial: Any,
    ) -> Diagnosis:
        """With `seeds`, the diagnosis also has the risk over that many initialisations.

        `trial` holds the keywords `optimizer`, `steps` and `clip`, or nothing.
        """
        progress("Measuring", 0, 0)
        model, factory = self.loaded.model, self.loaded.factory
        with self._as_command():
            arguments = self.arguments(trial=bool(trial)) | trial
            result = diagnose(
                model, **arguments, ignore=ignore, predict=predict, memory=memory or MEMORY, progress=progress
            )
        if seeds:
            risk = seed_risk(
                lambda: _placed_like(model, factory().train(model.training)),
                **self.arguments(),
                seeds=seeds,
                progress=progress,
            )
            result = replace(result, seed_risk=risk)
        return self._named(result)

    def diagnose_without_weights(
        self, *, memory: int | None, ignore: Iterable[str], progress: Progress
    ) -> Diagnosis:
        """For a model that was loaded without allocating them."""
        progress("Recording a forward pass", 0, 0)
        options: dict[str, Any] = {"labels": self.labels, "memory": memory or MEMORY, "progress": progress}
        with self._as_command():
            return self._named(diagnose(lambda: self.loaded.model, self.inputs, ignore=ignore, **options))

    def predict(self, *, memory: int | None, progress: Progress) -> Profile:
        progress("Recording a forward pass", 0, 0)
        model = self.loaded.model
        return self._named(
            predict(model, self.inputs, labels=self.labels, memory=memory or MEMORY, progress=progress)
        )

    def repair(self, **keywords: Any) -> Repair:
        with self._as_command():
            result = repair(self.loaded.model, **self.arguments(trial="optimizer" in keywords), **keywords)
        lr, trial = result.lr, result.after.trial
        if lr and trial and any(trial.lr):  # --lr scales all the groups' rates
            lr = tuple(float(f"{rate_flag(lr, trial.lr) * each / max(trial.lr):.3g}") for each in trial.lr)
        return replace(result, before=self._named(result.before), after=self._named(result.after), lr=lr)

    def find_lr(self, **keywords: Any) -> LearningRate:
        with self._as_command():
            result = find_lr(self.loaded.model, **self.arguments(trial=True, optional=False), **keywords)
        return replace(
            result,
            model=self.name,
            diagnosis=result.diagnosis and self._named(result.diagnosis),
            notes=(*result.notes, *self.notes),
        )

    def arguments(self, *, trial: bool = False, optional: bool = True) -> dict[str, Any]:
        """The one batch or, for a trial of an optimiser, the loader. An `optional` trial can be left out."""
        if not trial:
            return (
                {"inputs": self.loader}
                if self.takes_labels
                else {"inputs": self.inputs, "labels": self.labels}
            )
        model = self.loaded.model
        without = ["Leave out --optimizer, --lr and --steps to check the network alone."] if optional else []
        if self.loader is None:
            kind = "images and their boxes in COCO's format" if is_detector(model) else "labelled examples"
            raise InputError(
                " ".join([f"A trial of the optimiser needs real data. Name {kind} with --data.", *without])
            )
        batch = TrainingSetup.of(model, self.loader).batch
        with preserved(model):
            graph = record(model, batch)
        if not (graph.loss_values or implied_loss(graph, batch.labels)):
            cause = (
                "the data has no labels for it"
                if batch.labels is None
                else "the labels are not classes of its output"
            )
            reasons = [note for note in self.notes if note.startswith("Labels are left out")]
            raise InputError(
                " ".join(
                    [
                        f"A trial of the optimiser needs a loss, but the model returns none, and {cause}.",
                        *reasons,
                        "Name data with a class for each input, or pass your own loss to skipscope.diagnose "
                        "in Python.",
                        *without,
                    ]
                )
            )
        return {"inputs": self.loader}

    def _named(self, result: Analysis) -> Analysis:
        notes = (*self.notes, *self.loaded.notes, *result.notes)
        if isinstance(result, Profile):
            return replace(result, model=self.name, notes=notes)
        return replace(result, measured=replace(result.measured, model=self.name), notes=notes)

    @contextmanager
    def _as_command(self) -> Iterator[None]:
        with worded_for("command"), set_to(FACTORY, self.loaded.source):
            yield


def _placed_like(model: nn.Module, other: nn.Module) -> nn.Module:
    device = device_of(model)
    return other if device is None or device_of(other) == device else move(other, device)
