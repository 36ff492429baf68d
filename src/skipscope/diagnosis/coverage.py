"""What a diagnosis has checked, what it has not, and how to have that checked too."""

from collections.abc import Container, Iterable

from skipscope.diagnosis.collectors.batches import BatchSearch
from skipscope.diagnosis.collectors.eval_mode import runs_in_eval_mode
from skipscope.diagnosis.collectors.network import Network
from skipscope.diagnosis.collectors.passes import Objective, Passes
from skipscope.diagnosis.collectors.response import Response
from skipscope.diagnosis.facts import Facts
from skipscope.diagnosis.judge import Judge
from skipscope.report.format import plural
from skipscope.report.phrases import listed
from skipscope.report.wording import worded
from skipscope.trials.loss_graph import LossGraph
from skipscope.trials.objective_kind import ObjectiveKind
from skipscope.trials.result import TrialResult
from skipscope.trials.training_setup import TrainingSetup

_SHALLOW = 3
"""Nothing builds up over so few layers of weights."""

_CANNOT_TELL = (
    "{% if trial.constant_losses or interface != 'watch' %}"  # a watch goes on to follow the loss itself
    "The {{ 'first steps' if interface == 'watch' else 'trial' }} cannot tell whether the run will learn: "
    "{% if trial.constant_losses %}nothing went wrong, but the loss had not yet beaten a constant guess."
    "{% else %}the value of this loss does not measure progress against a constant "
    "guess.{% endif %}{% endif %}"
)
_REWARD_UNSEEN = (
    "{% if interface != 'watch' %}The steps lowered the first batch's loss, but whether the reward will "
    "rise was not judged.{% endif %}"
)
_NOT_GIVEN = (
    "{% if interface == 'python' %}Pass these to have them checked too: {{ missing|join('; ') }}."
    "{% elif interface == 'command' and not has_optimizer %}To check {{ 'the loss, ' if not has_loss }}the "
    "optimiser and its rate, run diagnose with --optimizer, --lr and {{ 'labelled ' if not has_loss }}--data."
    "{% elif interface == 'command' and not has_loss %}The loss was cross-entropy. To check your own, pass "
    "loss= to skipscope.diagnose in Python.{% endif %}"
)
_LOOP_UNSEEN = (
    "{% if interface in ('python', 'command') %}The training loop itself was not seen: that it clears the "
    "gradients, steps the optimiser and switches modes. skipscope.watch checks that.{% endif %}"
)


def can_tell(judge: Judge) -> bool:
    """Whether to report no fault means that the set-up is healthy."""
    facts = judge.facts
    search, setup, result = facts.get(BatchSearch), facts.get(TrainingSetup), facts.get(TrialResult)
    if judge.has_ended or (search and search.has_one_class):
        return False
    if setup and setup.optimizers:
        return result is not None and result.learns
    return facts.get(Response) is not None or facts[Network].depth <= _SHALLOW


def has_checked_loss(judge: Judge) -> bool:
    is_given = bool(judge.facts[Network].graph.loss_values)
    return "loss_mismatch" in judge.reached and is_given and judge.facts.get(LossGraph) is not None


def has_checked_optimizer(judge: Judge) -> bool:
    has_looked = "not_updated" in judge.reached or judge.facts.get(TrialResult) is not None
    return has_looked and bool(judge.facts[TrainingSetup].optimizers)


def what_was_checked(judge: Judge) -> tuple[str, ...]:
    facts, reached = judge.facts, judge.reached
    result, batches = facts.get(TrialResult), facts[BatchSearch].batches
    has_eval_mode = facts[TrainingSetup].has_eval_mode and "eval_mismatch" in reached
    parts = {
        "each layer's signal": True,
        "the gradient's path": "stuck" in reached,
        "the first batch" if batches < 2 else f"{batches:,} batches": True,
        "eval mode": has_eval_mode and runs_in_eval_mode(facts),
        "the loss": has_checked_loss(judge),
        "the optimiser": has_checked_optimizer(judge),
        f"{plural(len(result.trial.losses) if result else 0, 'step')} of training": result is not None,
    }
    return tuple(part for part, done in parts.items() if done)


def why_unclear(judge: Judge) -> tuple[str, ...]:
    result = judge.facts.get(TrialResult)
    sentence = worded(_CANNOT_TELL, trial=result.trial) if result and result.verdict is None else ""
    return (sentence,) if sentence else ()


def what_was_not(judge: Judge) -> tuple[str, ...]:
    facts = judge.facts
    setup, search, result = facts[TrainingSetup], facts[BatchSearch], facts.get(TrialResult)
    sentences = []
    if result and result.learns and facts[ObjectiveKind].is_reinforcement:
        sentences.append(worded(_REWARD_UNSEEN))
    sentences.append(_not_given(setup, facts[Network]))
    if search.has_one_class and not (
        result and result.relative_improvement is None
    ):  # as a generator's targets are
        sentences.append(
            "All examples that were read are of one class, so they cannot show whether the run will learn. "
            "If the data is sorted, shuffle it."
        )
    elif search.is_partial:
        sentences.append(f"The search for bad values covered only {search.batches:,} of the batches.")
    if facts.get(Passes):
        sentences += _failed_probes(facts)
    if setup.optimizers:
        sentences.append(worded(_LOOP_UNSEEN))
    return tuple(filter(None, sentences))


def _not_given(setup: TrainingSetup, network: Network) -> str:
    has_loss, has_optimizer = bool(network.graph.loss_values), bool(setup.optimizers)
    given = {
        "the loss (loss=)": has_loss,
        "the optimiser and its rate (optimizer=)": has_optimizer,
        "more batches (a DataLoader)": setup.loader is not None,
    }
    missing = [name for name, is_given in given.items() if not is_given]
    return (
        worded(_NOT_GIVEN, missing=missing, has_loss=has_loss, has_optimizer=has_optimizer) if missing else ""
    )


def _failed_probes(facts: Facts) -> list[str]:
    sentences = []
    if facts.get(Objective) and not facts.get(LossGraph):
        sentences.append(
            "The form of the loss was not checked, since its operations cannot be run again on other "
            "predictions."
        )
    if facts.get(Response) is None and facts[Network].is_finite:
        sentences.append(
            "The faults that build up over depth were not scored, since no layer before the head both has "
            "weights and keeps the inputs apart along an axis."
            + ("" if facts[TrainingSetup].optimizers else " A trial of the optimiser would show them.")
        )
    if not runs_in_eval_mode(facts):
        sentences.append(
            "The model does not run in eval mode on these inputs, so neither that mode nor the mixing of "
            "examples was checked."
        )
    return sentences


def what_was_ignored(found: Iterable[str], ignored: Container[str]) -> tuple[str, ...]:
    """Both hold codes."""
    codes = [each for each in dict.fromkeys(found) if each in ignored]
    return (f"This was found, but is ignored as you asked: {listed(codes)}.",) if codes else ()
