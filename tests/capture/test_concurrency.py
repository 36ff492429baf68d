"""Analyses in several threads, and beside a forked process."""

import copy
import multiprocessing
import os
import threading

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import CheckpointFunction

import skipscope
from skipscope._utils.global_state import fork_rng
from tests.capture.test_twins import ANALYSES, two_steps


@pytest.mark.parametrize("shared", [True, False])
def test_concurrent_calls_give_the_results_of_single_ones(shared):
    def build():
        model = skipscope.create_model("residual-bn-4", in_features=8, width=8, seed=0)
        model = nn.Sequential(model, nn.Dropout(0.1))
        model(x).sum().backward()
        return model

    x, results = torch.randn(16, 8), {}
    with fork_rng(0):
        twin = build()
    with fork_rng(0):
        model = build()
    expected = {name: analysis(twin, x) for name, analysis in ANALYSES.items()}
    models = {name: model if shared else copy.deepcopy(model) for name in ANALYSES}
    random_state, checkpoint = torch.get_rng_state(), CheckpointFunction.apply

    def analyse(name):
        results[name] = [ANALYSES[name](models[name], x).to_json() for _ in range(3)]

    threads = [threading.Thread(target=analyse, args=[name]) for name in ANALYSES]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    assert results == {name: [result.to_json()] * 3 for name, result in expected.items()}
    assert torch.equal(torch.get_rng_state(), random_state)
    assert CheckpointFunction.apply == checkpoint
    assert torch._dynamo.eval_frame._stance.stance == "default"
    assert two_steps(model, x) == two_steps(twin, x)


@pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")
def test_a_forked_process_does_not_wait_for_its_parents_threads():
    inside, leave = threading.Event(), threading.Event()

    def hold():
        with fork_rng():
            inside.set()
            leave.wait()

    thread = threading.Thread(target=hold)
    thread.start()
    inside.wait()
    child = multiprocessing.get_context("fork").Process(target=fork_rng().__enter__, daemon=True)
    child.start()
    child.join(30)
    leave.set()
    thread.join()
    assert child.exitcode == 0
