"""Two ranks that drift apart or share their batches, and sound ones that resemble them."""

import sys

import pytest
import torch
import torch.distributed as dist
from torch import optim
from torch.multiprocessing import start_processes
from torch.nn.parallel import DistributedDataParallel

import skipscope
from tests.watching.loops import loss_of, mlp, step

pytestmark = [
    pytest.mark.filterwarnings("ignore:.*use of fork"),
    pytest.mark.skipif(sys.platform != "linux", reason="needs fork"),
]


def meet(store, rank):
    own = dist.FileStore(f"{store}-meeting", 2)
    own.set(str(rank), "")
    own.wait([str(1 - rank)])


def train(rank, store, how):
    torch.set_num_threads(1)
    dist.init_process_group("gloo", f"file://{store}", rank=rank, world_size=2)
    torch.manual_seed(0)
    model = mlp(4) if how in ("not wrapped", "averaged now and then") else DistributedDataParallel(mlp(4))
    optimizer = optim.Adam(model.parameters(), 0.01 * (1 + rank * (how == "other rates")))
    torch.manual_seed(rank * (how != "same batches"))
    for number in range(40):
        step(optimizer, loss_of(model))
        if number == 20:  # the two meet without a collective
            meet(store, rank)
        for each in model.parameters() if how == "averaged now and then" and number == 30 else ():
            dist.all_reduce(each.data.div_(2))
    dist.barrier()


@pytest.mark.parametrize(
    ("how", "words"),
    [
        ("other rates", "the weights of two ranks differ"),
        ("not wrapped", "never communicate"),
        ("same batches", "train on the same batches"),
        ("averaged now and then", None),
    ],
)
def test_the_ranks_are_compared_through_their_store(how, words, tmp_path, monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    with skipscope.watch() as run:
        start_processes(train, (tmp_path / "store", how), nprocs=2, start_method="fork")
    assert words in run.findings[0].message if words else (run.verdict, run.findings) == ("healthy", ())
