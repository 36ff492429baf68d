"""The course of a diagnosis: the trial, any remedies, and the judge's stages between them."""

from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass
from functools import partial

import torch

from skipscope._utils.global_state import synchronized
from skipscope._utils.progress import Progress, silent
from skipscope.capture import preserved
from skipscope.capture.modules import members, unwrapped
from skipscope.diagnosis.check import Stage
from skipscope.diagnosis.collectors.blame import blame_or_acquittal
from skipscope.diagnosis.collectors.measured_pass import measure
from skipscope.diagnosis.collectors.network import Network
from skipscope.diagnosis.collectors.passes import Objective
from skipscope.diagnosis.collectors.remedies import Remedies, try_remedies
from skipscope.diagnosis.collectors.trial import BUDGET, run_trial
from skipscope.diagnosis.coverage import (
    can_tell,
    what_was_checked,
    what_was_ignored,
    what_was_not,
    why_unclear,
)
from skipscope.diagnosis.facts import Facts
from skipscope.diagnosis.findings import finding_of
from skipscope.diagnosis.judge import Judge, Judged, verdict_of
from skipscope.diagnosis.locator import Locator
from skipscope.errors import InputError
from skipscope.graph.layers import uses_batch_statistics
from skipscope.graph.trained import is_unused_batch_norm
from skipscope.results import Diagnosis
from skipscope.results.records import Verdict
from skipscope.trials.result import TrialResult
from skipscope.trials.training_setup import TrainingSetup

_FEW_INPUTS = 8
"""With fewer inputs, the mean angle and the probe's variances are noisy."""


@dataclass(frozen=True)
class Examination:
    judge: Judge
    measured: Network
    """In the mode in which the model was given."""
    faults: tuple[Judged, ...]
    verdict: Verdict | None
    checked: tuple[str, ...]
    unchecked: tuple[str, ...]
    doubts: tuple[str, ...]
    """Why the trial cannot tell."""

    @property
    def trial(self) -> TrialResult | None:
        return self.judge.facts.get(TrialResult)

    @property
    def remedies(self) -> Remedies:
        return self.judge.facts.get(Remedies) or Remedies()

    @property
    def better_rate(self) -> TrialResult | None:
        cure = self.remedies.cure
        return cure if cure and not cure.trial.new_weights else None

    @property
    def ignored(self) -> tuple[str, ...]:
        """The sentence that names the ignored faults, if any were found."""
        return what_was_ignored((each.code for each in self.judge.found), self.judge.ignored)

    def diagnosis(self) -> Diagnosis:
        """Without the prediction."""
        facts = self.judge.facts
        locator = Locator.of(facts[TrainingSetup])
        return Diagnosis(
            verdict=self.verdict,
            findings=tuple(finding_of(each, facts, locator) for each in self.faults),
            measured=self.measured.profile,
            notes=tuple(self._notes(facts[Network])),
            trial=self.trial.trial if self.trial else None,
            remedy_trials=tuple(each.trial for each in self.remedies.results),
            checked=self.checked,
            unchecked=self.doubts + self.unchecked + self.ignored,
        )

    def _notes(self, network: Network) -> Iterator[str]:
        if network is not self.measured and any(map(uses_batch_statistics, network.graph.nodes)):
            yield (
                "The rows show eval mode, in which a BatchNorm that has seen no data does not normalise. "
                "The findings are for the batch statistics that training will use."
            )
        if network.is_trained and not self.trial:
            yield "The weights look trained, so only faults that would stop any further learning count."
        if (inputs := network.graph.inputs) < _FEW_INPUTS:
            yield f"The verdict rests on only {inputs} inputs. With 32 or more it is more certain."


@synchronized
@torch.inference_mode(False)
def examine(
    measured: Facts,
    *,
    ignored: Collection[str] = (),
    budget: int = BUDGET,
    new_weights: bool = True,
    trial: Callable[[Facts], TrialResult] | None = None,
    progress: Progress = silent,
) -> Examination:
    """Run the trial, look for a mistake and, if none explains a failure, try remedies.

    Args:
        measured: The facts of a first pass, to which this adds.
        budget: The most steps of all trials together.
        new_weights: Whether to try them as a remedy, besides other rates.
        trial: Gives the first trial's result, in another way than by training.
    """
    with as_in_training(measured) as facts:
        require_loss(facts)
        judge = Judge(facts, ignored)
        judge.run(Stage.BEFORE_TRIAL)
        if facts[TrainingSetup].optimizers and facts[Network].can_train and not judge.has_ended:
            result = (trial or partial(run_trial, progress=progress))(facts)
            facts.add(result, *result.last_pass)
        judge.run(Stage.MISTAKE)
        is_unexplained = (
            (first := facts.get(TrialResult)) is not None and first.fails and not judge.explains_failure
        )
        if is_unexplained:
            facts.add(try_remedies(facts, budget, new_weights=new_weights, progress=progress))
        if not judge.has_ended:
            facts.add(blame_or_acquittal(facts, is_unexplained=is_unexplained))
        judge.run(Stage.DEGREE)
        judge.run(Stage.LAST_RESORT)
        verdict = verdict_of(judge.reported, can_tell=can_tell(judge))
        coverage = what_was_checked(judge), what_was_not(judge), why_unclear(judge)
    return Examination(judge, measured[Network], judge.reported, verdict, *coverage)


def require_loss(facts: Facts) -> None:
    if facts[TrainingSetup].optimizers and not facts.get(Objective):
        raise InputError(
            "A trial of the optimiser needs a loss, but the model returns none, and no labels fit its "
            "output. Pass a function loss(output, labels) as loss=."
        )


@contextmanager
def as_in_training(measured: Facts) -> Iterator[Facts]:
    """Let each BatchNorm that is in eval mode, and has never run, use the batch's statistics."""
    setup = measured[TrainingSetup]
    paths = {node.module for node in measured[Network].graph.nodes if is_unused_batch_norm(node)}
    modules = (each for each in members(unwrapped(setup.model)) if each.path in paths)
    idle = [each.module for each in modules if not each.module.training]
    with preserved(setup.model) if idle else nullcontext():
        for module in idle:
            module.training = True
        yield measure(setup) if idle else measured
