"""The design of the checks: a file for each, pure rules, and one judge."""

import sys

import pytest
import torch
from torch import nn

import skipscope
from skipscope import codes
from skipscope.diagnosis import judge, rules
from skipscope.diagnosis.check import Message
from skipscope.diagnosis.collectors.passes import Objective, Passes
from skipscope.diagnosis.facts import Facts, needs
from skipscope.report.wording import _compiled
from skipscope.trials.training_setup import TrainingSetup

NEW_CHECK = """
from skipscope.diagnosis.check import Check, Fault, Harm, Message, Stage
from skipscope.diagnosis.collectors.network import Network

CHECK = Check(__name__, Stage.MISTAKE)
FOUND = Message(Harm.MILD, "{{ row|layer }} is a {{ row.op }}.", "Remove it.")


@CHECK.rule
def is_softsign(network: Network) -> Fault | None:
    return next((FOUND.at(row) for row in network.profile if row.op == "softsign"), None)
"""

each_check = pytest.mark.parametrize("check", rules.checks().values(), ids=lambda check: check.code)


@each_check
def test_a_rule_is_given_nothing_that_can_run_the_model(check):
    needed = {need.kind for rule in check.rules for need in needs(rule)}
    assert needed and needed.isdisjoint([Facts, Passes, Objective, TrainingSetup])


@each_check
def test_its_templates_compile_and_the_codes_that_it_names_exist(check):
    messages = [each for each in vars(sys.modules[check.module]).values() if isinstance(each, Message)]
    assert messages and all(_compiled(each.text) and _compiled(each.remedy) for each in messages)
    order = list(rules.checks())
    assert all(order.index(effect) > order.index(check.code) for effect in check.explains)


def test_a_new_check_is_one_file(tmp_path, monkeypatch):
    (tmp_path / "softsign.py").write_text(NEW_CHECK)
    found = codes.all_codes() | {"softsign": "network"}
    monkeypatch.setattr(rules.network, "__path__", [*rules.network.__path__, str(tmp_path)])
    monkeypatch.setattr(rules, "all_codes", lambda: found)
    monkeypatch.setattr(judge, "checks", rules.checks.__wrapped__)
    model = nn.Sequential(nn.Linear(8, 32), nn.Softsign(), nn.Linear(32, 4))
    (finding,) = skipscope.diagnose(model, torch.randn(32, 8), predict=False).findings
    assert (finding.code, finding.severity, finding.subject) == ("softsign", "at_risk", "network")
    assert finding.message == "module 1 (layer 1 of 2) is a softsign."
    assert finding.location.text.startswith("model = nn.Sequential")


def test_a_fact_is_never_replaced():
    facts = Facts(1.5)
    with pytest.raises(AssertionError):
        facts.add(2.5)
    assert (facts[float], facts.get(int)) == (1.5, None)
