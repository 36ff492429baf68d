"""The runs of other threads and of child processes appear in the report, and are left as they are."""

import ast
import gc
import inspect
import multiprocessing
import pickle
import runpy
import sys
import tempfile
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import nullcontext

import pytest
import torch
import torch.nn.functional as F
from torch import nn, optim
from torch.utils.data import DataLoader

import skipscope
from skipscope.watching.options import Options
from tests.watching.loops import codes, hooks
from tests.watching.test_ways import by_hand

pytestmark = pytest.mark.filterwarnings("ignore:.*use of fork")
FORK = multiprocessing.get_context("fork") if sys.platform == "linux" else None
forks = pytest.mark.skipif(not FORK, reason="needs fork")


def train(clears, net=None, status=None):
    generator, net = torch.Generator().manual_seed(0), net or nn.Linear(8, 4)
    optimizer = optim.SGD(net.parameters(), 1.0)
    for _ in range(20):
        inputs = torch.randn(32, 8, generator=generator)
        F.cross_entropy(net(inputs), inputs[:, :4].argmax(1)).backward()
        optimizer.step()
        optimizer.zero_grad() if clears else None
    if status:
        sys.exit(status)


def verdicts(run):
    return sorted((each.verdict, each.steps) for each in run.report.models)


def test_each_thread_has_its_own_run():
    before = hooks(), threading.Thread.start
    with ThreadPoolExecutor(2) as pool, skipscope.watch() as run:
        list(pool.map(train, [True, False]))
    assert verdicts(run) == [("failing", 20), ("healthy", 20)] and codes(run) == ["stale_gradients"]
    assert (hooks(), threading.Thread.start) == before


def test_a_thread_without_an_optimiser_is_followed_from_its_first_backward_pass():
    with skipscope.watch() as run:
        (thread := threading.Thread(target=by_hand)).start()
        thread.join()
    assert [(each.name, each.verdict) for each in run.report.models] == [("net", "healthy")]


@forks
def test_a_child_keeps_its_weights_and_its_status_and_its_fault_is_told(caplog, tmp_path, monkeypatch):
    def in_a_child(block):
        torch.manual_seed(0)
        net = nn.Linear(8, 4).share_memory()
        with block:
            (child := FORK.Process(target=train, args=(False, net, 3))).start()
            child.join()
        return net.weight.tolist(), child.exitcode

    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    assert in_a_child(run := skipscope.watch()) == in_a_child(nullcontext())
    assert verdicts(run) == [("failing", 20)] and "stale_gradients" in caplog.messages[0]
    assert not list(tmp_path.glob("skipscope*"))


@forks
def test_the_runs_of_a_pool_are_judged_before_it_kills_its_workers():
    with skipscope.watch() as run, FORK.Pool(1) as pool:
        pool.map(train, [True, True], 1)
    assert verdicts(run) == [("healthy", 20)] * 2 and run.verdict == "healthy"


@forks
def test_the_workers_of_a_loader_are_not_watched():
    def wrappers(_):
        return hasattr(multiprocessing.connection.Connection.send_bytes, "__wrapped__")

    with skipscope.watch():
        assert list(DataLoader([0], num_workers=1, collate_fn=wrappers, multiprocessing_context=FORK)) == [
            False
        ]


def test_a_spawned_child_that_cannot_import_skipscope_runs_on(monkeypatch):
    sent = pickle.dumps(Options(None, 100, (), "folder"))
    monkeypatch.setitem(sys.modules, "skipscope.watching.children", None)
    assert pickle.loads(sent) is None


def test_a_source_is_read_although_something_else_parses_at_each_collection(tmp_path):
    def parse(*_):
        ast.parse("x")

    (script := tmp_path / "train.py").write_text(inspect.getsource(train) + "x = [1]\n" * 2000)
    gc.callbacks.append(parse)
    try:
        with skipscope.watch() as run:
            runpy.run_path(str(script), globals())["train"](True)
    finally:
        gc.callbacks.remove(parse)
    assert [(each.name, each.verdict) for each in run.report.models] == [("net", "healthy")]
