"""Designs from stock models in which a row must be close to the measurement, or say that it may not be."""

from math import degrees

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from skipscope import diagnose, measure, predict
from tests.theory.cases import Wired, dense, smooth

X = smooth(6, 12)


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


def last_error(model, inputs):
    return degrees(abs(predict(model, inputs)[-1].angle - measure(model, inputs)[-1].angle))


def test_a_relu_keeps_its_shape_through_an_identity_shortcut():
    def forward(x, stem, shortcut, branch):
        x = stem(x).relu()
        for _ in range(3):
            x = (shortcut(x) + 0 * branch(x)).relu()
        return x

    assert last_error(Wired(forward, dense(12, 1024), nn.Identity(), dense(1024, 1024)), X) < 3


def test_a_table_that_is_added_and_taken_away_cancels():
    table = 10 * torch.randn(5, 192)
    model = Wired(lambda x, stem: (stem(x) + table) - table.clone(), dense(12))
    assert last_error(model, smooth(6, 5, 12)) < 3


def test_different_tables_are_independent():
    first, second = torch.randn(2, 5, 192)
    model = Wired(lambda x, stem: (stem(x) + first) - second, dense(12))
    assert predict(model, smooth(6, 5, 12))[-1].source == "exact"


def test_an_activation_of_a_skewed_measurement_is_measured():
    def forward(x, stem):
        h = 3 * stem(x)
        return (h - F.layer_norm(h, (192,)).abs() * 8).exp()

    assert last_error(Wired(forward, dense(12)), X) < 3


def test_an_exponential_of_a_clipped_measurement_is_measured():
    """As in RWKV, which subtracts a running maximum. The result has too little skew to show the clipping."""

    def forward(x, stem):
        return F.layer_norm(stem(x), (192,)).clamp_max(1.2).sort().values.exp()

    assert predict(Wired(forward, dense(12)), X)[-1].source == "measured"


def test_a_few_measured_units_are_not_independent_of_their_sum():
    def forward(x, router):
        chosen = router(x).softmax(-1).topk(2).values
        return chosen / chosen.sum(-1, keepdim=True)

    assert last_error(Wired(forward, dense(12, 8)), X) < 1


def test_similarities_between_inputs_can_be_transposed():
    model = Wired(lambda x, a, b: (2 * (a(x) @ b(x).T)).T, dense(12), dense(12))
    assert last_error(model, X) < 1


def test_pooling_of_measured_units_that_are_alike_is_measured():
    model = Wired(lambda x, stem: F.avg_pool1d(stem(x).sort().values / 2, 4), dense(12))
    assert predict(model, smooth(6, 5, 12))[-1].source == "measured"


def test_a_resumed_row_is_marked_only_for_narrow_layers_after_the_measurement():
    def forward(x, narrow, wide, narrow_again):
        return narrow_again(wide(narrow(x).cumsum(1)).relu())

    profile = predict(Wired(forward, dense(12, 6), dense(6, 512), dense(512, 6)), smooth(6, 3, 12))
    assert (profile["layers.1"].source, profile[-1].source) == ("resumed", "unreliable")


def channel_attention(heads, width):
    def forward(x, *layers):
        q, k, v = (layer(x).unflatten(-1, (heads, -1)).permute(0, 2, 3, 1) for layer in layers[:3])
        return layers[3]((F.normalize(q, dim=-1) @ F.normalize(k, dim=-1).mT).softmax(-1)) @ v

    return Wired(forward, *(dense(12, width) for _ in range(3)), nn.Dropout(0))


def test_the_band_after_attention_between_channels_follows_the_number_of_heads():
    few, many = (predict(channel_attention(heads, 256), smooth(6, 16, 12))[-1] for heads in (2, 64))
    assert few.source == "unreliable" and many.source == "approximate"


@pytest.mark.parametrize(("positions", "source"), [(4, "unreliable"), (32, "approximate")])
def test_scores_between_channels_are_marked_if_they_sum_over_few_positions(positions, source):
    inputs = torch.randn(4, positions, 12)
    assert predict(channel_attention(4, 128), inputs)["layers.3"].source == source


def test_a_diagnosis_follows_all_positions_if_they_nearly_fit():
    diagnosis = diagnose(Wired(lambda x, stem: stem(x).mean(1), dense(12)), smooth(6, 22, 12))
    assert not any("grid" in note for note in diagnosis.predicted.notes)


def test_repeated_pooling_on_a_coarse_grid_is_marked():
    def source(pool):
        model = nn.Sequential(
            nn.Conv2d(3, 512, 3), nn.ReLU(), nn.AvgPool2d(2), pool, nn.Conv2d(512, 512, 1, bias=False)
        )
        row = predict(model, smooth(4, 3, 26, 26), memory=1 << 22)[-1]
        assert degrees(max(row.angle - row.angle_low, row.angle_high - row.angle)) < 3
        return row.source

    assert (source(nn.AvgPool2d(2)), source(nn.Identity())) == ("unreliable", "approximate")


@pytest.mark.parametrize(
    "layers",
    [
        lambda: [nn.ConvTranspose2d(64, 256, 3, 2)],
        lambda: [nn.AvgPool2d(3, 1, 1), nn.Conv2d(64, 256, 1)],
    ],
    ids=["transposed convolution", "padded average"],
)
def test_a_norm_of_a_pattern_within_the_cells_of_a_coarse_grid_is_marked(layers):
    def sources(size, memory):
        stem = nn.Conv2d(3, 64, 1), nn.ReLU()
        model = nn.Sequential(*stem, *layers(), nn.BatchNorm2d(256), nn.Conv2d(256, 256, 1))
        return [row.source for row in predict(model, torch.randn(4, 3, size, size), memory=memory)[-2:]]

    assert sources(20, 1 << 24) == ["unreliable", "approximate"]
    assert sources(3, 1 << 28) == ["approximate", "approximate"]


def test_an_average_over_positions_that_were_units_of_a_coarse_grid_is_marked():
    def source(shape):
        model = Wired(lambda x, a, b: b(a(x).view(shape)).mean(1), dense(12, 2048), dense(shape[2], 2048))
        return predict(model, 1 + torch.randn(4, 100, 12), memory=1 << 22)[-1].source

    assert (source((4, 200, 1024)), source((4, 100, 2048))) == ("unreliable", "approximate")


def test_one_position_of_a_cell_is_marked_but_a_token_with_its_own_cell_is_not():
    def source(index):
        def forward(x, tokens, first):
            return torch.cat([first(x[:, :1]), tokens(x)], 1)[:, index].tanh()

        model = Wired(forward, dense(12, 2048), dense(12, 2048))
        return predict(model, torch.randn(4, 100, 12), memory=1 << 22)[-1].source

    assert (source(7), source(0)) == ("unreliable", "approximate")


def test_a_maximum_after_padding_with_minus_infinity_is_measured():
    def forward(x, stem):
        return F.max_pool2d(F.pad(stem(x), (0, 1, 0, 1), value=-torch.inf), 2, 1)

    assert last_error(Wired(forward, nn.Conv2d(3, 64, 1)), smooth(4, 3, 4, 4)) < 1
