"""A policy or a generator that is pushed the wrong way is named."""

import pytest
import torch
import torch.nn.functional as F
from torch import optim
from torch.distributions import Categorical, Normal

from tests.watching.loops import batch, codes, mlp, step, trained, watched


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
