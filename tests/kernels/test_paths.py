"""The fused path, in both its forms, against the rules."""

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn

import skipscope
from benchmarks import kernel_networks
from benchmarks.kernel_networks import Apply, conv, dense, residual
from skipscope.kernels.fused import tensors
from skipscope.kernels.fused.expressions import Op
from skipscope.kernels.fused.lookup_table import tabulated
from skipscope.kernels.fused.program import Program
from skipscope.kernels.tile_plan import TilePlan
from skipscope.theory.registry import RULES

KINDS = st.sampled_from([("nngp", "standard"), ("ntk", "standard"), ("ntk", "ntk")])
ACTIVATIONS = st.sampled_from(
    [
        nn.ReLU,
        lambda: nn.LeakyReLU(0.2, True),
        nn.Tanh,
        nn.Softplus,
        lambda: Apply(lambda x: x * x.sigmoid() - 0.1),
    ]
)
BIASES = st.sampled_from([0.0, 0.4])


def stale_norm():
    norm = nn.BatchNorm1d(8).double().eval()
    norm.running_var.uniform_(0.5, 2)
    return norm


DENSE = [
    lambda act, bias: nn.Sequential(dense(8, 8, 1.1, bias), act()),
    lambda act, bias: residual(dense(8, 8, 1.0, bias), act(), dense(8, 8, 0.5)),
    lambda act, bias: residual(nn.LayerNorm(8).double(), dense(8, 8, 1.0), act(), dense(8, 8, 0.0, bias)),
    lambda act, bias: nn.Sequential(
        nn.RMSNorm(8).double(), nn.Dropout().eval(), dense(8, 8, 1.0), stale_norm()
    ),
    lambda act, bias: Apply(lambda x, f, g: (x - f(x) * g(x) / 4) * 0.8, act_of(act, bias), act_of(act, 0.2)),
    *(
        lambda act, bias, n=n: nn.Sequential(kernel_networks.highway(8, n), nn.LayerNorm(8).double())
        for n in range(4)
    ),
]
SPATIAL = [
    lambda act, bias: nn.Sequential(conv(4, 4, 3, 1.1, bias, padding=1), act()),
    lambda act, bias: nn.Sequential(
        conv(4, 4, (3, 2), 1.1, bias, padding=(1, 1), stride=(2, 1), groups=2), act()
    ),
    lambda act, bias: nn.Sequential(conv(4, 4, 3, 1.1, bias, padding="same", dilation=2), act()),
    lambda act, bias: nn.Sequential(conv(4, 4, 3, 1.1, bias, padding=1, padding_mode="circular"), act()),
    lambda act, bias: residual(conv(4, 4, 3, 1.0, bias, padding=1), act(), conv(4, 4, 1, 0.5)),
    lambda act, bias: nn.Sequential(nn.AvgPool2d(2, 2, 1), conv(4, 4, 1, 1.1, bias), act()),
    lambda act, bias: Apply(lambda x: F.pad(x[:, :, ::2], (0, 1, 1, 0))),
]
ENDS = [
    nn.Flatten(),
    Apply(lambda x: x.mean((2, 3))),
    nn.Sequential(nn.AdaptiveAvgPool2d((1, 2)), nn.Flatten()),
]


def act_of(act, bias):
    return nn.Sequential(dense(8, 8, 0.8, bias), act())


def blocks(kinds):
    return st.lists(st.tuples(st.sampled_from(kinds), ACTIVATIONS, BIASES), min_size=1, max_size=3)


def program_of(plan):
    return Program(plan.lowering.expr(plan.recording.features(plan.x1)))


def assert_paths_agree(model, x, kind="ntk", parameterization="standard"):
    options, every = {"kind": kind, "parameterization": parameterization}, slice(0, len(x))
    expected = TilePlan(model, x, fused=False, **options).tile(every, every)
    program = program_of(TilePlan(model, x, fused=True, **options))
    tolerance = {"rtol": 1e-6, "atol": 1e-7 * expected.max()}
    for rows, columns in [(every, every), (slice(0, 2), slice(1, len(x)))]:
        grams = program.grams(rows, columns, x.device)
        by_tensors = tensors.run(program, rows, columns, grams, program.scratch // program.lanes * 8)
        for found in (program.tile(rows, columns, x.device, 2), by_tensors):
            torch.testing.assert_close(found, expected[rows, columns], **tolerance)


@settings(max_examples=25)
@given(blocks(DENSE), KINDS, st.booleans())
def test_generated_dense_networks(layers, kind, stem):
    torch.manual_seed(0)
    body = [make(act, bias) for make, act, bias in layers]
    first = dense(8, 8, 1.0, 0.1) if stem else DENSE[1](nn.ReLU, 0.0)
    x = torch.randn(5, 8, dtype=torch.float64) * 0.7
    assert_paths_agree(nn.Sequential(first, *body, dense(8, 3, 1.0, 0.2)), x, *kind)


@settings(max_examples=15)
@given(blocks(SPATIAL), st.sampled_from(ENDS), KINDS)
def test_generated_convolutional_networks(layers, end, kind):
    torch.manual_seed(0)
    body = nn.Sequential(conv(2, 4, 2, 1.0, 0.1), *(make(act, bias) for make, act, bias in layers), end)
    x = torch.randn(3, 2, 4, 5, dtype=torch.float64) * 0.7
    assert_paths_agree(nn.Sequential(body, dense(body(x).shape[1], 2)), x, *kind)


@pytest.mark.parametrize("axes", [1, 3])
def test_other_convolutions_and_an_output_that_keeps_its_positions(axes):
    model = nn.Sequential(conv(2, 4, 2, axes=axes), nn.ReLU(), conv(4, 4, 3, axes=axes, padding=1))
    assert_paths_agree(model, torch.randn(3, 2, *[3] * axes, dtype=torch.float64))


def test_blank_regions_duplicates_and_opposites():
    first = conv(1, 4, 2, bias_std=1.0)
    first.bias.data.zero_()
    x = torch.randn(5, 1, 4, 4, dtype=torch.float64)
    x[0], x[1, :, :2], x[3], x[4] = 0, 0, x[2], -x[2]
    assert_paths_agree(nn.Sequential(first, nn.ReLU(), nn.Flatten(), dense(36, 1)), x)


def test_what_a_model_does_to_its_inputs_is_done_to_every_tile():
    model = nn.Sequential(
        Apply(lambda x: (x.view(len(x), -1) / 255 - 0.5).double().tanh()), kernel_networks.mlp(6, 2)
    )
    assert_paths_agree(model, torch.randint(256, (30, 2, 3), dtype=torch.uint8))


@pytest.mark.parametrize("kind", ["nngp", "ntk"])
@pytest.mark.parametrize("skips", [False, True])
def test_the_table_of_a_scale_free_stack(kind, skips):
    body = (
        [residual(dense(4, 4), nn.ReLU(), dense(4, 4, 1.0)) for _ in range(50)]
        if skips
        else [kernel_networks.mlp(4, 100)]
    )
    x = torch.randn(200, 4, dtype=torch.float64) * torch.logspace(-3, 3, 200)[:, None]
    x[1:8], x[8] = x[0] * (1 + torch.logspace(-7, -1, 7)[:, None] * torch.randn(7, 4)), -x[0]
    program, every = program_of(TilePlan(nn.Sequential(*body), x, kind=kind, fused=True)), slice(0, 200)
    table = tabulated(program, 10**6)
    assert [step.op for step in table.steps] == [Op.GRAM, Op.LOOKUP, Op.SUM]
    by_tensors = tensors.run(table, every, every, table.grams(every, every, x.device), 1 << 24)
    for found in (table.tile(every, every, x.device, 1), by_tensors):
        torch.testing.assert_close(found, program.tile(every, every, x.device, 2), rtol=3e-6, atol=0)


def test_a_stack_with_biases_is_not_tabulated():
    program = program_of(TilePlan(kernel_networks.mlp(4, 10, bias_std=0.1), torch.randn(4, 4), fused=True))
    assert tabulated(program, 10**6) is program


def test_saturating_inputs_go_to_the_rules():
    x = torch.randn(40, 4, dtype=torch.float64)
    x[1] *= 100
    model, part = kernel_networks.mlp(4, 1, weight_std=1.0, activation=nn.Tanh), slice(0, 3)
    found = TilePlan(model, x, fused=True).tile(part, part)
    torch.testing.assert_close(found, skipscope.kernel(model, x[part]))


def test_a_users_rule_overrides_the_fused_path(monkeypatch):
    monkeypatch.setitem(RULES, "relu", RULES["relu"])
    skipscope.rule(F.relu)(lambda input, inplace=False: input * 3)
    x = torch.randn(700, 4, dtype=torch.float64)
    found = skipscope.kernel(kernel_networks.mlp(4, 1, weight_std=1.0), x)
    torch.testing.assert_close(found, 9 * x @ x.T / 4)


@pytest.mark.parametrize("count", [4, 2000])
def test_neither_path_misreads_a_norm_whose_arguments_are_in_another_order(count):
    gain, mean, var = torch.full((8,), 3.0), torch.zeros(8), torch.ones(8)
    norm = Apply(lambda x: torch.batch_norm(x, gain, mean, mean, var, False, 0.1, 1e-5, False))
    with pytest.raises(skipscope.UnsupportedError, match="no rule for batch_norm"):
        skipscope.kernel(nn.Sequential(nn.Linear(4, 8), norm), torch.randn(count, 4))
