"""Designs and spellings from real models, on which the theory is easily wrong."""

from math import radians

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from skipscope import diagnose, kernel, measure, predict
from tests.theory.cases import Wired, dense, smooth

pytestmark = pytest.mark.filterwarnings("error")


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


def assert_marked_or_right(diagnosis):
    for row, real in zip(diagnosis.predicted, diagnosis.measured, strict=True):
        if row.name == diagnosis.predicted.unreliable_from:
            break
        assert abs(row.angle - real.angle) <= radians(6)


def test_llama_on_a_coarse_grid_of_repeated_tokens():
    transformers = pytest.importorskip("transformers")
    sizes = {"hidden_size": 64, "intermediate_size": 96, "num_attention_heads": 2, "num_key_value_heads": 1}
    model = transformers.LlamaForCausalLM(
        transformers.LlamaConfig(vocab_size=8, num_hidden_layers=2, **sizes)
    )
    inputs = {"input_ids": torch.randint(8, (8, 64))}
    predicted = predict(model, inputs, memory=1 << 23)
    assert "measured" not in {row.source for row in predicted}
    assert predicted[-1].rms == pytest.approx(measure(model, inputs)[-1].rms, rel=0.3)


def test_recurrence_by_hand_is_marked_or_right():
    transformers = pytest.importorskip("transformers")
    model = transformers.RwkvModel(
        transformers.RwkvConfig(vocab_size=50, hidden_size=32, num_hidden_layers=2)
    )
    assert_marked_or_right(diagnose(model, torch.randint(50, (8, 6))))


def test_units_of_unequal_variance_before_a_batch_norm_are_measured():
    def forward(x, stem, norm, head):
        places = torch.randn(6, 192, generator=torch.Generator().manual_seed(0)) * (torch.arange(192) < 24)
        return head(norm((stem(x) + 4 * places).mT).mT)

    profile = predict(Wired(forward, dense(12), nn.BatchNorm1d(192), dense()), torch.randn(8, 6, 12))
    assert [row.source for row in profile][-2:] == ["measured", "resumed"]


def test_two_views_joined_along_the_batch_keep_it():
    def forward(x, first, second):
        left, right = second(first(torch.cat([x, x.flip(-1)])).relu()).chunk(2)
        return torch.cat([left, right], 1)

    model, inputs = Wired(forward, nn.Conv2d(3, 96, 3), nn.Conv2d(96, 96, 1)), smooth(4, 3, 5, 5)
    rows = list(zip(predict(model, inputs), measure(model, inputs), strict=True))
    assert [row.source for row, _ in rows[1:4]] == ["exact"] * 3
    assert all(abs(row.angle - real.angle) < radians(4) for row, real in rows)


def test_theory_resumes_after_a_graphs_edges():
    source, target = torch.randint(16, (2, 40))

    def forward(x, first, second):
        messages = first(x).index_select(0, source).relu()
        return second(torch.zeros(16, 192).index_add(0, target, messages)).relu()

    profile = predict(Wired(forward, dense(12), dense()), smooth(16, 12))
    assert [row.source for row in profile] == ["approximate", "measured", "resumed", "resumed"]
    assert "No axis runs over the inputs after index_select" in profile.notes[-1]
    assert not any("relu" in note for note in profile.notes)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_rms_norm_in_half_precision_has_the_eps_of_float32(dtype):
    model = nn.Sequential(nn.Embedding(50, 256), nn.RMSNorm(256))
    nn.init.normal_(model[0].weight, std=0.02)
    assert predict(model.to(dtype), torch.randint(50, (8, 4)))[-1].rms == pytest.approx(1, rel=0.01)


def test_softmax_takes_numpys_keyword():
    model = Wired(lambda x, a: torch.softmax(a(x), axis=1), nn.Conv2d(3, 96, 1))
    inputs = smooth(4, 3, 3, 3)
    assert predict(model, inputs)[-1].rms == pytest.approx(measure(model, inputs)[-1].rms, rel=0.2)


def test_spectral_norm_is_not_taken_for_the_euclidean_one():
    model = Wired(lambda x, a: (h := a(x)) / torch.linalg.norm(h, 2, (1, 2), True), dense(12))
    assert "singular value" in predict(model, smooth(4, 5, 12)).notes[0]


def test_kernel_through_max_pooling_says_that_it_is_approximate():
    model = Wired(lambda x, a, b: b(F.max_pool1d(a(x), 4).flatten(1)), nn.Conv1d(3, 8, 1), nn.Linear(8, 1))
    with pytest.warns(UserWarning, match="approximate"):
        kernel(model, smooth(3, 3, 4))
