"""Each kind of objective is known from its graph, and judged by what progress means for it."""

import copy
from functools import partial

import pytest
import torch
import torch.nn.functional as F
from torch import nn, optim
from torch.distributions import Categorical, Normal

from skipscope.diagnosis.collectors.loop import LayerTrends
from skipscope.diagnosis.judge import faults_in
from skipscope.results.records import Sample
from skipscope.trials.objective_kind import ObjectiveKind
from tests.watching.loops import batch, codes, watched


def mlp(outputs, inputs=8, middle=nn.Identity):
    return nn.Sequential(nn.Linear(inputs, 32), middle(32), nn.ReLU(), nn.Linear(32, outputs))


def step(optimizer, loss):
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()


def trained(loss_of, outputs=4, steps=40, rate=3e-3, **options):
    """`loss_of` takes the model, a frozen copy of it and the step's number."""

    def train():
        model = mlp(outputs, **options)
        frozen, optimizer = copy.deepcopy(model).requires_grad_(False), optim.Adam(model.parameters(), rate)
        for number in range(steps):
            step(optimizer, loss_of(model, frozen, number))

    return watched(train)


def q_learning(model, frozen, number):
    states, actions = batch()
    if number % 5 == 0:
        frozen.load_state_dict(model.state_dict())
    with torch.no_grad():
        target = 1 + 0.99 * frozen(states.roll(1, 1)).max(1).values
    return F.smooth_l1_loss(model(states).gather(1, actions[:, None])[:, 0], target)


def returns_from_numpy(model, frozen, number):
    states, actions = batch()
    returns = torch.from_numpy(states.numpy()[:, 0] + number / 10)
    return (returns - model(states)[list(range(32)), actions.numpy()]).pow(2).mean()


def matched_labels(model, frozen, number):
    inputs, labels = batch()
    scores = model(inputs)
    order = scores.detach()[:, 0].argsort()
    return F.cross_entropy(scores[order], torch.cat([labels[order[:16]], labels[order[16:]]]))


def own_quality(model, frozen, number):
    inputs = batch()[0]
    outputs = model(inputs)
    errors = (outputs[:, 0] - inputs[:, 0]).abs()
    return errors.mean() + F.binary_cross_entropy_with_logits(outputs[:, 1], (-errors).exp().detach())


def triplets(model, frozen, number):
    first, second = map(model, views())
    return F.triplet_margin_loss(first, second, second.roll(1, 0))


def target_with_gradient(model, frozen, number):
    states, actions = batch()
    target = states[:, 0] + 0.99 * frozen.requires_grad_()(states.roll(1, 1)).max(1).values
    return F.smooth_l1_loss(model(states).gather(1, actions[:, None])[:, 0], target)


def preference(model, frozen, number):
    inputs, labels = batch()
    with torch.no_grad():
        before = frozen(inputs).log_softmax(1)
    gain = (model(inputs).log_softmax(1) - before).gather(1, torch.stack([labels, (labels + 1) % 4], 1))
    return -F.logsigmoid(0.1 * (gain[:, 0] - gain[:, 1])).mean()


def slope(model, frozen, number):
    points = torch.rand(32, 8, requires_grad=True)
    (gradient,) = torch.autograd.grad(model(points)[:, 0].sum(), points, create_graph=True)
    return (gradient - 1).square().mean()


def views():
    inputs = batch()[0]
    return inputs + 0.3 * torch.randn_like(inputs), inputs + 0.3 * torch.randn_like(inputs)


def contrastive(model, frozen, number):
    first, second = (F.normalize(model(each)) for each in views())
    return F.cross_entropy(5 * first @ second.T, torch.arange(32))


def self_distilled(model, frozen, number):
    first, second = views()
    return -F.cosine_similarity(model(first), model(second).detach()).mean()


def with_logged_accuracy(model, frozen, number):
    inputs, labels = batch()
    with torch.no_grad():
        labels = labels.to(model(inputs).device)
    return F.cross_entropy(model(inputs), labels)


def distilled(model, frozen, number, teacher=nn.Linear(8, 4).requires_grad_(False)):  # noqa: B008
    inputs = batch()[0]
    return F.kl_div(model(inputs).log_softmax(1), (5 * teacher(inputs)).softmax(1), reduction="batchmean")


@pytest.mark.parametrize(
    ("loss", "kind", "is_judged"),
    [
        (own_quality, "supervised", True),
        (triplets, "contrastive", True),
        (matched_labels, "supervised", True),
        (q_learning, "value-learning", False),
        (returns_from_numpy, "value-learning", False),
        (target_with_gradient, "value-learning", False),
        (preference, "preference", True),
        (slope, "derivative-based", True),
        (contrastive, "contrastive", True),
        (self_distilled, "self-distilled", False),
        (with_logged_accuracy, "supervised", True),
        (distilled, "supervised", True),
    ],
)
def test_the_kind_decides_what_counts_as_progress(loss, kind, is_judged):
    run = trained(loss, rate=0.01, steps=60)
    (model,) = run.report.models
    assert (run.verdict, model.objective, model.is_progress_judged) == ("healthy", kind, is_judged)
    assert ("Progress was not judged" in run.report.summary().splitlines()[0]) != is_judged


@pytest.mark.parametrize("loss", [preference, slope])
def test_a_loss_that_should_fall_and_does_not_is_not_healthy(loss):
    assert trained(loss, rate=1e-9).verdict != "healthy"


def test_a_model_that_was_frozen_for_a_first_test_is_trained():
    def loss(model, frozen, number):
        if not number:
            model.requires_grad_(False)(torch.rand(32, 8))
            model.requires_grad_()
        return slope(model, frozen, number)

    assert trained(loss).verdict == "healthy"


@pytest.mark.parametrize(("sharpness", "verdict"), [(0.9, "healthy"), (0, "at_risk")])
def test_a_small_lead_is_enough_if_the_labels_are_noisy(sharpness, verdict):
    def loss(model, frozen, number):
        inputs = batch(128)[0]
        return F.cross_entropy(model(inputs), Categorical(logits=sharpness / 2 * inputs[:, :4]).sample())

    assert trained(loss, steps=150).verdict == verdict


@pytest.mark.parametrize(("depth", "found"), [(0, []), (20, ["vanishing_gradients"])])
def test_batches_of_one(depth, found):
    def train():
        model = nn.Sequential(*(mlp(8) for _ in range(depth // 2)), mlp(4))
        optimizer = optim.SGD(model.parameters(), 0.05)
        for _ in range(40 if found else 400):
            inputs, labels = batch(1)
            step(optimizer, F.cross_entropy(model(inputs), labels))

    assert codes(watched(train)) == found


def test_an_agent_may_act_on_a_state_without_a_batch_axis():
    def loss(model, frozen, number):
        choices = [Categorical(model(state).softmax(-1)) for state in batch(6)[0]]
        return -(torch.stack([each.log_prob(each.sample()) for each in choices]) * torch.randn(6)).sum()

    run = trained(loss, steps=14)
    assert (run.verdict, run.report.models[0].objective) == ("healthy", "policy-gradient")


def policy_gradient(combine):
    def loss(model, frozen, number):
        states, best = batch()
        choice = Categorical(logits=model(states))
        actions = choice.sample()
        return combine(choice.log_prob(actions), 1 + 2 * (actions == best).float())

    return loss


def clipped(ratio_of, combine):
    def loss(model, frozen, number):
        states = batch()[0]
        with torch.no_grad():
            choice = Normal(model(states), 0.5)
            actions = choice.sample()
            old, advantages = choice.log_prob(actions).sum(1), actions[:, 0] - actions[:, 0].mean()
        ratio = ratio_of(Normal(model(states), 0.5).log_prob(actions).sum(1), old)
        return combine(ratio * advantages, ratio.clamp(0.8, 1.2) * advantages).mean()

    return loss


def pessimistic(first, second):
    return -torch.min(first, second)


def towards_a_point(gain_of):
    def loss(model, frozen, number):
        states = batch()[0]
        actions = Normal(means := model(states), 0.5).rsample().detach()
        gain = gain_of((actions - states[:, :4]).norm(dim=1))
        return (Normal(means, 0.5).log_prob(actions).sum(1) * (gain - gain.mean())).mean()

    return loss


POLICIES = {
    "a distance as the cost": (towards_a_point(lambda distance: distance), None),
    "nearness without a minus": (towards_a_point(torch.neg), "minus"),
    "returns": (policy_gradient(lambda logp, gain: -(logp * gain).mean()), None),
    "negated returns": (policy_gradient(lambda logp, gain: (logp * -gain).sum()), None),
    "Python numbers": (
        policy_gradient(lambda logp, gain: sum(map(torch.mul, logp[:4], [-1.0, -3.0, 2.0]))),
        None,
    ),
    "no minus": (policy_gradient(lambda logp, gain: (logp * (gain - gain.mean())).mean()), "minus"),
    "two minuses": (policy_gradient(lambda logp, gain: -(-logp * gain).mean()), "minus"),
    "clipped": (clipped(lambda new, old: (new - old).exp(), pessimistic), None),
    "clipped costs": (clipped(lambda new, old: new.exp() / old.exp(), torch.max), None),
    "negative logarithms": (clipped(lambda new, old: (-old - -new).exp(), pessimistic), None),
    "inverted": (clipped(lambda new, old: (old - new).exp(), pessimistic), "new log-probability"),
    "inverted quotient": (
        clipped(lambda new, old: old.exp() / new.exp(), pessimistic),
        "new log-probability",
    ),
    "clipped without a minus": (clipped(lambda new, old: (new - old).exp(), torch.min), "min and max"),
}


@pytest.mark.parametrize("name", POLICIES)
def test_a_policy_that_is_pushed_the_wrong_way_is_named(name):
    loss, remedy = POLICIES[name]
    run = trained(loss, steps=14)
    assert run.report.models[0].objective == "policy-gradient"
    assert codes(run) == ["loss_mismatch"] * bool(remedy)
    assert remedy in run.findings[0].remedy if remedy else run.verdict == "healthy"


def bce(scores, label):
    return F.binary_cross_entropy_with_logits(scores, torch.full_like(scores, label))


def joined(critic, real, made):
    labels = torch.cat([torch.zeros(32, 1), torch.ones(32, 1)])
    return F.mse_loss(critic(torch.cat([real, made])), labels)


def penalised(critic, real, made):
    between = ((real + made) / 2).requires_grad_()
    (gradient,) = torch.autograd.grad(critic(between).sum(), between, create_graph=True)
    return critic(made).mean() - critic(real).mean() + (gradient.norm(dim=1) - 1).square().mean()


GAMES = {
    "labels": (
        lambda critic, real, made: bce(critic(real), 1) + bce(critic(made), 0),
        lambda s: bce(s, 1),
        lambda s: bce(s, 0),
    ),
    "one call": (joined, lambda scores: scores.square().mean(), lambda scores: (scores - 1).square().mean()),
    "Wasserstein": (penalised, lambda scores: -scores.mean(), lambda scores: scores.mean()),
}


@pytest.mark.parametrize("is_broken", [False, True])
@pytest.mark.parametrize("name", GAMES)
def test_a_generator_that_helps_its_critic_is_named(name, is_broken):
    def train():
        maker, critic, (critic_loss, *maker_losses) = mlp(8), mlp(1), GAMES[name]
        making, judging = (optim.Adam(each.parameters(), 1e-3) for each in (maker, critic))
        for _ in range(14):
            with torch.set_grad_enabled(name == "one call"):
                made = maker(torch.randn(32, 8))
            step(judging, critic_loss(critic, batch()[0], made.detach()))
            step(making, maker_losses[is_broken](critic(maker(torch.randn(32, 8)))))

    run = watched(train)
    assert [each.objective for each in run.report.models] == ["adversarial"] * 2
    assert (codes(run), run.verdict) == ((["loss_mismatch"], "at_risk") if is_broken else ([], "healthy"))


def pulled_together(model, frozen, number):
    first, second = views()
    return F.mse_loss(model(first), model(second))


@pytest.mark.parametrize("loss", [self_distilled, pulled_together])
def test_embeddings_that_collapse_are_named_though_the_loss_falls(loss):
    run = trained(loss, steps=210, rate=0.02)
    assert codes(run) == ["collapse"] and "embeddings" in run.findings[0].message


@pytest.mark.parametrize(("is_weight", "found"), [(True, []), (False, ["diverging"])])
def test_a_loss_may_rise_because_a_weight_in_it_does(is_weight, found):
    def loss(model, frozen, number):
        inputs, labels = batch()
        logits, share = model(inputs), max(number - 110, 0) / 60
        if is_weight:
            return F.cross_entropy(logits, labels) + share * 0.3 * logits.square().mean()
        return F.cross_entropy(logits, torch.where(torch.rand(32) < share, labels.roll(1), labels))

    assert codes(trained(loss, steps=210, rate=0.02)) == found


def test_inputs_of_very_different_sizes_are_no_chaos_behind_a_norm():
    def of_uneven_states(model, frozen, number):
        if number == 0:
            nn.init.zeros_(model[0].bias)
        states, actions = batch(128)
        states = states * 10 ** (-2 * torch.rand(128, 1))
        target = 1 + 0.99 * frozen(states.roll(1, 1)).amax(1)
        return F.mse_loss(model(states).gather(1, actions[:, None])[:, 0], target)

    run = trained(of_uneven_states, rate=3e-5, middle=partial(nn.LayerNorm, eps=1e-8))
    assert (run.verdict, codes(run)) == ("healthy", [])


@pytest.mark.parametrize(("rate", "found"), [(0.08, []), (0.5, ["lr_too_high"])])
def test_an_agent_may_take_large_steps_that_leave_some_of_its_weights(rate, found):
    def towards_reward(model, frozen, number):
        states, actions = batch()
        return F.mse_loss(model(states).gather(1, actions[:, None])[:, 0], 5 + frozen(states).amax(1))

    assert codes(trained(towards_reward, rate=rate)) == found


def test_an_agent_that_keeps_its_gradients_is_judged_by_its_critic_and_not_by_the_target():
    def train():
        actor, critic = mlp(1), mlp(1, inputs=9)
        target_actor, target_critic = copy.deepcopy(actor), copy.deepcopy(critic)
        optimizers = [optim.Adam(each.parameters()) for each in (critic, actor)]
        for _ in range(40):
            actor(torch.randn(8))
            states, later = batch()[0], batch()[0]
            target = states[:, :1] + 0.9 * target_critic(torch.cat([later, target_actor(later)], 1))
            step(optimizers[0], F.mse_loss(critic(torch.cat([states, later[:, :1]], 1)), target.detach()))
            step(optimizers[1], -critic(torch.cat([states, actor(states)], 1)).mean())

    run = watched(train)
    assert [each.objective for each in run.report.models] == ["value-learning", "policy-gradient"]
    assert not [each.layer for each in run.report.models[0].samples if "target" in each.layer]
    assert (run.verdict, codes(run)) == ("healthy", [])


@pytest.mark.parametrize(("sign", "found"), [(1, []), (-1, ["loss_mismatch"])])
def test_a_policy_may_climb_its_gradient_by_hand(sign, found):
    def train():
        model, gain = mlp(4), policy_gradient(lambda logp, gain: sign * (logp * gain).mean())
        for number in range(14):
            model.zero_grad()
            gain(model, None, number).backward()
            for each in model.parameters():
                each.data += 0.1 * each.grad

    assert codes(watched(train)) == found


@pytest.mark.parametrize(("shift", "verdict"), [(0, "healthy"), (1, "at_risk")])
def test_labels_are_judged_beside_a_term_for_consistency(shift, verdict):
    def loss(model, frozen, number):
        (inputs, labels), (first, second) = batch(), views()
        agreement = F.mse_loss(model(first).softmax(1), frozen(second).softmax(1))
        return F.cross_entropy(model(inputs), labels.roll(shift)) + agreement

    run = trained(loss, steps=150)
    assert (run.report.models[0].objective, run.verdict) == ("supervised", verdict)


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
