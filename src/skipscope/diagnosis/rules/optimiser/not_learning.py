"""The trial fails, and no cause was found.

The message lists what was ruled out. The targets may not belong to their inputs, or a hard task may need more
steps to start.
"""

from skipscope.diagnosis.check import Check, Fault, Harm, Message, Part, Stage
from skipscope.diagnosis.collectors.network import Network
from skipscope.diagnosis.collectors.remedies import Remedies
from skipscope.trials.result import TrialResult

CHECK = Check(__name__, Stage.LAST_RESORT, after="slow_learning")
NO_CAUSE = Message(
    Harm.MILD,
    "The set-up learns little or nothing{{ in_trial }}: {{ trial|outcome }}. The gradient reaches the "
    "weights, the optimiser updates them, and nothing was found in the data's scale, the loss or the layers."
    "{% if others or new_weights %} It did no better with {% if others %}other rates "
    "({{ others|map('rates')|join(', ') }}){% endif %}{{ ' or ' if others and new_weights }}"
    "{{ 'new weights' if new_weights }}.{% endif %}",
    "Check that each target belongs to its input, that the batches are shuffled, and that the output can see "
    "what it has to predict. A hard task may just need more steps to start.",
)


@CHECK.rule
def no_cause_found(result: TrialResult, network: Network, remedies: Remedies | None) -> Fault | None:
    if not result.fails:
        return None
    tried = [each.trial for each in remedies.results] if remedies else []
    others = [each.lr for each in tried if not each.new_weights]
    new_weights = len(others) < len(tried)
    return NO_CAUSE.at(
        network.last_row, Part.LOADER, Part.LOSS, trial=result.trial, others=others, new_weights=new_weights
    )
