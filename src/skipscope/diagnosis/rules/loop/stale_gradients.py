"""The gradients are not cleared between the optimiser's steps. Only `watch` sees this."""

from skipscope.diagnosis.check import Check, Fault, Harm, Message, Part, Stage
from skipscope.diagnosis.collectors.loop import OFTEN, GradientLog

CHECK = Check(__name__, Stage.MISTAKE)
STALE = Message(
    Harm.MILD,
    "The gradients{% if names %} of {{ names|few }}{% endif %} are not cleared after an optimiser's step, so "
    "the next step applies the old ones again, with the new added.",
    "Call optimizer.zero_grad() once for each optimizer.step(), after it or before the next backward().",
)


@CHECK.rule
def never_cleared(log: GradientLog) -> Fault | None:
    if log.stale_names is None or log.stale < OFTEN:
        return None
    return STALE.at(None, Part.STEP, names=log.stale_names).with_harm(Harm.FATAL, log.stale == log.steps - 1)
