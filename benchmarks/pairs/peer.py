"""torchtest2 on the pairs, called as its README advises.

It gets the real optimiser, the loss and the first 16 examples of the first batch (its README asks for 4 to
16), with its default settings. It is scored twice: by its failures alone, as `report.ok` does, and with its
warnings too, as `strict=True` does.
"""

import torchtest2

from benchmarks.pairs.data import rows

EXAMPLES = 16

# The codes that a complaint of each check is taken to name. A check gets every cause that it is meant for,
# though it does not tell them apart. "Cannot overfit" lists many possible causes, so it names none.
CODES = {
    "optimizer_coverage": {"not_updated"},
    "params_change": {"not_updated", "stuck"},
    "gradient_flow": {"stuck", "not_updated", "dead_units"},
    "loss": {"overflow", "bad_data", "stuck"},
    "output_finite": {"overflow", "bad_data"},
    "gradient_magnitude": {"exploding_gradients", "vanishing_gradients"},
    "initial_loss": {"oversized_head", "exploding_activations", "input_scale", "label_leak"},
    "output_varies": {"collapse", "bottleneck", "dead_units", "vanishing_activations"},
    "eval_determinism": {"eval_mismatch"},
    "batch_independence": {"batch_mixing"},
    "overfit_batch": {"not_learning"},
}


def complaints(setup):
    """The names of the checks that fail, and of those that fail or warn."""
    inputs, targets = rows(setup.batches[0], slice(EXAMPLES))
    own_loss = {"forward_fn": lambda model, x, y: model(x, y), "loss_fn": lambda output, _: output[1]}
    options = own_loss if setup.loss is None else {"loss_fn": setup.loss}
    report = torchtest2.check_model(setup.model, inputs, targets, optimizer=setup.optimizer, **options)
    failures = [result.name for result in report.failures]
    return failures, failures + [result.name for result in report.warnings]


def names_cause(checks, codes):
    return any(CODES.get(check, set()).intersection(codes) for check in checks)
