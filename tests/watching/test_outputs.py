"""The files, the callback and the history behind them."""

import math

import pytest
from torch import nn, optim

import skipscope
from skipscope.watching.history import History
from tests.watching.loops import (
    network,
    never_cleared,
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
    assert "stale_gradients" in logged[1]["skipscope/finding"] and len(run.report.plot().axes) == 9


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
