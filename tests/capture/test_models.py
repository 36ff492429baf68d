"""Ways of writing a model that must not change what is measured."""

import copy
from collections import namedtuple
from dataclasses import dataclass

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint
from torch.utils.data import DataLoader, TensorDataset

import skipscope
from skipscope.capture import Batch, preserved, record
from tests.measurement.reference import Net, angles, assert_agrees, by_hooks, numbers, rms, rows, square_loss


@pytest.fixture
def layers():
    return {"a": nn.Linear(6, 6), "b": nn.Linear(6, 6)}


@pytest.fixture
def mlp():
    block = nn.Sequential(nn.Linear(6, 6), nn.BatchNorm1d(6), nn.ReLU())
    return nn.Sequential(nn.Linear(6, 6), block, nn.Linear(6, 3))


def graph_of(model, inputs):
    with preserved(model):
        return record(model, Batch.of(inputs))


@pytest.mark.parametrize("shape", [(5, 6), (5, 4, 6)])
def test_in_place_shared_and_functional_relus(layers, shape):
    def in_place(m, x):
        h = m.b(m.relu(m.a(x)))
        h += x
        return m.relu(h)

    x = torch.randn(shape)
    steps = [layers["a"](x.requires_grad_())]
    for step in (F.relu, layers["b"], x.add, F.relu):
        steps.append(step(steps[-1]))
    gradients = torch.autograd.grad(square_loss(steps[-1]), steps)
    expected = [
        n for h, g in zip(steps, gradients, strict=True) for n in (angles(h).mean().item(), rms(h), rms(g))
    ]
    for relu in (nn.ReLU(), nn.ReLU(inplace=True), F.relu, torch.relu_):
        assert numbers(Net(in_place, relu=relu, **layers), x) == pytest.approx(expected, rel=1e-4)
    assert list(rows(Net(in_place, relu=nn.ReLU(), **layers), x)) == ["a", "relu", "b", "add", "relu:2"]


def test_a_view_that_is_read_and_then_overwritten(layers):
    def forward(relu):
        return lambda m, x: m.b((h := m.a(x)).add(1) + relu(h))

    x = torch.randn(5, 4, 6)
    twin = numbers(Net(forward(torch.relu), **layers), x)
    assert numbers(Net(forward(torch.relu_), **layers), x) == pytest.approx(twin)


def test_writes_through_views(layers):
    def whole(m, x):
        h = m.a(x)
        h.view(-1).relu_()
        return m.b(h)

    def halves(m, x):
        h = x.new_zeros(x.shape)
        h[:, :3].copy_(m.a(x)[:, :3])
        h[:, 3:].copy_(m.b(x)[:, 3:])
        return h

    x = torch.randn(5, 6)
    assert numbers(Net(whole, **layers), x) == pytest.approx(
        numbers(nn.Sequential(layers["a"], nn.ReLU(), layers["b"]), x)
    )
    model = Net(halves, **layers)
    assert_agrees(rows(model, x, loss=square_loss), by_hooks(model, lambda twin: square_loss(twin(x)), "ab"))


def test_an_accumulator_keeps_its_zeros_in_the_graph(layers):
    graph = graph_of(Net(lambda m, x: torch.zeros(5, 6).add_(m.a(x)), **layers), torch.randn(5, 6))
    assert not graph.nodes[-1].inputs[0].tensor.any()


def test_inputs_that_are_normalised_in_place(layers):
    x = torch.randn(5, 6)
    model = Net(lambda m, x: m.a(x.div_(x.std())), **layers)
    assert_agrees(
        rows(model, x, loss=square_loss), by_hooks(model, lambda twin: square_loss(twin(x.clone())), "a")
    )


@dataclass
class Result:
    cache: None
    scores: torch.Tensor


@pytest.mark.parametrize(
    ("wrap", "name"),
    [
        (lambda y: (None, y), "output[1]"),
        (lambda y: {"loss": None, "hidden": y * 2, "logits": y}, "output['logits']"),
        (lambda y: {"ids": y.argmax(1), "heads": [y]}, "output['heads'][0]"),
        (lambda y: Result(None, y), "output.scores"),
        (lambda y: namedtuple("Pair", "main aux")(y, None), "output.main"),
    ],
)
def test_structured_results_and_keyword_only_inputs(layers, wrap, name):
    x = torch.randn(5, 6)
    profile = skipscope.measure(Net(lambda m, *, pixels: wrap(m.a(pixels)), **layers), {"pixels": x})
    assert profile.output == name
    assert profile.layers[-1].rms == pytest.approx(rms(layers["a"](x)))


def test_ids_and_masks_keep_their_types():
    def forward(m, ids, mask):
        assert (ids.dtype, mask.dtype) == (torch.int32, torch.bool)
        return m.embed(ids) * mask[..., None]

    model, ids = Net(forward, embed=nn.Embedding(9, 4)), torch.randint(9, (5, 3), dtype=torch.int32)
    profile = skipscope.measure(model, (ids, ids > 1))
    assert (profile.layers[0].name, profile.input_angle) == ("embed", None)
    assert profile.layers[0].angle == pytest.approx(angles(model.embed(ids)).mean().item())


@pytest.mark.parametrize("length", [3, 5])
@pytest.mark.parametrize("kind", [nn.TransformerEncoderLayer, nn.LSTM, nn.GRU])
def test_sequence_first_agrees_with_batch_first(kind, length):
    def forward(m, x):
        h = m.body(m.a(x))
        return h[0] if isinstance(h, tuple) else h

    first = Net(forward, a=nn.Linear(6, 6), body=kind(6, 2, batch_first=True)).eval()
    second = Net(forward, a=nn.Linear(6, 6), body=kind(6, 2)).eval()
    second.load_state_dict(first.state_dict())
    x = torch.randn(5, length, 6)
    assert numbers(second, x.transpose(0, 1)) == pytest.approx(numbers(first, x), rel=1e-4)


def test_a_recurrence_read_at_its_last_state(layers):
    model = Net(lambda m, x: m.b(m.rnn(m.a(x))[1][0][-1]), rnn=nn.LSTM(6, 6, 2, batch_first=True), **layers)
    x = torch.randn(2, 4, 6)
    measured = rows(model, x, loss=square_loss)
    assert_agrees(measured, by_hooks(model, lambda twin: square_loss(twin(x)), "ab"))
    assert measured["rnn"].grad_rms > 0


def test_the_executed_branch_is_analysed(layers):
    model = Net(lambda m, x: m.a(x) if x.sum() > 0 else m.b(x), **layers)
    assert [list(rows(model, sign * torch.rand(4, 6))) for sign in (1, -1)] == [["a"], ["b"]]


def test_lazy_modules_are_not_materialised():
    model = nn.Sequential(nn.LazyLinear(3))
    with pytest.raises(skipscope.ModelError, match="Call it once"):
        skipscope.measure(model, torch.randn(4, 6))
    assert model[0].has_uninitialized_params()


def compiled(model):
    return torch.compile(model, backend="eager")


def parallel(model):
    """It would move the model to a machine's only GPU."""
    return nn.DataParallel(model).cpu()


@pytest.mark.parametrize("wrap", [compiled, parallel, lambda model: compiled(parallel(model))])
def test_wrappers(mlp, wrap):
    x = torch.randn(5, 6)
    assert rows(wrap(mlp), x) == rows(mlp, x)
    assert rows(nn.Sequential(mlp[0], wrap(mlp[1]), mlp[2]), x) == rows(mlp, x)


def test_distributed_data_parallel(mlp, tmp_path):
    torch.distributed.init_process_group("gloo", init_method=f"file://{tmp_path}/store", rank=0, world_size=1)
    try:
        x = torch.randn(5, 6)
        assert rows(nn.parallel.DistributedDataParallel(mlp), x) == rows(mlp, x)
    finally:
        torch.distributed.destroy_process_group()


@pytest.mark.parametrize("reentrant", [False, True])
def test_checkpointing(mlp, reentrant):
    x = torch.randn(5, 6)
    model = Net(lambda m, x: m.net[2](checkpoint(m.net[1], m.net[0](x), use_reentrant=reentrant)), net=mlp)
    assert rows(model, x) == rows(Net(lambda m, x: m.net(x), net=mlp), x)
    assert "Checkpoint" in checkpoint(mlp, x.requires_grad_(), use_reentrant=True).grad_fn.name()


def test_the_fused_encoder_has_the_rows_of_train_mode():
    model = nn.TransformerEncoder(nn.TransformerEncoderLayer(8, 2, 16, dropout=0.0, batch_first=True), 2)
    padding = torch.zeros(4, 5).masked_fill(torch.arange(5) > 3, -torch.inf)
    inputs = {"src": torch.randn(4, 5, 8), "src_key_padding_mask": padding}
    training = rows(model, inputs)
    assert all(row.finite for row in training.values())
    with torch.no_grad():
        assert rows(model.eval(), inputs) == training
        assert [node.name for node in graph_of(model, inputs).rows] == list(training)


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_frozen_weights_without_gradients(mode):
    model = nn.Sequential(nn.Embedding(9, 6), nn.ReLU(inplace=True), nn.BatchNorm1d(3), nn.Linear(6, 2))
    ids, labels = torch.randint(9, (4, 3)), torch.randint(2, (4, 3))
    expected = rows(model, ids, labels=labels)
    with mode():
        assert rows(model.requires_grad_(False), ids.clone(), labels=labels.clone()) == expected
    assert expected["0"].grad_rms > 0


def test_a_model_built_in_inference_mode(mlp):
    x = torch.randn(5, 6)
    with torch.inference_mode():
        twin = copy.deepcopy(mlp)
        assert rows(twin, x) == rows(mlp, x)
    assert twin[0].weight.is_inference()


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_half_precision(layers, dtype):
    model, x = nn.Sequential(layers["a"], nn.Tanh(), layers["b"]), torch.randn(8, 6)
    expected = pytest.approx(numbers(model, x), rel=0.03)
    with torch.autocast("cpu", dtype):
        assert numbers(model, x) == expected
    assert numbers(model.to(dtype), x.to(dtype)) == expected
    assert "converted" in skipscope.measure(model, x.double().numpy()).notes[0]


class Swish(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        ctx.save_for_backward(x)
        return x * x.sigmoid()

    @staticmethod
    def backward(ctx, gradient):
        (x,) = ctx.saved_tensors
        return gradient * x.sigmoid() * (1 + x * (1 - x.sigmoid()))


@pytest.mark.parametrize("act", [Swish.apply, Net(lambda m, x: Swish.apply(x))])
def test_a_custom_autograd_function(layers, act):
    def forward(m, x):
        return m.b(m.act(m.a(x)))

    x = torch.randn(5, 6)
    assert numbers(Net(forward, act=act, **layers), x) == pytest.approx(
        numbers(Net(forward, act=F.silu, **layers), x)
    )


@pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::FutureWarning")
@pytest.mark.skipif(not hasattr(torch.jit, "script"), reason="this torch cannot compile TorchScript")
@pytest.mark.parametrize("traced", [False, True])
def test_torchscript(mlp, traced):
    x = torch.randn(5, 6)
    script = (lambda module: torch.jit.trace(module.eval(), x)) if traced else torch.jit.script
    model = nn.Sequential(mlp[0], script(mlp[1]), mlp[2])
    measured = rows(model, x, loss=square_loss)
    assert_agrees(measured, by_hooks(mlp, lambda twin: square_loss(twin(x)), "012"))
    assert measured["1"].op == "unknown"
    whole = skipscope.measure(script(mlp), x)
    assert whole.layers[-1].rms == pytest.approx(rms(mlp(x)))
    assert "TorchScript" in whole.notes[0]


@pytest.mark.parametrize("back", [torch.from_numpy, torch.tensor])
def test_a_numpy_round_trip_is_no_constant(layers, back):
    model, x = Net(lambda m, x: m.a(back(x.numpy() * 2)), **layers), torch.randn(5, 6)
    unknown, last = graph_of(model, x).rows
    assert (unknown.op, last.name) == ("unknown", "a")
    assert torch.equal(unknown.outputs[0].tensor, x * 2)
    assert rows(model, x)["a"].rms == pytest.approx(rms(model(x)))


def test_a_mixture_of_experts(layers):
    def forward(m, x):
        tokens = x.flatten(0, 1)
        mixed, choice = torch.zeros_like(tokens), m.router(tokens).argmax(1)
        for index, expert in enumerate([m.a, m.b, m.idle]):
            (chosen,) = torch.where(choice == index)
            mixed.index_add_(0, chosen, expert(tokens[chosen]))
        return x + mixed.view_as(x)

    model, x = (
        Net(forward, router=nn.Linear(6, 2, bias=False), idle=nn.Linear(6, 6), **layers),
        torch.randn(4, 5, 6),
    )
    profile = skipscope.measure(model, x, loss=square_loss)
    assert profile.layers[-1].angle == pytest.approx(angles(model(x)).mean().item())
    assert_agrees(
        {row.name: row for row in profile.layers}, by_hooks(model, lambda twin: square_loss(twin(x)), "ab")
    )
    assert "from a on" in profile.notes[0]


def test_forms_of_input(mlp):
    x, labels = torch.randn(6, 6), torch.arange(6) % 3
    expected = rows(mlp, x, labels=labels)
    assert rows(mlp, DataLoader(TensorDataset(x, labels), 6)) == expected
    assert rows(mlp, (x.numpy(),), labels=list("abcabc")) == expected
    assert rows(mlp, {"input": x}, labels=labels.tolist()) == expected


def test_the_batch_axis_can_be_named(layers):
    x = torch.randn(3, 5, 6)
    expected = angles(layers["a"](x).transpose(0, 1)).mean().item()
    assert rows(layers["a"], x, batch_axis=-2)["linear"].angle == pytest.approx(expected)


def test_constants_made_from_a_signal_are_no_signals(layers):
    model = Net(lambda m, x: m.a(x) * x.new_tensor([2.0]) + torch.ones_like(m.b(x)), **layers)
    graph = graph_of(model, torch.randn(5, 6))
    assert [sum(value.signal for value in node.inputs) for node in graph.rows] == [1, 1]
