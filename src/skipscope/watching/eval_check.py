"""The check of eval mode, from the first pass that the user's own code runs in that mode."""

from dataclasses import replace

from skipscope.diagnosis.collectors.eval_mode import EvalPass, runs_in_eval_mode
from skipscope.diagnosis.collectors.measured_pass import Signals
from skipscope.diagnosis.collectors.network import Network
from skipscope.diagnosis.collectors.passes import Passes
from skipscope.diagnosis.collectors.response import Response
from skipscope.diagnosis.facts import Facts
from skipscope.diagnosis.judge import Judged, first_fault
from skipscope.diagnosis.rules.network import eval_mismatch
from skipscope.replay.recording import Parts
from skipscope.replay.replica_setup import ReplicaSetup
from skipscope.trials.training_setup import TrainingSetup


def eval_fault(copy: ReplicaSetup, start: Facts, evaluation: Parts) -> tuple[Judged | None, bool]:
    """And whether the two modes could be run on the same inputs. Otherwise only their graphs are compared."""
    if copy.first.recording.autocast:
        evaluation.widen()
    trained, evaluated = (
        [(each.dtype, len(each.shape)) for each in one.sources] for one in (copy.first, evaluation)
    )
    setup, network = replace(start[TrainingSetup], has_eval_mode=True), start[Network]
    known = setup, setup.batch, network, start.get(Response), start.get(Signals)
    is_one_model = len(copy.first.model.calls) == 1
    if trained == evaluated and is_one_model and not (copy.obstacle or evaluation.model.hidden_node):
        copy.replica.add_evaluation(evaluation)
        facts = Facts(*known, Passes(setup, network.graph, setup.saved_state()))
        if runs_in_eval_mode(facts):
            return first_fault(eval_mismatch.CHECK, facts), True
    return first_fault(eval_mismatch.CHECK, Facts(*known, EvalPass(evaluation.graph()[0]))), False
