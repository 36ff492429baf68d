"""Models that are known to train. `python -m benchmarks.stock` runs all of them."""

import math
import re
import warnings

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from transformers import LlamaConfig, LlamaForCausalLM

import skipscope
from benchmarks.stock import cases
from benchmarks.stock.__main__ import angle_errors, built
from skipscope.theory import agreement, caveats

CASES = cases()
CHAOTIC = ["efficientnet_b0", "inception_v3_timm", "dla46_c", "deeplabv3"]
SOUND = ["repvgg_a0", "llama_left_padded", "lstm_language_model", "vae_two_latents", "vq_vae", "clip"]
SOUND += ["data2vec_xvector", "unimp", "gcnii", "glpn", "lightgcn", "pan", "sew"]
WITH_RULES = ["xcit", "edgenext", "convnextv2", "clip", "x_decoder_rotary", "raft_small"]
MEAN_ERRORS = {"mixtral": 5, "nf_regnet_b0": 7, "rwkv": 7}  # in degrees. These are narrow, and seeds differ
BEYOND_THEORY = ["nf_regnet_b0", "cait_xxs24_224", "deberta", "mixtral", "gcn", "gat", "rwkv", "patchtst"]


def built_or_skipped(case, seed=0):
    pytest.importorskip(case.library)
    try:
        return built(case, seed)
    except KeyError as error:
        if error.args != ("SKIPSCOPE_DATA",):
            raise
        pytest.skip("set SKIPSCOPE_DATA to a folder with MNIST, CIFAR-10 and the sample photos")


def stock(name, seed=0):
    return built_or_skipped(CASES[name], seed)


@pytest.mark.parametrize("name", SOUND)
def test_it_is_healthy(name):
    assert skipscope.diagnose(*stock(name), predict=False).verdict == "healthy"


def test_a_network_in_which_no_axis_runs_over_the_inputs_gets_no_alarm_and_no_verdict():
    diagnosis = skipscope.diagnose(*stock("mpnn"), predict=False)
    assert diagnosis.verdict is None and not diagnosis.findings


@pytest.mark.parametrize("name", CHAOTIC)
def test_a_chaotic_convolutional_network_is_said_to_start_slowly(name):
    diagnosis = skipscope.diagnose(*stock(name, seed=1), predict=False)
    assert diagnosis.verdict == "healthy"
    assert [each.code for each in diagnosis.findings] == ["chaos"]
    assert "start slowly" in diagnosis.findings[0].message
    assert not any("trained" in note for note in diagnosis.notes)


@pytest.mark.parametrize("name", WITH_RULES + BEYOND_THEORY)
def test_theory_is_right_or_marked(name, monkeypatch):
    """By its own marks: the measurement is not allowed to set any."""
    monkeypatch.setattr(agreement, "TOLERANCE", math.inf)
    assert math.isfinite(caveats.TOLERANCE)
    with warnings.catch_warnings():
        warnings.simplefilter("error", RuntimeWarning)
        diagnosis = skipscope.diagnose(*stock(name))
    assert diagnosis.verdict == "healthy" or (name, diagnosis.verdict) == ("patchtst", "at_risk")
    errors = [each for each in angle_errors(diagnosis) if not math.isnan(each)]
    assert sum(errors) / len(errors) < MEAN_ERRORS.get(name, 3)
    notes = " ".join(diagnosis.predicted.notes)
    assert not re.search(r"no rule for [\w, ]*\b(normalize|conv2d|relu)\b", notes)
    if name in WITH_RULES:
        assert len(errors) > 0.4 * len(diagnosis.measured)


def test_a_fresh_inception_is_repaired_throughout():
    model, inputs = stock("inception_v3_timm")
    result = skipscope.repair(model, inputs)
    assert len(result.changes) > len(list(model.parameters())) / 4
    assert not any("trained" in advice for advice in result.advice)


class Recurrent(nn.Module):
    def __init__(self):
        super().__init__()
        self.cell, self.head, self.by_hand = nn.RNNCell(8, 32), nn.Linear(32, 10), False

    def forward(self, x):
        h, cell = x.new_zeros(len(x), 32), self.cell
        for step in x.unbind(1):
            if self.by_hand:
                h = (
                    F.linear(step, cell.weight_ih, cell.bias_ih) + F.linear(h, cell.weight_hh, cell.bias_hh)
                ).tanh()
            else:
                h = cell(step, h)
        return self.head(h)


def test_a_recurrent_cell_and_the_same_by_hand_get_one_verdict():
    torch.manual_seed(0)
    model, inputs = Recurrent(), torch.randn(32, 200, 8)
    for model.by_hand in (False, True):
        assert skipscope.diagnose(model, inputs, predict=False).verdict == "healthy"


class FilledInHalves(nn.Module):
    def __init__(self):
        super().__init__()
        self.left, self.right, self.head = nn.Linear(16, 16), nn.Linear(16, 16), nn.Linear(32, 4)

    def forward(self, x):
        joined = x.new_empty(len(x), 32)
        joined.data.untyped_storage().fill_(255)  # what old memory may hold: here NaN
        joined[:, :16].copy_(self.left(x))
        joined[:, 16:] = self.right(x)
        return self.head(joined.relu())


def test_a_buffer_that_is_filled_in_parts_is_no_overflow():
    torch.manual_seed(0)
    diagnosis = skipscope.diagnose(FilledInHalves(), torch.randn(32, 16))
    assert diagnosis.verdict == "healthy" and all(row.finite for row in diagnosis.measured)


def test_the_examples_that_autoformer_mixes_in_eval_mode_are_found():
    """It tiles its delays over the heads with `repeat`, where `repeat_interleave` is due."""
    model, inputs = stock("autoformer")
    found = skipscope.diagnose(model, inputs, predict=False).findings
    changed = {name: torch.cat([each[:1], each[1:].flip(0)]) for name, each in inputs.items()}
    with torch.no_grad():
        first, second = (model.eval()(**each).params[1][0] for each in (inputs, changed))
    mixes = not torch.allclose(first, second, atol=1e-6)
    assert [each.code for each in found if each.severity != "note"] == ["batch_mixing"] * mixes


@pytest.mark.parametrize(
    "name, code",
    [
        ("llama4", "overflow"),  # its router scatters scores among minus infinities
        ("reformer", "label_leak"),  # it seeds its own dropout from the clock
        ("musicgen", "batch_mixing"),  # four rows of its tokens make one example
        ("speecht5", "unbalanced_loss"),  # a weak term guides its attention
        ("stable_cascade", "bottleneck"),  # it first works on one number, the time
    ],
)
def test_a_design_is_not_taken_for_the_fault_that_it_resembles(name, code):
    model, inputs = stock(name)
    assert code not in [each.code for each in skipscope.diagnose(model, inputs, predict=False).findings]


class WeightedLoss(nn.Module):
    def __init__(self):
        super().__init__()
        self.body, self.time, self.head = nn.Linear(16, 64), nn.Linear(2, 64), nn.Linear(64, 4)

    def forward(self, x, hours, targets):
        logits = self.head((self.time(hours).mean(1) + self.body(x)).relu())
        return logits, F.binary_cross_entropy_with_logits(logits, targets, weight=1 + targets)


def test_a_loss_may_be_weighted_by_an_input_and_all_examples_may_share_one():
    inputs = torch.randn(30, 16), torch.randn(12, 2).expand(30, 12, 2), torch.rand(30, 4)
    assert not skipscope.diagnose(WeightedLoss(), inputs, predict=False).findings


class Masked(nn.Module):
    """Its mask hides every key from the first query."""

    def __init__(self):
        super().__init__()
        self.embed, self.mix, self.head = nn.Linear(8, 32), nn.Linear(32, 32), nn.Linear(32, 4)

    def forward(self, x):
        h = self.embed(x)
        scores = (h @ h.mT).masked_fill(torch.ones(6, 6, dtype=torch.bool).triu(), -math.inf)
        return self.head(h + self.mix(scores.softmax(-1) @ h))


def test_a_repair_names_a_mask_that_makes_nan():
    result = skipscope.repair(Masked(), torch.randn(16, 6, 8))
    assert not result.applied
    assert "mask" in " ".join(result.advice) and "skip" not in " ".join(result.advice)


def test_a_repair_does_not_advise_the_skips_that_a_llama_has():
    torch.manual_seed(0)
    sizes = {"vocab_size": 96, "hidden_size": 64, "intermediate_size": 128, "num_attention_heads": 2}
    model = LlamaForCausalLM(LlamaConfig(**sizes, num_hidden_layers=12, initializer_range=0.5))
    model.model.layers.requires_grad_(False)
    result = skipscope.repair(model, torch.randint(96, (8, 16)))
    assert result.after.verdict != "healthy"
    remedies = [each.remedy for each in result.after.findings]
    assert "skip connection" not in " ".join([*result.advice, *remedies])
