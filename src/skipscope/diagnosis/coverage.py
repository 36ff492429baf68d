"""What a diagnosis has checked, what it has not, and how to have that checked too."""

from skipscope.diagnosis.evidence import Evidence
from skipscope.report.format import plural


def what_was_checked(evidence: Evidence) -> tuple[str, ...]:
    setup, trace = evidence.setup, evidence.trace
    parts = {
        "each layer's signal": True,
        "the gradient's path": True,
        "the first batch" if evidence.batches_read < 2 else f"{evidence.batches_read:,} batches": True,
        "eval mode": evidence.runs_in_eval_mode,
        "the loss": evidence.losses is not None and bool(evidence.graph.loss_values),
        "the optimiser": bool(setup.optimizers),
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
    if evidence.has_loss and evidence.losses is None:
        sentences.append(
            "The form of the loss was not checked, since its operations cannot be run again on other "
            "predictions."
        )
    if evidence.response is None and all(row.finite for row in evidence.profile.layers):
        sentences.append(
            "The faults that build up over depth were not scored, since no layer before the head both has "
            "weights and keeps the inputs apart along an axis."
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
        sentences.append(f"The trial cannot tell whether the run will learn: {reason}.")
    if setup.optimizers:
        sentences.append(
            "The training loop itself was not seen: that it clears the gradients, steps the optimiser and "
            "switches modes. skipscope.watch checks that."
        )
    return tuple(sentences)
