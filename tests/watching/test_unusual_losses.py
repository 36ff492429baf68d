"""Sound losses and models that resemble faults, and the faults that they must not hide."""

import copy

import pytest
import torch
import torch.nn.functional as F
from torch import nn, optim
from torch.distributions import Categorical, Normal

from benchmarks.pairs.held_out.unbalanced_loss import mask_area_prior_summed
from benchmarks.pairs.registry import trains
from skipscope.diagnosis.collectors.loop import LayerTrends
from skipscope.diagnosis.judge import faults_in
from skipscope.results.records import Sample
from skipscope.trials.objective_kind import ObjectiveKind
from tests.watching.loops import batch, codes, loss_of, mlp, step, trained, watched


def test_a_term_that_goes_into_another_has_only_its_own_weight():
    def loss(model, frozen, number):
        inputs, labels = batch()
        share = model(inputs.flip(1))[:, 0].sigmoid()
        errors = F.cross_entropy(model(inputs), labels, reduction="none")
        return (errors * share + errors * (1 - share) + 0.0 * share).mean()

    assert "unbalanced_loss" not in codes(trained(loss, rate=0.02))


def test_the_targets_may_be_a_sparse_matrix():
    def train():
        inputs, labels = batch(64)
        model, edges = mlp(8), (labels[:, None] == labels).float().to_sparse()
        optimizer = optim.Adam(model.parameters(), 0.02)
        for _ in range(40):
            points = model(inputs)
            step(optimizer, F.binary_cross_entropy_with_logits(points @ points.T, edges.to_dense()))

    assert watched(train).verdict == "healthy"


class Flow(nn.Module):
    def __init__(self, is_shifted):
        super().__init__()
        self.start = nn.Linear(2, 2) if is_shifted else nn.Identity()
        self.w, self.u = nn.Parameter(torch.randn(2, 1) / 4), nn.Parameter(torch.randn(1, 2) / 4)

    def forward(self, points):
        bend = ((points := self.start(points)) @ self.w).tanh()
        slope = (1 - bend.square()) @ self.w.T @ self.u.T
        return points + bend @ self.u, (1 + slope).abs().log()[:, 0]


@pytest.mark.parametrize("is_shifted", [False, True])
def test_no_constant_guess_cheats_with_a_log_determinant(is_shifted):
    def train():
        flow = Flow(is_shifted)
        optimizer = optim.Adam(flow.parameters(), 0.02)
        for _ in range(80):
            points, growth = flow(noise := torch.randn(128, 2))
            step(optimizer, (points.square().sum(1) / 8 - growth - noise.square().sum(1) / 2).mean())

    run = watched(train)
    assert (run.verdict, codes(run)) == ("healthy", [])


@pytest.mark.parametrize(("spread", "found"), [(0.02, []), (0, ["collapse"])])
def test_a_generators_samples_may_lie_close_in_angle_but_not_on_one_point(spread, found):
    sample = Sample(step=200, layer="0", angle=spread / 4 or 1e-6, rms=4)
    trends = LayerTrends((sample,), {}, {}, {"0": 1.0}, {"0": 0.2}, ObjectiveKind.ADVERSARIAL, False)
    assert [each.code for each in faults_in(trends)] == found


def test_a_ranking_loss_may_mask_pairs_by_a_huge_number():
    def loss(model, frozen, number):
        inputs, labels = batch()
        scores = model(inputs)[:, 0].tanh()
        gaps = scores[:, None] - scores - (labels[:, None] >= labels).float() * 1e12
        return gaps.view(-1).logsumexp(0)

    assert codes(trained(loss, outputs=1, rate=0.02)) == []


class FromArrays(nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = mlp(4)

    def forward(self, array):
        return self.layers(torch.as_tensor(array))


class WithFrozenHead(nn.Module):
    def __init__(self):
        super().__init__()
        self.body, self.head = mlp(16), nn.Linear(16, 4)

    def forward(self, inputs):
        features, head = self.body(inputs), copy.deepcopy(self.head)
        for each in head.parameters():
            each.requires_grad_(False)
        return self.head(features) + head(features)


class Tour(FromArrays):
    def forward(self, places):
        logits = self.layers(places).masked_fill(torch.arange(4) == 0, -torch.inf).log_softmax(1)
        actions = logits.exp().multinomial(1)[:, 0]
        steps = places.view(-1, 4, 2)[torch.arange(len(places)), actions] - places[:, :2]
        return steps.norm(dim=1), logits.gather(1, actions[:, None])[:, 0]


@pytest.mark.parametrize(
    ("kind", "loss"),
    [
        (FromArrays, lambda model, inputs, labels: F.cross_entropy(model(inputs.numpy()), labels)),
        (WithFrozenHead, lambda model, inputs, labels: F.cross_entropy(model(inputs), labels)),
        (Tour, lambda model, inputs, labels: torch.mul(*model(inputs)).mean()),
    ],
)
def test_a_model_may_take_arrays_copy_a_layer_or_return_a_cost_first(kind, loss):
    def train():
        model = kind()
        optimizer = optim.Adam(model.parameters(), 0.02)
        for _ in range(40):
            step(optimizer, loss(model, *batch()))

    run = watched(train)
    assert (run.verdict, codes(run), run.report.unchecked) == ("healthy", [], ())


def test_a_logarithm_that_the_script_takes_is_no_logit_though_its_halting_odds_are_not_normalised():
    def loss(model, frozen, number):
        inputs, labels = batch()
        odds = F.softplus(logits := model(inputs))
        return (
            F.cross_entropy(logits, labels)
            + 0.01 * F.kl_div(odds.log(), odds.new_full((32, 4), 0.25), reduction="sum") / 32
        )

    assert codes(trained(loss, rate=0.02)) == []


def test_noise_is_no_excuse_for_a_term_that_drowns_the_data():
    def loss(model, frozen, number):
        inputs = batch()[0]
        logits, masks = model(inputs), (inputs[:, :4] > 1).float()
        return F.binary_cross_entropy_with_logits(logits, masks) + 0.5 * logits.sigmoid().sum()

    assert codes(trained(loss, steps=120, rate=0.01)) == ["unbalanced_loss"]


def test_training_in_eval_mode_explains_the_collapse_that_norms_would_prevent():
    def train():
        layers = [
            each for size in (8, *[32] * 7) for each in (nn.Linear(size, 32), nn.BatchNorm1d(32), nn.ReLU())
        ]
        model = nn.Sequential(*layers, nn.Linear(32, 4)).eval()
        optimizer = optim.SGD(model.parameters(), 0.02)
        for _ in range(40):
            inputs, labels = batch()
            step(optimizer, F.cross_entropy(model(inputs), labels))

    assert codes(watched(train)) == ["eval_mismatch"]


@pytest.mark.parametrize(("rate", "verdict"), [(0.01, "healthy"), (1e-7, "failing")])
def test_the_constant_of_a_gaussian_likelihood_is_no_headroom(rate, verdict):
    def loss(model, frozen, number):
        inputs = batch()[0]
        return -Normal(model(inputs), 1).log_prob(inputs[:, :4] / 5).sum(1).mean()

    assert trained(loss, steps=150, rate=rate).verdict == verdict


def test_a_constant_is_no_baseline_for_a_model_that_restores_its_own_embeddings():
    def train():
        embedding, decoder = nn.Linear(8, 16), mlp(16, 16)
        optimizer = optim.Adam([*embedding.parameters(), *decoder.parameters()], 0.003)
        for _ in range(150):
            embedded, mask = embedding(batch()[0]), (torch.rand(32, 16) < 0.2).float()
            step(optimizer, ((decoder(embedded * (1 - mask)) - embedded) * mask).square().mean())

    assert codes(watched(train)) == []


class Experts(nn.Module):
    def __init__(self):
        super().__init__()
        self.gate, self.experts = nn.Linear(8, 2), nn.ModuleList([mlp(4), mlp(4)])

    def forward(self, inputs):
        chosen, mixed = self.gate(inputs).argmax(1), torch.zeros(len(inputs), 4)
        for index, expert in enumerate(self.experts):
            rows = (chosen == index).nonzero()[:, 0]
            mixed = mixed.index_add(0, rows, expert(inputs[rows]).softmax(1))
        return mixed


def test_probabilities_from_routed_experts_are_no_logits():
    torch.manual_seed(0)
    model = Experts()
    optimizer = optim.Adam(model.parameters(), 0.01)
    assert "loss_mismatch" in codes(watched(lambda: [step(optimizer, loss_of(model)) for _ in range(40)]))


@pytest.mark.parametrize(("beta", "found"), [(0.0, ["stuck"]), (0.5, [])])
def test_no_rate_is_advised_for_a_loss_that_is_multiplied_by_zero(beta, found):
    def loss(model, frozen, number):
        inputs, labels = batch()
        chances = model(inputs).log_softmax(1)
        good, bad = (chances.gather(1, each[:, None]) for each in (labels, (labels + 1) % 4))
        return -F.logsigmoid(beta * (good - bad)).mean()

    run = trained(loss, rate=0.01)
    assert codes(run) == found and all("beta" in each.location.text for each in run.findings)


def test_a_hinge_that_is_met_is_not_stuck():
    def loss(model, frozen, number):
        return F.relu(model(batch()[0]).abs() - 2).mean()

    assert "stuck" not in codes(trained(loss))


def test_an_agent_that_has_not_yet_found_a_reward_is_not_stuck():
    def loss(model, frozen, number):
        policy = Categorical(logits=model(batch()[0]))
        return -(policy.log_prob(policy.sample()) * torch.zeros(32)).mean()

    assert "stuck" not in codes(trained(loss))


def test_a_term_that_drowned_the_data_at_the_start_is_no_noise_once_the_model_has_given_way_to_it():
    assert codes(watched(lambda: trains(mask_area_prior_summed(False)))) == ["unbalanced_loss"]
