"""A watch leaves nothing behind, whatever goes wrong."""

import copy
import gc
import pickle
import threading
import time
import weakref
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import torch.nn.functional as F
from torch import nn, optim
from torch.utils.data import DataLoader, TensorDataset

import skipscope
from skipscope._utils.global_state import isolated
from skipscope._utils.instances import instances_of
from tests.watching.loops import (
    STEPS,
    batch,
    codes,
    from_seed,
    hooks,
    network,
    repeated,
    usual,
    watched,
)


@pytest.mark.parametrize(
    "target",
    [
        "watching.run_as_trial.examine",
        "watching.layer_samples.SampledRows",
        "watching.loop.ModelRun.take_step",
        "replay.copies.Copies.keep",
        "watching.outputs.WatchReport.save",
    ],
)
def test_a_fault_of_the_watchers_own_is_told_once_and_the_training_goes_on(
    target, monkeypatch, caplog, tmp_path
):
    alone = from_seed(repeated(usual))
    monkeypatch.setattr(f"skipscope.{target}", lambda *args, **kwargs: 1 / 0)
    with skipscope.watch(out=tmp_path, every=5) as run:
        torch.testing.assert_close(from_seed(repeated(usual)), alone, rtol=0, atol=0)
    (record,) = caplog.records
    assert "ZeroDivisionError" in record.message and "ZeroDivisionError" in run.report.unchecked[0]
    assert run.verdict == ("healthy" if "SampledRows" in target or "save" in target else None)


def test_the_users_error_passes_through_and_nothing_stays_hooked():
    before = hooks()
    with pytest.raises(RuntimeError, match="shapes"), skipscope.watch() as run:
        model = repeated(usual)()
        model(torch.randn(4, 9))
    assert hooks() == before and run.verdict == "healthy"


def test_a_model_carries_nothing_of_the_watch_and_is_freed_when_the_loop_drops_it():
    with skipscope.watch() as run:
        model = repeated(usual)()
        assert b"skipscope" not in pickle.dumps(copy.deepcopy(model))
        first = weakref.ref(model)
        model = repeated(usual)()
        gc.collect()
        assert first() is None
    assert run.verdict == "healthy" and [each.steps for each in run.report.models] == [STEPS, STEPS]


def test_the_weights_of_a_model_that_has_learned_are_freed_before_another_is_built():
    with skipscope.watch() as run:
        model = network()
        optimizer, weight = optim.Adam(model.parameters(), 1e-2), weakref.ref(model[0].weight)
        for step in range(45):
            usual(model, optimizer, step)
        del model, optimizer
        gc.collect()
        assert weight() is None
    assert (run.verdict, run.report.models[0].steps) == ("healthy", 45)


def test_the_users_hooks_and_output_see_nothing_of_the_remedies(capsys):
    model, steps = network(), []
    model[0].register_forward_hook(lambda *_: print("forward"))
    optimizer = optim.SGD(model.parameters(), 1e-7)
    optimizer.register_step_post_hook(lambda *_: steps.append(1))
    run = watched(lambda: [usual(model, optimizer, step) for step in range(40)])
    assert codes(run) == ["lr_too_low"] and "trial" not in run.findings[0].message
    assert len(steps) == capsys.readouterr().out.count("forward") == 40


def test_a_pass_without_backward_neither_hides_a_fault_nor_keeps_later_batches():
    model, (inputs, labels) = network(), batch(1280)
    optimizer = optim.SGD(model.parameters(), 1e-7)
    with skipscope.watch() as run:
        model(inputs[:2])
        for given, targets in DataLoader(TensorDataset(inputs, labels), 32):
            optimizer.zero_grad()
            F.cross_entropy(model(given), targets).backward()
            optimizer.step()
        model.eval()(inputs)
        with torch.no_grad():
            kept = [(weakref.ref(given := batch()[0]), model(given) + given.sum())[0] for _ in range(20)]
        assert not any(each() is not None for each in kept[:-1])
    assert (run.verdict, codes(run)) == ("failing", ["lr_too_low"])


def test_a_state_that_is_detached_in_place_keeps_no_earlier_batch():
    cell, state, kept = nn.GRUCell(8, 4), torch.zeros(32, 4), []
    optimizer = optim.Adam(cell.parameters(), 0.02)
    with skipscope.watch():
        for _ in range(STEPS):
            inputs, labels = batch()
            kept.append(weakref.ref(inputs))
            state = cell(inputs, state.detach_())
            optimizer.zero_grad()
            F.cross_entropy(state, labels).backward()
            optimizer.step()
        assert not any(each() is not None for each in kept[:-2])


def test_the_interpreter_waits_for_a_check_that_an_interrupt_has_left_running():
    """A daemon thread that is inside PyTorch as the interpreter ends aborts the process."""
    assert isolated(lambda: threading.current_thread().daemon) is False


def test_a_search_for_objects_spares_a_thread_that_is_building_a_tuple():
    model, is_done = nn.Linear(2, 2), threading.Event()

    def build():
        while not is_done.is_set():
            tuple(time.sleep(0) for _ in range(40))

    with ThreadPoolExecutor(1) as pool:
        building = pool.submit(build)
        found = [model in instances_of(nn.Module) for _ in range(4)]
        is_done.set()
    assert all(found) and building.exception() is None
