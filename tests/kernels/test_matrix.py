"""Tiles, BatchNorm between two sets, files, processes and refusals."""

import copy
import json
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

import skipscope
from benchmarks.kernel_networks import Apply, conv, dense, mlp
from skipscope import InputError, OutputError, UnsupportedError, kernel
from skipscope.kernels.storage import ProgressFile
from skipscope.kernels.tile_plan import TilePlan

SMALL = 1 << 20


def normed(first=False):
    layers = [
        dense(6, 8),
        nn.BatchNorm1d(8),
        nn.ReLU(),
        dense(8, 8),
        nn.BatchNorm1d(8),
        nn.ReLU(),
        dense(8, 1),
    ]
    return nn.Sequential(*[nn.BatchNorm1d(6, affine=False)] * first, *layers).double()


def joined():
    return Apply(lambda x, f, g: g(torch.cat([f(x).relu(), x], 1)), dense(6, 8), dense(14, 1))


@pytest.mark.parametrize("make", [lambda: mlp(6, 8), lambda: mlp(6, 3, bias_std=0.2), joined, normed])
def test_tiles_do_not_change_the_matrix(make):
    model, x = make(), torch.randn(330, 6)
    options = {"kind": "ntk", "reference": x[:16]}
    assert TilePlan(model, x, memory=SMALL, **options).count > 3
    whole, tiled = kernel(model, x, **options), kernel(model, x, memory=SMALL, **options)
    assert torch.equal(tiled, tiled.T)
    torch.testing.assert_close(tiled, whole)
    torch.testing.assert_close(kernel(model, x[:99], x[50:], memory=SMALL, **options), whole[:99, 50:])


@pytest.mark.parametrize("kind", ["nngp", "ntk"])
@pytest.mark.parametrize("first", [False, True])
def test_with_batch_norm_a_column_depends_on_no_other_column(kind, first):
    model, known, unseen = normed(first), torch.randn(20, 6), torch.randn(9, 6) * 3 + 1
    together = kernel(model, known, torch.cat([unseen, known[:2]]), kind=kind)
    torch.testing.assert_close(kernel(model, known, unseen[3:4], kind=kind), together[:, 3:4])
    torch.testing.assert_close(together[:, 9:], kernel(model, known, kind=kind)[:, :2])


@pytest.mark.filterwarnings("ignore:This kernel is approximate")
def test_with_max_pooling_a_column_depends_on_no_other_column():
    pools = nn.MaxPool1d(2), conv(4, 4, 2, axes=1), nn.ReLU(), nn.MaxPool1d(3)
    model, x = (
        nn.Sequential(conv(1, 4, 2, axes=1), nn.ReLU(), *pools, nn.Flatten(), dense(4, 1)),
        torch.randn(6, 1, 9),
    )
    torch.testing.assert_close(kernel(model, x[:1], x[1:2]), kernel(model, x)[:1, 1:2], rtol=1e-5, atol=0)


def test_dropout_shares_a_mask_only_between_an_input_and_itself():
    model, x = nn.Sequential(dense(6, 8, 1.0), nn.Dropout(0.5), dense(8, 1, 1.0)), torch.randn(4, 6).double()
    gram = x @ x.T / 6
    torch.testing.assert_close(kernel(model, x, x), gram)
    torch.testing.assert_close(kernel(model, x), gram + gram.diag().diag())


def test_every_form_of_inputs_and_any_precision():
    model, x = mlp(6, 2), torch.randn(7, 6)
    expected = kernel(model, x)
    loader = DataLoader(TensorDataset(x, torch.zeros(7)), batch_size=3)
    for given in (x.numpy(), (x,), {"input": x}, loader, x.clone().requires_grad_()):
        assert torch.equal(kernel(model, given), expected)
    with torch.inference_mode():
        torch.testing.assert_close(kernel(model.float(), x), expected, rtol=1e-6, atol=0)
    assert kernel(model, x[:1]).shape == (1, 1)


def test_token_ids():
    model = nn.Sequential(nn.Embedding(50, 8), Apply(lambda x: x.mean(1)))
    ids = torch.randint(50, (40, 5))
    counts = F.one_hot(ids, 50).double().mean(1)
    torch.testing.assert_close(kernel(model, ids, kind="ntk", memory=SMALL), counts @ counts.T)


def test_the_empirical_ntk_of_a_linear_model_in_several_tiles():
    model, x = nn.Linear(3000, 4).requires_grad_(False), torch.randn(9, 3000).double()
    found = skipscope.empirical_ntk(model, x, memory=SMALL)
    torch.testing.assert_close(found, x @ x.T + 1, rtol=1e-5, atol=1e-4)
    torch.testing.assert_close(skipscope.empirical_ntk(model, x[:2], x, outputs=1), found[:2])
    assert not model.weight.requires_grad


@pytest.mark.parametrize("function", [kernel, skipscope.empirical_ntk])
def test_the_model_and_the_random_state_are_left_alone(function):
    model, x = nn.Sequential(normed(), nn.Dropout()), torch.randn(5, 6)
    before, state = copy.deepcopy(model.state_dict()), torch.get_rng_state()
    function(model, x)
    assert torch.equal(torch.get_rng_state(), state)
    torch.testing.assert_close(model.state_dict(), before, rtol=0, atol=0)
    assert all(weight.grad is None for weight in model.parameters())


def test_ten_thousand_images_are_tiled_and_timed_before_the_work_starts(tmp_path):
    model = nn.Sequential(
        conv(3, 4, padding=1), nn.ReLU(), nn.AdaptiveAvgPool2d(1), nn.Flatten(), dense(4, 1)
    )
    images, budget = torch.randn(1, 3, 32, 32).expand(10_000, -1, -1, -1), 128 << 20
    plan = TilePlan(model, images, memory=budget)
    assert plan.lowering and plan.side < 64

    def progress(task, done, total):
        raise KeyboardInterrupt(task, done)

    with pytest.raises(KeyboardInterrupt, match=r"'Kernel, about [\d,]+ (min|h|days)', 0"):
        kernel(model, images, memory=budget, progress=progress)
    with pytest.raises(InputError, match=r"needs [\d,]+ bytes"):
        kernel(model, images, memory=SMALL)


def test_the_cost_of_a_matrix():
    cost = skipscope.kernel_cost(mlp(6, 3), torch.randn(3000, 6))
    assert (cost.tiles, cost.output_bytes, cost.fused) == (3, 72 * 10**6, True)
    assert "by the fused path, in 3 tiles" in str(cost)


def interrupted(model, x, path):
    def progress(task, done, total):
        if done == 2:
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        kernel(model, x, memory=SMALL, out=path, progress=progress)


def test_a_file_resumes_after_an_interruption(tmp_path):
    model, x, path, seen = mlp(6, 3), torch.randn(500, 6), tmp_path / "new" / "kernel.npy", []
    interrupted(model, x, path)
    found = kernel(model, x, memory=SMALL, out=path, progress=lambda task, done, total: seen.append(done))
    assert seen[0] == 2
    assert torch.equal(found, kernel(model, x, memory=SMALL))
    assert np.array_equal(np.load(path), found)


def test_a_disk_that_fills_is_an_error_and_the_file_resumes(tmp_path):
    resource = pytest.importorskip("resource")
    model, x, path = mlp(6, 3), torch.randn(500, 6), tmp_path / "kernel.npy"
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)

    def fill_disk(task, done, total):
        if done == 1:
            resource.setrlimit(resource.RLIMIT_FSIZE, (path.stat().st_size // 2, limits[1]))

    try:
        with pytest.raises(OutputError, match="Cannot write"):
            kernel(model, x, memory=SMALL, out=path, progress=fill_disk)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert torch.equal(kernel(model, x, memory=SMALL, out=path), kernel(model, x, memory=SMALL))


def test_a_file_is_never_overwritten_or_mixed(tmp_path):
    model, x, path = mlp(6, 3), torch.randn(500, 6), tmp_path / "kernel.npy"
    interrupted(model, x, path)
    before = path.read_bytes()
    other = nn.Sequential(*(nn.Tanh() if isinstance(layer, nn.ReLU) else layer for layer in model))
    for arguments in ((model, x + 1), (mlp(6, 3, weight_std=1), x), (other, x)):
        with pytest.raises(OutputError, match="other weights, inputs or options"):
            kernel(*arguments, memory=SMALL, out=path)
    assert path.read_bytes() == before
    path.write_bytes(before[:1000])
    with pytest.raises(OutputError, match="Cannot open"):
        kernel(model, x, memory=SMALL, out=path)
    (tmp_path / "kernel.npy.json").unlink()
    with pytest.raises(OutputError, match="missing, damaged"):
        kernel(model, x, memory=SMALL, out=path)


def test_a_progress_file_of_version_1_resumes(tmp_path):
    sample = Path(__file__).parents[1] / "samples" / "kernel-v1.npy.json"
    model, x = nn.Linear(2, 1, bias=False), torch.arange(6.0).view(3, 2)
    nn.init.ones_(model.weight)
    shutil.copy(sample, tmp_path / "kernel.npy.json")
    np.save(tmp_path / "kernel.npy", np.zeros((3, 3)))
    torch.testing.assert_close(kernel(model, x, out=tmp_path / "kernel.npy"), (x @ x.T).double())
    assert json.loads(sample.read_text()).keys() == ProgressFile.model_fields.keys()


SHARED = """
import sys, torch, torch.distributed as dist, skipscope
folder, rank = sys.argv[1], int(sys.argv[2])
dist.init_process_group("gloo", f"file://{folder}/meeting", rank=rank, world_size=2)
model, x = skipscope.create_model("mlp-3", in_features=6, seed=0), torch.load(f"{folder}/x.pt")
options = {"kind": "ntk", "memory": 1 << 20, "group": dist.group.WORLD}
try:
    skipscope.kernel(model, x + rank, **options)
except skipscope.InputError:
    stored = skipscope.kernel(model, x, out=f"{folder}/kernel.npy", **options)
    torch.save([skipscope.kernel(model, x, **options), stored], f"{folder}/{rank}.pt")
options.clear()  # or the group's threads would outlive the interpreter
dist.destroy_process_group()
"""


def test_two_processes_give_the_matrix_of_one(tmp_path):
    model, x = skipscope.create_model("mlp-3", in_features=6, seed=0), torch.randn(500, 6)
    expected = kernel(model, x, kind="ntk", memory=SMALL)
    torch.save(x, tmp_path / "x.pt")
    workers = [subprocess.Popen([sys.executable, "-c", SHARED, tmp_path, rank]) for rank in "01"]
    try:
        assert [worker.wait(300) for worker in workers] == [0, 0]
    finally:
        for worker in workers:
            worker.kill()
    for rank in "01":
        for found in torch.load(tmp_path / f"{rank}.pt"):
            assert torch.equal(found, expected)


def twice():
    layer = nn.Linear(6, 6)
    return nn.Sequential(layer, nn.ReLU(), layer)


REFUSED = {
    "no rule for cumsum": lambda: nn.Sequential(nn.Linear(6, 6), Apply(lambda x: x.cumsum(1))),
    "attention": lambda: nn.Sequential(
        nn.Unflatten(1, (3, 2)), nn.Linear(2, 8), nn.TransformerEncoderLayer(8, 2, 8, batch_first=True)
    ),
    "more than one layer": twice,
    "is random": lambda: nn.Sequential(nn.Dropout(), nn.Linear(6, 6)),
    "mixes the inputs": lambda: nn.Sequential(Apply(lambda x: x - x.mean(0)), nn.Linear(6, 6)),
    "draws random": lambda: nn.Sequential(
        nn.Linear(6, 6), Apply(lambda x: x * x.new_empty(len(x), 1).bernoulli_())
    ),
    "no layer of weights": nn.ReLU,
}


@pytest.mark.parametrize("message", REFUSED)
def test_what_has_no_kernel_is_refused(message):
    with pytest.raises(UnsupportedError, match=message):
        kernel(REFUSED[message](), torch.randn(4, 6))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"kind": "gp"}, "Unknown kind"),
        ({"parameterization": "mup"}, "Unknown parameterization"),
        ({"memory": 2}, "in bytes"),
        ({"x2": torch.zeros(2, 5)}, r"shape \(5,\)"),
        ({"x2": torch.zeros(0, 6)}, "one or more inputs"),
        ({"x2": torch.full((2, 6), torch.nan)}, "NaN"),
        ({"reference": torch.zeros(1, 6)}, "from one input"),
        ({"x1": torch.zeros(4, 5)}, r"x1 has shape \(4, 5\)"),
        ({"group": True}, "process group"),
        ({"out": "kernel.txt"}, "end in .npy"),
    ],
)
def test_bad_input_names_its_cause(options, message):
    with pytest.raises(skipscope.SkipscopeError, match=message):
        kernel(normed(), **{"x1": torch.randn(4, 6)} | options)


def test_changing_the_result_leaves_its_file_alone(tmp_path):
    model, x = normed(), torch.randn(12, 6)
    kernel(model, x, out=tmp_path / "kernel.npy").zero_()
    torch.testing.assert_close(kernel(model, x, out=tmp_path / "kernel.npy"), kernel(model, x))
