"""What a diagnosis has checked, what it has not, and how to have that checked too."""

from skipscope.diagnosis.checks import eval_mode, loss_form, updates
from skipscope.diagnosis.evidence import Evidence
from skipscope.diagnosis.findings import Findings
from skipscope.report.format import plural

_SHALLOW = 3
"""Nothing builds up over so few layers of weights."""


def can_tell(evidence: Evidence) -> bool:
    """Whether to find no fault means that the set-up is healthy."""
    if evidence.data.has_one_class:
        return False
    if evidence.setup.optimizers:
        return evidence.fails is not None
    return evidence.response is not None or evidence.depth <= _SHALLOW


def what_was_checked(findings: Findings) -> tuple[str, ...]:
    """A failure that explains all else ends the checks."""
    evidence, reached = findings.evidence, findings.reached
    setup, trace, batches = evidence.setup, evidence.trace, evidence.data.batches
    has_loss = loss_form.loss_mismatch in reached and bool(evidence.graph.loss_values)
    parts = {
        "each layer's signal": True,
        "the gradient's path": updates.stuck in reached,
        "the first batch" if batches < 2 else f"{batches:,} batches": True,
        "eval mode": eval_mode.eval_mismatch in reached and evidence.runs_in_eval_mode,
        "the loss": has_loss and evidence.losses is not None,
        "the optimiser": bool(setup.optimizers) and (updates.not_updated in reached or trace is not None),
        f"{plural(len(trace.trial.losses) if trace else 0, 'step')} of training": trace is not None,
    }
    return tuple(part for part, done in parts.items() if done)


def what_was_not(evidence: Evidence) -> tuple[str, ...]:
    setup, trace, sentences = evidence.setup, evidence.trace, []
    missing = {
        "the loss (loss=)": not evidence.graph.loss_values,
        "the optimiser and its rate (optimizer=)": not setup.optimizers,
        "more batches (a DataLoader)": setup.loader is None,
    }
    if names := [name for name, is_missing in missing.items() if is_missing]:
        sentences.append(f"Pass these to have them checked too: {'; '.join(names)}.")
    if evidence.data.has_one_class and not (trace and trace.gain is None):  # as a generator's targets are
        sentences.append(
            "All examples that were read are of one class, so they cannot show whether the run will learn. "
            "If the data is sorted, shuffle it."
        )
    elif evidence.data.is_partial:
        sentences.append(f"Only {evidence.data.batches:,} batches were searched for bad values.")
    if evidence.has_loss and evidence.losses is None:
        sentences.append(
            "The form of the loss was not checked, since its operations cannot be run again on other "
            "predictions."
        )
    if evidence.response is None and all(row.finite for row in evidence.profile.layers):
        sentences.append(
            "The faults that build up over depth were not scored, since no layer before the head both has "
            "weights and keeps the inputs apart along an axis."
            + ("" if setup.optimizers else " A trial of the optimiser would show them.")
        )
    if not evidence.runs_in_eval_mode:
        sentences.append(
            "The model does not run in eval mode on these inputs, so neither that mode nor the mixing of "
            "examples was checked."
        )
    if trace and trace.verdict is None:
        reason = "the value of this loss does not measure progress against a constant guess"
        if trace.trial.constant_losses:
            reason = "nothing went wrong, but it ended before the loss had beaten a constant guess"
        sentences.insert(0, f"The trial cannot tell whether the run will learn: {reason}.")
    if setup.optimizers:
        sentences.append(
            "The training loop itself was not seen: that it clears the gradients, steps the optimiser and "
            "switches modes. skipscope.watch checks that."
        )
    return tuple(sentences)
