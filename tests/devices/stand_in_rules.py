"""The stand-in keeps each of CUDA's rules. `test_processes.py` runs this in a process of its own."""

import gc

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from tests.devices import stand_in
from tests.devices.stand_in import DEVICE

SIM = torch.get_device_module("sim")
X = torch.rand(4, 4, generator=torch.Generator().manual_seed(0)).to(DEVICE)
ROWS = torch.arange(4).to(DEVICE)
HALF_TYPES = [torch.bfloat16, torch.float16]


@pytest.fixture(autouse=True)
def working_device():
    yield
    stand_in.reset()


@pytest.mark.parametrize("dtype", HALF_TYPES)
def test_autocast_lowers_products(dtype):
    maps = X[None, None]
    with torch.autocast("sim", dtype):
        found = X @ X, F.linear(X, X), F.conv2d(maps, maps), F.scaled_dot_product_attention(maps, maps, maps)
        recurrent = nn.GRU(4, 4).to(DEVICE)(X)[0]
        kept = X.relu(), X.double() @ X.double(), X.cpu() @ X.cpu()
    assert {each.dtype for each in (*found, recurrent)} == {dtype}
    assert [each.dtype for each in kept] == [torch.float32, torch.float64, torch.float32]
    assert torch.equal(found[0], X.to(dtype) @ X.to(dtype))


@pytest.mark.parametrize("dtype", HALF_TYPES)
def test_autocast_raises_sums_norms_and_losses_to_float32(dtype):
    x = X.to(dtype)
    with torch.autocast("sim", dtype):
        found = x.softmax(1), x.sum(), x.norm(), x**2, F.layer_norm(x, (4,)), F.cross_entropy(x, ROWS)
        assert {each.dtype for each in (*found, F.mse_loss(x, x), x[0].dot(X[0]))} == {torch.float32}
        assert x.sum(dtype=dtype).dtype == x.mean().dtype == x[0].dot(x[0]).dtype == dtype


def test_autocast_refuses_binary_cross_entropy():
    with torch.autocast("sim", torch.float16), pytest.raises(RuntimeError, match="unsafe to autocast"):
        F.binary_cross_entropy(X, X)


def test_autocast_keeps_its_copy_of_a_weight_until_the_block_ends():
    weight = X.clone().requires_grad_()
    with torch.autocast("sim", torch.bfloat16):
        before = X @ weight
        weight.detach().zero_()
        assert torch.equal(X @ weight, before)
    with torch.autocast("sim", torch.bfloat16):
        assert not (X @ weight).any()


def test_the_autocast_of_the_cpu_does_not_reach_the_device():
    with torch.autocast("cpu", torch.bfloat16):
        assert (X @ X).dtype == torch.float32


def test_a_gradient_scaler_skips_a_step_that_overflows():
    weight, scaler = X.clone().requires_grad_(), torch.amp.GradScaler("sim", init_scale=2.0**16)
    optimizer, has_moved = torch.optim.SGD([weight], 0.1), []
    for _ in range(2):
        optimizer.zero_grad()
        with torch.autocast("sim", torch.float16):
            scaler.scale((X[:1] @ weight).sum()).backward()
        scaler.step(optimizer)
        scaler.update()
        has_moved.append(not torch.equal(weight, X))
    assert (has_moved, scaler.get_scale()) == ([False, True], 2.0**15)


def test_numpy_takes_neither_the_device_nor_bfloat16():
    with pytest.raises(TypeError, match="sim"):
        X.numpy()
    with pytest.raises(TypeError, match="BFloat16"):
        X.bfloat16().cpu().numpy()


OUT_OF_RANGE = {
    "index": lambda: X[ROWS + 1],
    "index_put": lambda: X.index_put((ROWS + 1,), X),
    "index_select": lambda: X.index_select(0, ROWS + 1),
    "index_select of columns": lambda: X.index_select(1, ROWS + 1),
    "index_add": lambda: X.index_add(0, ROWS + 1, X),
    "gather": lambda: X.gather(1, ROWS[None] + 1),
    "scatter": lambda: X.scatter(1, ROWS[None] + 1, 0.0),
    "one_hot": lambda: F.one_hot(ROWS, 3),
    "embedding": lambda: F.embedding(ROWS - 1, X),
    "embedding_bag": lambda: F.embedding_bag(ROWS + 1, X, ROWS),
    "embedding_bag of sums": lambda: F.embedding_bag(ROWS + 1, X, ROWS, mode="sum"),
    "embedding_bag's offsets": lambda: F.embedding_bag(ROWS, X, ROWS * 2),
    "nll_loss": lambda: F.cross_entropy(X, ROWS + 1),
    "binary_cross_entropy": lambda: F.binary_cross_entropy(X + 1, X),
    "multinomial": lambda: (X - 1).multinomial(1, replacement=True),
}


@pytest.mark.parametrize("name", OUT_OF_RANGE)
def test_a_value_out_of_range_ends_all_later_work(name):
    for call in (OUT_OF_RANGE[name], X.relu, X.cpu, SIM.synchronize):
        with pytest.raises(RuntimeError, match="device-side assert"):
            call()
    assert stand_in.has_failed()
    stand_in.reset()
    assert X.relu().any()


@pytest.mark.parametrize("call", [lambda: X[4], lambda: X.index_select(2, ROWS), lambda: X.gather(0, ROWS)])
def test_an_error_that_the_host_finds_can_be_caught(call):
    with pytest.raises((IndexError, RuntimeError)):
        call()
    assert not stand_in.has_failed()


READS = {
    "item": lambda: X[0, 0].item(),
    "bool": lambda: bool(X[0, 0]),
    "float": lambda: float(X[0, 0]),
    "cpu": X.cpu,
    "tolist": X.tolist,
    "equal": lambda: torch.equal(X, X),
    "allclose": lambda: torch.allclose(X, X),
    "nonzero": X.nonzero,
    "mask": lambda: X[X > 0.5],
    "assignment through a mask": lambda: X.index_put((ROWS >= 0,), X),
    "unique": X.unique,
    "repeat_interleave": lambda: torch.repeat_interleave(ROWS),
    "synchronize": SIM.synchronize,
    "accelerator.synchronize": torch.accelerator.synchronize,
}


@pytest.mark.parametrize("name", READS)
def test_a_read_is_counted(name):
    before = stand_in.reads.total()
    with stand_in.counting() as counts:
        READS[name]()
    assert counts.reads == stand_in.reads.total() - before == 1


def test_work_that_stays_on_the_device_is_no_read():
    layer = nn.LSTM(4, 4).to(DEVICE)
    with stand_in.counting() as counts:
        F.cross_entropy(layer(X[ROWS])[0], ROWS).backward()
        X.clone()[X > 0.5] = 0
    assert (counts.reads, counts.uploads) == (0, 0)


def test_operators_and_uploads_are_counted():
    with stand_in.counting() as outer:
        with stand_in.counting() as inner:
            torch._foreach_norm([X.T.relu(), X[0]])
        torch.ones(4).to(DEVICE)
    assert (inner.operators, inner.uploads, outer.uploads) == (2, 0, 1)
    assert outer.operators > 2


def test_a_capture_lists_its_operators_and_replays_them():
    x = X.clone()
    with stand_in.capturing() as graph:
        assert SIM.is_current_stream_capturing()
        result = (x @ x).neg()
    assert (graph, SIM.is_current_stream_capturing()) == (["mm", "neg"], False)
    x.add_(1)
    graph.replay()
    assert torch.equal(result, -(x @ x))


@pytest.mark.parametrize("call", [*READS.values(), lambda: torch.ones(4).to(DEVICE)], ids=[*READS, "upload"])
def test_a_wait_ruins_a_capture_even_if_its_error_is_caught(call):
    with (
        pytest.raises(RuntimeError, match="previous error during capture"),
        stand_in.capturing(),
        pytest.raises(RuntimeError, match="not permitted when stream is capturing"),
    ):
        call()
    call()


def test_memory_is_live_until_its_last_view_goes():
    gc.collect()
    stand_in.reset_peak_memory()
    start = stand_in.live_memory()
    view = torch.ones(1000, device=DEVICE).neg().add_(1)[:1]
    assert (stand_in.live_memory() - start, stand_in.peak_memory() - start) == (4000, 8000)
    del view
    stand_in.reset_peak_memory()
    assert stand_in.live_memory() == stand_in.peak_memory() == start


def test_memory_runs_out_at_the_cap_and_the_device_goes_on():
    gc.collect()
    with stand_in.memory_cap(stand_in.live_memory() + 4000):
        held = torch.ones(1000, device=DEVICE)
        with pytest.raises(torch.OutOfMemoryError):
            held.neg()
        del held
        torch.ones(1000, device=DEVICE)
    torch.ones(2000, device=DEVICE)


@pytest.mark.parametrize(
    ("layer", "is_changed"), [(nn.LSTM(4, 4, 2, dropout=0.5), True), (nn.Dropout(), False)], ids=type
)
def test_restoring_the_generator_changes_only_recurrent_dropout(layer, is_changed):
    def second_pass(between):
        torch.manual_seed(0)
        layer.to(DEVICE)(X)
        between()
        return layer(X)[0]

    expected = second_pass(lambda: None)
    assert torch.equal(second_pass(SIM.get_rng_state), expected)
    with stand_in.counting() as counts:
        found = second_pass(lambda: SIM.set_rng_state(SIM.get_rng_state()))
    assert (not torch.equal(found, expected), counts.set_rng_states) == (is_changed, 1)


def test_the_lengths_of_packed_sequences_must_be_on_the_cpu():
    with pytest.raises(RuntimeError, match="1D CPU int64 tensor"):
        nn.utils.rnn.pack_padded_sequence(X, 4 - ROWS)
