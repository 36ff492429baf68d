"""What `predict` says about itself, and the ways of calling it."""

import copy
from math import degrees

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st
from sklearn.datasets import load_sample_images
from torch import nn
from torchvision.models import resnet18

import skipscope
from skipscope import InputError, UnsupportedError, measure, predict
from skipscope.graph.trained import structure
from skipscope.theory.registry import RULES
from tests.theory.cases import Wired, dense, smooth
from tests.theory.test_rules import assert_agrees

X = smooth(8, 12)


def crops(count, size):
    photos = torch.tensor(np.stack(load_sample_images().images)).permute(0, 3, 1, 2) / 64 - 2
    corners = [(index % 2, 37 * index % 200, 91 * index % 400) for index in range(count)]
    return torch.stack([photos[n, :, y : y + 4 * size : 4, x : x + 4 * size : 4] for n, y, x in corners])


def sorting():
    return Wired(lambda x, a, b: b(a(x).relu().sort(-1).values).relu(), dense(12), dense())


def test_operator_without_a_rule_is_named_and_rows_are_marked():
    model = sorting()
    predicted, measured = predict(model, X), measure(model, X)
    assert [row.source for row in predicted.layers] == ["exact", "exact", "measured", "resumed", "resumed"]
    assert "no rule for sort" in predicted.notes[0]
    assert predicted.layers[2].angle == pytest.approx(measured.layers[2].angle, rel=1e-4)
    assert predicted.layers[-1].angle == pytest.approx(measured.layers[-1].angle, rel=0.25)


def test_numpy_round_trip_is_no_constant():
    model = Wired(lambda x, a, b: b(torch.from_numpy(np.tanh(a(x).detach().numpy()))), dense(12), dense())
    profile = predict(model, X)
    assert [row.source for row in profile.layers] == ["exact", "measured", "resumed"]
    assert profile.layers[-1].angle > 0.5


STOPPED = {
    "no_grad": lambda x, a, b, c: c(torch.no_grad()(b)(a(x)).relu()),
    "after detach": lambda x, a, b, c: c(b(a(x)).detach().relu()),
    "attention weights": lambda x, a, b, c: ((h := a(x)) @ b(h).mT / 64).softmax(-1).detach() @ c(h),
    "straight through": lambda x, a, b, c: c((h := b(a(x))) + (h.sign() * 9 - h).detach()),
}


@pytest.mark.parametrize("name", STOPPED)
def test_no_gradient_is_predicted_where_none_arrives(name):
    model, inputs = Wired(STOPPED[name], dense(12, 64), dense(64, 64), dense(64, 64)), smooth(4, 3, 12)
    predicted, measured = ([row.grad_rms for row in f(model, inputs)] for f in (predict, measure))
    assert 0 in measured and predicted == pytest.approx(measured, rel=0.5)


def test_a_model_that_takes_a_derivative_itself():
    def forward(x, a, b):
        with torch.enable_grad():
            torch.autograd.grad(a(x.detach().requires_grad_()).tanh().sum(), a.weight)
        return b(a(x))

    assert predict(Wired(forward, dense(12), dense()), X)[-1].grad_rms > 0


def test_recurrent_network_falls_back_on_measurement():
    model = Wired(
        lambda x, a, rnn, b: b(rnn(a(x))[0][:, -1]),
        dense(12, 32),
        nn.GRU(32, 32, batch_first=True),
        dense(32),
    )
    profile = predict(model, smooth(8, 5, 12))
    assert "no rule for gru" in profile.notes[0]
    assert all(np.isfinite([row.angle, row.rms, row.grad_rms]).all() for row in profile.layers)


def test_user_rule(monkeypatch):
    monkeypatch.setitem(RULES, "nan_to_num", None)
    skipscope.rule(torch.nan_to_num, exact=True)(lambda input: input.apply(torch.nan_to_num))
    profile = assert_agrees(
        lambda: Wired(lambda x, a, b: b(a(x).nan_to_num()), dense(12), dense()), X, 0.5, 1.05
    )
    assert {row.source for row in profile.layers} == {"exact"}


def mirrored(weight):
    half = weight[:96, :96].clone()
    weight.copy_(torch.cat([torch.cat([half, -half], 1), torch.cat([-half, half], 1)]))


def low_rank(weight):
    weight += torch.randn(192, 3) @ torch.randn(3, 192) / 40


@pytest.mark.parametrize(
    ("change", "word"),
    [(mirrored, "mirrored"), (nn.init.eye_, "identity"), (low_rank, "trained"), (nn.init.ones_, "constant")],
)
def test_structured_weights_are_reported_from_their_layer_on(change, word):
    model = nn.Sequential(dense(12), nn.ReLU(), dense(), nn.ReLU(), dense())
    assert predict(model, X).unreliable_from is None
    change(model[2].weight.data)
    profile = predict(model, X)
    assert profile.unreliable_from == "2"
    assert word in profile.notes[0]


def test_a_little_training_is_reported():
    model, inputs = nn.Sequential(nn.Linear(64, 128), nn.ReLU(), nn.Linear(128, 8)), torch.randn(8, 64)
    optimizer = torch.optim.Adam(model.parameters(), 3e-3)
    for _ in range(20):
        optimizer.zero_grad()
        F.cross_entropy(model(inputs), torch.arange(8)).backward()
        optimizer.step()
    assert predict(model, inputs).unreliable_from == "0"


def test_copied_layers_are_reported():
    layer = dense()
    assert predict(nn.Sequential(dense(12), layer, nn.ReLU(), copy.deepcopy(layer)), X).unreliable_from == "3"


@given(
    st.integers(1, 200),
    st.integers(1, 200),
    st.sampled_from([nn.init.normal_, nn.init.orthogonal_, nn.init.xavier_uniform_, nn.init.zeros_]),
)
def test_fresh_weights_are_not_flagged(rows, columns, initialise):
    assert structure(initialise(torch.empty(rows, columns))) is None


def test_coarse_grid_is_stated_and_stays_close():
    def build():
        layers = [
            nn.Conv2d(3, 64, 3, padding=1),
            nn.ReLU(),
            nn.MaxPool2d(2),
            nn.Conv2d(64, 128, 3, 2, 1),
            nn.BatchNorm2d(128),
        ]
        return nn.Sequential(
            *layers, nn.ReLU(), nn.AvgPool2d(2), nn.Conv2d(128, 64, 3, padding=1), nn.Upsample(scale_factor=2)
        )

    profile = assert_agrees(build, crops(6, 32), 3, 1.5, memory=1 << 25)
    assert "memory budget" in profile.notes[0]
    assert profile.layers[-1].source == "approximate"


def test_tight_budget_follows_fewer_inputs():
    profile = predict(nn.Sequential(dense(12), nn.ReLU()), smooth(500, 12), memory=1 << 20)
    assert "of the 500 inputs" in profile.notes[0]
    with pytest.raises(InputError, match="bytes"):
        predict(dense(12), X, memory=2)


def test_resnet_in_train_mode():
    model, inputs = resnet18(), crops(8, 48)
    pairs = list(zip(predict(model, inputs).layers, measure(model, inputs).layers, strict=True))
    assert np.mean([abs(degrees(a.angle - b.angle)) for a, b in pairs]) < 1.5
    assert all(1 / 1.5 < a.grad_rms / b.grad_rms < 1.5 and 1 / 1.5 < a.rms / b.rms < 1.5 for a, b in pairs)


@pytest.mark.parametrize(
    ("outputs", "last", "labels"),
    [
        (10, nn.Identity(), torch.arange(8) % 3),
        (10, nn.Softmax(1), torch.arange(8) % 3),
        (10, nn.Identity(), torch.eye(10)[:8]),
        (10, nn.Sigmoid(), (smooth(8, 10) > 0).float()),
        (1, nn.Identity(), torch.arange(8) % 2),
        (1, nn.Sigmoid(), torch.arange(8) % 2),
    ],
)
def test_gradient_of_cross_entropy(outputs, last, labels):
    model = nn.Sequential(dense(12), nn.ReLU(), dense(192, outputs, gain=0.1), last)
    predicted, measured = (
        [row.grad_rms for row in analyse(model, X, labels=labels).layers] for analyse in (predict, measure)
    )
    assert predicted == pytest.approx(measured, rel=0.15)


def test_gradient_of_a_loss_that_the_model_returns():
    def scored(loss):
        return Wired(lambda x, a, b: loss(b(a(x).relu()).flatten(0, 1)), dense(12), dense(192, 40, gain=0.1))

    x, targets = torch.randn(8, 4, 12), torch.arange(32).masked_fill(torch.arange(32) % 2 == 0, -100)
    model = scored(lambda logits: (logits, F.cross_entropy(logits, targets)))
    predicted, measured = ([row.grad_rms for row in each(model, x).layers] for each in (predict, measure))
    assert predicted == pytest.approx(measured, rel=0.15)
    assert "random direction" in predict(scored(lambda logits: logits.square().mean()), x).notes[-1]


@pytest.mark.parametrize(
    ("loss", "is_plain"),
    [
        (nn.CrossEntropyLoss(), True),
        (lambda logits, labels: F.nll_loss(logits.view(-1, 4).log_softmax(1), labels), True),
        (nn.CrossEntropyLoss(reduction="sum"), False),
        (nn.CrossEntropyLoss(torch.tensor([50.0, 1, 1, 1])), False),
        (lambda logits, labels: F.cross_entropy(logits / 0.07, labels), False),
    ],
)
def test_a_diagnosis_says_when_the_predicted_gradient_is_not_that_of_the_loss(loss, is_plain):
    model, labels = nn.Sequential(dense(12), nn.ReLU(), dense(192, 4, gain=0.1)), torch.arange(len(X)) % 4
    found = skipscope.diagnose(model, X, labels=labels, loss=loss)
    agrees = found.predicted.layers[0].grad_rms == pytest.approx(found.measured.layers[0].grad_rms, rel=0.15)
    assert agrees or not is_plain
    assert sum("gradient" in note for note in found.predicted.notes) == (not is_plain)


def test_the_gradient_passes_a_packed_recurrence():
    def forward(x, a, gru, b):
        return b(gru(nn.utils.rnn.pack_padded_sequence(a(x), [5, 4, 3, 2], batch_first=True))[1][-1])

    model = Wired(forward, dense(12), nn.GRU(192, 12), dense(12))
    assert all(row.grad_rms > 0 for row in predict(model, torch.randn(4, 5, 12)).layers)


def test_an_operator_that_cannot_be_run_again_is_refused():
    def slope(x, a):
        with torch.enable_grad():
            return torch.autograd.grad(a(x.requires_grad_()).tanh().sum(), x, create_graph=True)[0]

    with pytest.raises(UnsupportedError, match="cannot run grad again"):
        predict(Wired(slope, dense(12)), X)


def test_operators_refused_for_one_reason_share_a_note():
    model = Wired(lambda x, a: a(x).sort(-1).values.cummax(-1).values, dense(12))
    (note,) = predict(model, X).notes
    assert "sort, cummax" in note


def test_further_refusals_are_listed_by_operator():
    def forward(x, a):
        return torch.from_numpy(np.tanh((x @ a(x).sort(-1).values[:, :12].T).detach().numpy()))

    notes = predict(Wired(forward, dense(12)), X).notes
    assert notes[-1] == "These operators are measured in the same way: unknown."


def test_factory_gives_the_built_models_prediction():
    def build():
        layer = nn.TransformerEncoderLayer(320, 4, 640, dropout=0, batch_first=True)
        return nn.Sequential(nn.Embedding(500, 320), layer, nn.Linear(320, 400))

    ids = torch.randint(20, (4, 6))
    for light, full in zip(predict(build, ids).layers, predict(build(), ids).layers, strict=True):
        assert light.name == full.name
        assert (light.angle, light.rms, light.grad_rms) == pytest.approx(
            (full.angle, full.rms, full.grad_rms), rel=0.05
        )


def test_factory_cannot_fall_back_on_measurement():
    with pytest.raises(UnsupportedError, match="without weights"):
        predict(lambda: Wired(lambda x, a: a(x).sort(-1).values, nn.Linear(1024, 1024)), torch.randn(4, 1024))


def test_zero_weights_give_zeros_and_not_nan():
    model = nn.Sequential(dense(12), nn.Linear(192, 8, bias=False), nn.ReLU(), nn.LayerNorm(8), nn.Tanh())
    nn.init.zeros_(model[1].weight)
    first, *rest = predict(model, X).layers
    assert first.grad_rms == 0
    assert [(row.angle, row.rms) for row in rest] == [(0, 0)] * 4


LAYERS = [
    lambda: dense(16, 16, bias=0.5),
    lambda: dense(16, 16, gain=30),
    lambda: nn.BatchNorm1d(16),
    lambda: nn.LayerNorm(16),
    lambda: nn.Dropout(0.3),
    lambda: Wired(lambda x, a: x + a(F.gelu(x)), dense(16, 16)),
    lambda: Wired(lambda x, a: x * a(x).sigmoid(), dense(16, 16)),
    *(nn.ReLU, nn.Tanh, nn.Softplus, nn.Identity, nn.Hardswish),
]


@given(st.lists(st.sampled_from(LAYERS), max_size=8))
def test_any_dense_stack_is_predicted_without_side_effects(layers):
    model = nn.Sequential(dense(12, 16), *(layer() for layer in layers))
    state, random_state = copy.deepcopy(model.state_dict()), torch.get_rng_state()
    with torch.inference_mode():
        profile = predict(model, X)
    for row in profile.layers:
        assert row.source in ("exact", "approximate")
        assert 0 <= row.angle <= np.pi and 0 <= row.angle_low <= row.finite_angle <= row.angle_high
        assert np.isfinite([row.rms, row.grad_rms]).all()
    assert torch.equal(random_state, torch.get_rng_state())
    assert all(torch.equal(tensor, state[name]) for name, tensor in model.state_dict().items())


def test_a_norm_whose_arguments_are_in_another_order_is_measured():
    def wiring(x, layer):
        return torch.batch_norm(layer(x), torch.full((8,), 3.0), None, None, None, True, 0.1, 1e-5, False)

    row = predict(Wired(wiring, dense(12, 8)), smooth(6, 12)).layers[-1]
    assert (row.source, row.rms) == ("measured", pytest.approx(3, rel=1e-3))


@pytest.mark.parametrize("reduce", [torch.mean, torch.var, torch.std, torch.linalg.vector_norm])
def test_numpys_keywords_give_what_pytorchs_give(reduce):
    def last_row(**keywords):
        torch.manual_seed(0)
        model = Wired(lambda x, a, b: b((h := a(x).relu()) * reduce(h, **keywords)), dense(12), dense())
        return predict(model, X).layers[-1]

    assert last_row(axis=1, keepdims=True) == last_row(dim=1, keepdim=True)
    assert last_row(axis=1, keepdims=True).source == "exact"
