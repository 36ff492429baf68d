"""An ignored finding is not reported, and neither hides another fault nor makes a failure look healthy."""

import pytest
import torch
from torch import nn
from torch.nn import functional as F

import skipscope
from tests.cli.test_analysis_commands import folder, run  # noqa: F401
from tests.diagnosis.digits import IMAGES, LABELS, codes, diagnose, loader


def network(*middle):
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(64, 32), *middle, nn.ReLU(), nn.Linear(32, 10))


def tried(model, **options):
    return diagnose(model, optimizer=torch.optim.Adam(model.parameters(), 3e-3), **options)


def deep():
    return network(*(each for _ in range(30) for each in (nn.ReLU(), nn.Linear(32, 32))))


def test_a_harmless_fault_leaves_the_verdict_healthy_and_is_named_as_ignored():
    model = network(nn.BatchNorm1d(32, momentum=0.0))
    assert codes(tried(model)) == ["eval_mismatch"]
    diagnosis = tried(model, ignore=["Eval-Mismatch"])
    assert (diagnosis.verdict, diagnosis.findings) == ("healthy", ())
    assert "ignored as you asked: eval_mismatch" in diagnosis.unchecked[-1]


def test_its_effects_are_not_reported_in_its_place_and_a_failed_trial_is_not_healthy():
    assert codes(tried(deep())) == ["collapse"]
    diagnosis = tried(deep(), ignore="collapse")
    assert (diagnosis.verdict, diagnosis.findings) == (None, ())


def test_a_failure_that_would_end_the_checks_hides_no_other_mistake():
    model, loss = network(nn.Linear(32, 1), nn.Linear(1, 32)), nn.NLLLoss()
    assert codes(tried(model, loss=loss)) == ["bottleneck"]
    assert codes(tried(model, loss=loss, ignore=["bottleneck"])) == ["loss_mismatch"]


def test_a_fault_that_is_ignored_does_not_explain_a_failed_trial():
    model = network()
    model[0].register_forward_hook(lambda *call: call[-1].detach())
    optimizer = torch.optim.SGD(model.parameters(), 3000)
    assert codes(diagnose(model, optimizer=optimizer)) == ["stuck"]
    assert codes(diagnose(model, optimizer=optimizer, ignore=["stuck"])) == ["lr_too_high"]


def test_nothing_is_judged_past_an_overflow():
    model = network()
    nn.init.constant_(model[0].bias, torch.inf)
    diagnosis = tried(model, ignore=["overflow"])
    assert (diagnosis.verdict, diagnosis.findings) == (None, ())


def test_repair_leaves_the_weights_for_an_ignored_fault():
    assert not skipscope.repair(deep(), IMAGES[:64], labels=LABELS[:64], ignore=["collapse"]).changes


@pytest.mark.parametrize(("lr", "found"), [(3e-3, []), (1e-9, ["lr_too_low"])])
def test_a_watch_tells_only_the_others(lr, found, caplog):
    model = network(nn.Dropout(0.1)).eval()
    optimizer = torch.optim.Adam(model.parameters(), lr)
    with skipscope.watch(ignore=["eval_mismatch"]) as watched:
        for x, y in [*loader(), *loader()]:
            optimizer.zero_grad()
            F.cross_entropy(model(x), y).backward()
            optimizer.step()
    assert codes(watched) == found and (watched.verdict == "healthy") != bool(found)
    assert "eval_mismatch" not in caplog.text
    assert "eval_mismatch" in watched.report.unchecked[-1]


@pytest.mark.parametrize(("given", "words"), [(["colapse"], "nearest are collapse"), ([3], "codes")])
def test_what_is_no_code_is_refused(given, words):
    with pytest.raises(skipscope.InputError, match=words):
        skipscope.watch(ignore=given)


def test_strict_fails_a_network_at_risk_unless_that_is_ignored(tmp_path):
    (tmp_path / "net.py").write_text(
        "from torch import nn\n\ndef make():\n    return nn.Sequential(\n"
        "        nn.Flatten(), nn.Linear(64, 32),\n"
        "        nn.BatchNorm1d(32, momentum=0.0),\n        nn.ReLU(), nn.Linear(32, 10),\n    )\n"
    )
    command = "diagnose net.py:make --data digits --no-predict --check"
    result = run(command)
    assert result.exit_code == 0 and "net.py:6    nn.BatchNorm1d(32, momentum=0.0)," in result.stdout
    assert run(f"{command} --strict").exit_code == 1
    assert run(f"{command} --strict --ignore chaos,eval_mismatch").exit_code == 0
    assert "Pass --check --strict" in run("diagnose net.py:make --strict").stderr
