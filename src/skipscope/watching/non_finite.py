"""Names the batch and the first operation behind a loss or a gradient that is not finite."""

import math
from contextlib import suppress

from skipscope.diagnosis.checks.data import bad_data
from skipscope.diagnosis.checks.numerics import exploding_gradients, overflow
from skipscope.diagnosis.evidence import Evidence
from skipscope.errors import SkipscopeError
from skipscope.records import Finding
from skipscope.report.format import number
from skipscope.watching.backward_pass import BackwardPass
from skipscope.watching.module_names import ModuleNames
from skipscope.watching.replay import Replay
from skipscope.watching.side_passes import unnoticed


def explain(broken: BackwardPass, step: int, position: int, names: ModuleNames) -> Finding:
    """Call it before the optimiser's step. `position` counts the step's earlier batches."""
    batch = f"batch {position} of step {step:,}" if position else f"the batch of step {step:,}"
    if broken.recording:
        replay = Replay([broken.recording], (), names)
        with suppress(SkipscopeError), unnoticed(replay):
            evidence = Evidence.of(replay.setup())
            for check in (bad_data, overflow, exploding_gradients):
                if fault := check(evidence):
                    message = fault.message.replace("batch 0 (counted from 0)", batch)
                    message += "" if batch in message else f" This came with {batch}."
                    layer, remedy = fault.row.name, fault.remedy
                    return Finding(
                        code=check.__name__, severity="failing", layer=layer, message=message, remedy=remedy
                    )
    is_in_loss = not math.isfinite(broken.loss)
    what = f"The loss is {number(broken.loss)}" if is_in_loss else "The gradient is NaN or infinite"
    return Finding(
        code="overflow" if is_in_loss else "exploding_gradients",
        severity="failing",
        layer="",
        message=f"{what} for {batch}. A second pass on that batch did not show where it starts.",
        remedy="Check that batch's targets, and find the operation with torch.autograd.detect_anomaly().",
    )
