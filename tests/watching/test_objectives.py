"""Each kind of objective is known from its graph, and judged by what progress means for it."""

import copy
from functools import partial

import pytest
import torch
import torch.nn.functional as F
from torch import nn, optim
from torch.distributions import Categorical

from tests.watching.loops import batch, codes, mlp, step, trained, watched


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


def corrected_predictions(model, frozen, number):
    states, actions = batch(1)
    with torch.no_grad():
        targets = model(states).numpy().copy()
    targets[0, actions] = states[0, 0] + number
    return F.mse_loss(model(states), torch.from_numpy(targets))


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
        (corrected_predictions, "value-learning", False),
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


@pytest.mark.parametrize(("shift", "verdict"), [(0, "healthy"), (1, "at_risk")])
def test_labels_are_judged_beside_a_term_for_consistency(shift, verdict):
    def loss(model, frozen, number):
        (inputs, labels), (first, second) = batch(), views()
        agreement = F.mse_loss(model(first).softmax(1), frozen(second).softmax(1))
        return F.cross_entropy(model(inputs), labels.roll(shift)) + agreement

    run = trained(loss, steps=150)
    assert (run.report.models[0].objective, run.verdict) == ("supervised", verdict)


def test_a_language_model_that_writes_samples_is_no_agent():
    def loss(model, frozen, number):
        inputs = torch.randn(16, 5, 8)
        for _ in range(3):
            model(inputs[:1])
        return F.cross_entropy(model(inputs).flatten(0, 1), inputs[..., :4].argmax(2).flatten())

    (model,) = trained(loss, rate=0.01).report.models
    assert (model.objective, model.verdict) == ("supervised", "healthy")
