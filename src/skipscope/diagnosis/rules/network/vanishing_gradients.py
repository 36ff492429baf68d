"""The gradient dies on its way back, although the signal arrives."""

from skipscope.diagnosis.check import ADD_SKIP, NEW_WEIGHTS, Check, Fault, Harm, Message, Stage
from skipscope.diagnosis.collectors.network import Network, sensitivity
from skipscope.diagnosis.collectors.suspicion import Blame
from skipscope.results.records import Fix

CHECK = Check(__name__, Stage.DEGREE, is_repairable=True)
FADES = Message(
    Harm.DEGREE,
    "The gradient fades on its way back, from {{ last.grad_rms|number }} at {{ last|name }} to "
    "{{ row.grad_rms|number }} at {{ row|layer }}. The layers up to there will hardly learn.",
    "{{ 'keep norms and activations off the trunk' if has_skips else 'add skip connections, x+f(x)' }}.",
)

_VANISHED = 1e-3
"""The fraction of the last layer's effect on the loss, below which an earlier layer hardly learns."""


@CHECK.rule
def fades_backwards(blame: Blame, network: Network) -> Fault | None:
    first, last = network.body[0], network.body[-1]
    if not 0 < sensitivity(first) < (limit := _VANISHED * sensitivity(last)):
        return None
    row = next(row for row in reversed(network.body) if sensitivity(row) < limit)
    fault = FADES.at(row, last=last, has_skips=network.has_skips)
    return fault.with_fixes(NEW_WEIGHTS, Fix(kind="pre_norm") if network.has_skips else ADD_SKIP)
