"""The check of eval mode, from the first pass that the user's own code runs in that mode."""

from dataclasses import replace

from skipscope.diagnosis.checks.eval_mode import eval_mismatch
from skipscope.diagnosis.evidence import Evidence
from skipscope.diagnosis.findings import Findings
from skipscope.diagnosis.passes import Passes
from skipscope.records import Finding
from skipscope.watching.recording import Parts
from skipscope.watching.replica_setup import ReplicaSetup


def eval_findings(copy: ReplicaSetup, start: Evidence, evaluation: Parts) -> tuple[list[Finding], bool]:
    """And whether the two modes could be run on the same inputs. Otherwise only their graphs are compared."""
    if copy.first.recording.autocast:
        evaluation.widen()
    trained, evaluated = (
        [(each.dtype, len(each.shape)) for each in one.sources] for one in (copy.first, evaluation)
    )
    is_one_model = len(copy.first.model.calls) == 1
    can_run = trained == evaluated and is_one_model and not (copy.obstacle or evaluation.model.hidden_node)
    if can_run:
        copy.replica.add_evaluation(evaluation)
    setup = replace(start.setup, has_eval_mode=True)
    evidence = replace(start, setup=setup, passes=Passes(setup, start.graph, setup.saved_state()))
    if not (can_run := can_run and evidence.runs_in_eval_mode):
        evidence.eval_screen, evidence.eval_graph = None, evaluation.graph()[0]
    findings, copy.replica.can_run = Findings(evidence), can_run
    findings.run({eval_mismatch: ()})
    copy.replica.can_run = copy.obstacle is None
    return list(findings.in_order()), can_run
