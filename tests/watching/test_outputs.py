"""The files, the callback and the history behind them."""

import gc
import math
import random
import sys
from functools import partial
from unittest import mock

import numpy as np
import pytest
import torch
from torch import distributed, nn, optim

import skipscope
from skipscope.watching import outputs
from skipscope.watching.history import History
from tests.watching.loops import (
    loss_of,
    mlp,
    network,
    never_cleared,
    repeated,
    usual,
    watched,
)


def test_the_page_the_json_tensorboard_and_the_callback_tell_the_same(tmp_path):
    events = pytest.importorskip("tensorboard.backend.event_processing.event_accumulator")
    model, logged = nn.Sequential(), []
    model.add_module("<b>", network())
    optimizer = optim.Adam(model.parameters(), 0.02)
    run = watched(
        lambda: [never_cleared(model, optimizer, step) for step in range(45)],
        out=tmp_path,
        every=20,
        callback=logged.append,
    )
    assert skipscope.load_report(tmp_path / "watch.json") == run.report
    page = (tmp_path / "watch.html").read_text()
    assert "&lt;b&gt;.2" in page and "<b>.2" not in page and "refresh" not in page
    angles = [math.degrees(each.angle) for each in run.report.models[0].samples if each.layer == "<b>.2"]
    log = events.EventAccumulator(str(tmp_path / "tensorboard")).Reload().Scalars("skipscope/angle/<b>.2")
    assert {each.step for each in log} >= {0, 20, 40} and [each.value for each in log] == pytest.approx(
        angles
    )
    assert [each["skipscope/angle/<b>.2"] for each in logged if "skipscope/step" in each] == angles
    assert "stale_gradients" in logged[1]["skipscope/finding"] and len(run.report.plot().axes) == 11


def test_earlier_reports_are_kept_and_a_scripts_own_events_stay(tmp_path):
    pytest.importorskip("tensorboard")
    (own := tmp_path / "tensorboard" / "events.out.tfevents.1.host").parent.mkdir()
    own.touch()
    for steps in (1, 2, 3):
        watched(repeated(never_cleared, steps), out=tmp_path)
    reports = [skipscope.load_report(tmp_path / f"watch{number}.json") for number in ("-1", "-2", "")]
    assert [each.models[0].steps for each in reports] == [1, 2, 3] and (tmp_path / "watch-2.html").exists()
    assert [len(list(each.iterdir())) for each in sorted(tmp_path.glob("tensorboard*"))] == [2, 1, 1]
    assert own.exists()


@pytest.mark.parametrize("rank", [0, 1])
def test_the_rank_is_that_of_a_group_which_lives_only_inside_the_block(tmp_path, monkeypatch, rank):
    monkeypatch.setattr(outputs, "_group_rank", None)
    monkeypatch.setenv("RANK", str(1 - rank))
    model, logged = network(), []
    with skipscope.watch(out=tmp_path, callback=logged.append), monkeypatch.context() as group:
        group.setattr(distributed, "is_initialized", lambda: True)
        group.setattr(distributed, "get_rank", lambda: rank)
        never_cleared(model, optim.SGD(model.parameters(), 0.1), 0)
    assert any(tmp_path.iterdir()) == bool(logged) == (rank == 0)


def test_a_callback_does_not_commit_the_scripts_step_unless_the_user_says_so():
    commits = []

    def log(data, step=None, commit=None):
        commits.append(commit)

    for callback in (log, partial(log, commit=True), lambda data, **options: log(data, **options)):
        watched(repeated(never_cleared, 1), callback=callback)
    assert commits == [False, True, None]


def test_writing_neither_draws_from_the_generators_nor_sets_them(tmp_path, monkeypatch):
    def state():
        return random.getstate(), np.random.get_state()[1].tolist(), torch.get_rng_state().tolist()

    run, logged = watched(repeated(never_cleared, 5)), []
    before = state()
    for owner, name in (
        (random, "setstate"),
        (np.random, "set_state"),
        (torch, "set_rng_state"),
        (gc, "disable"),
    ):
        monkeypatch.delattr(owner, name)
    written = outputs.Outputs(tmp_path, logged.append, lambda sentence, _: pytest.fail(sentence))
    written.log("", 0, 1.0, list(run.report.models[0].samples))
    written.write(lambda: run.report)
    assert state() == before and logged and (tmp_path / "watch.html").exists()


def test_escape_codes_in_names_reach_neither_the_summary_nor_the_log(caplog):
    def callback(values):
        raise ValueError("\x1b[2J")

    model = type("Net\x1b[31m", (nn.Sequential,), {})(network())
    with skipscope.watch(callback=callback) as run:
        model.train()(
            torch.randn(32, 8)
        ).square().mean().backward()  # by no name, so that its class's is used
        optim.SGD(model.train().parameters(), 0.1).step()
    text = run.report.summary(full=True) + "".join(caplog.messages)
    assert "\x1b" not in text and r"Net\x1b[31m" in text and r"\x1b[2J" in caplog.messages[0]


def test_a_million_steps_take_a_bounded_history():
    history = History()
    for step in range(10**6):
        history.add_loss(1e6 if step == 777_777 else 1.0)
        if step % 50 == 0:
            history.add_samples([skipscope.Sample(step=step, layer="", rms=1.0)])
    assert len(history.losses) <= 600 and 50 < len(history.samples) <= 101
    ((first, _, highest),) = [each for each in history.losses if each[1] > 1]
    assert first <= 777_777 < first + history.losses[1][0] and highest == 1e6
    assert (history.samples[0].step, history.samples[-1].step) == (0, 999_950)


def test_a_short_run_has_its_rates_norms_terms_and_several_samples():
    def train():
        optimizer = torch.optim.SGD(model.parameters(), 0.1)
        for number in range(45):
            optimizer.param_groups[0]["lr"] = 0.1 + number / 1000
            optimizer.zero_grad()
            fit, size = loss_of(model), model[0].weight.square().sum()
            loss = fit + 0.01 * size
            loss -= model[0].bias.sum() / 100
            loss.backward()
            norm = torch.nn.utils.clip_grad_norm_(model.parameters(), 0.5)
            seen[number] = fit.item(), 0.01 * size.item(), -model[0].bias.sum().item() / 100, norm.item()
            optimizer.step()

    model, seen = mlp(4), {}
    found = watched(train).report.models[0]
    assert sorted({each.step for each in found.samples}) == [0, 10, 20, 40]
    assert dict(found.rates) == pytest.approx({each: 0.1 + each / 1000 for each in range(45)})
    assert list(dict(found.loss_terms)) == ["fit", "0.01 * size", "model[0].bias.sum() / 100"]
    for column, curve in enumerate([*dict(found.loss_terms).values(), found.gradient_norms]):
        assert len(curve) == 4 and dict(curve) == pytest.approx(
            {at: seen[at][column] for at, _ in curve}, rel=1e-4
        )


def test_a_notebook_shows_one_page_and_keeps_it_up_to_date(monkeypatch):
    ipython = mock.Mock()
    monkeypatch.setitem(sys.modules, "IPython", ipython)
    watched(repeated(usual, 40))
    first, *_, last = (call.args[0] for call in ipython.display.HTML.call_args_list)
    assert "had not ended" in first and "40 steps" in last and "had not ended" not in last
    assert ipython.display.display.call_count == 1 and ipython.display.display().update.called


def test_the_gradients_norm_is_taken_to_the_end_of_a_longer_run():
    assert watched(repeated(usual, 330)).report.models[0].gradient_norms[-1][0] == 320
