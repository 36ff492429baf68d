"""Sound loops of many kinds are left as they are, and broken ones have their fault named."""

import logging
import random
import warnings
from contextlib import nullcontext

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn, optim
from torch.optim import lr_scheduler

import skipscope
from benchmarks.pairs import cases
from benchmarks.pairs.networks import mlp
from benchmarks.pairs.registry import trains
from tests.watching.loops import (
    STEPS,
    batch,
    codes,
    from_seed,
    hooks,
    loss_of,
    network,
    never_cleared,
    repeated,
    usual,
    watched,
    without_step,
)


def accumulating(model, optimizer, step):
    for _ in range(6):
        (loss_of(model, random.choice([8, 12])) / 6).backward()
    nn.utils.clip_grad_norm_(model.parameters(), 1.0)
    optimizer.step()
    model.zero_grad(set_to_none=False)


def validating(model, optimizer, step):
    usual(model.train(), optimizer, step)
    if step % 10 == 9:
        with torch.no_grad() if step > 30 else nullcontext():
            loss_of(model.eval())


def with_closure(model, optimizer, step):
    def closure():
        optimizer.zero_grad()
        (loss := loss_of(model)).backward()
        return loss

    optimizer.step(closure)


def sharpness_aware(model, optimizer, step):
    inputs, labels = batch()
    for _ in range(2):
        optimizer.zero_grad()
        F.cross_entropy(model(inputs), labels).backward()
    optimizer.step()


def with_own_targets(model, optimizer, step):
    inputs, labels = batch()
    with torch.no_grad():
        targets = model(inputs + 0.1 * torch.randn_like(inputs))
    logits = model(inputs)
    loss = F.cross_entropy(logits, labels) + 0.01 * F.mse_loss(logits, targets)
    loss += 1e-5 * sum(each.square().sum() for each in model.parameters())
    optimizer.zero_grad()
    torch.autograd.backward([loss])
    optimizer.step()


def in_bfloat16(model, optimizer, step):
    with torch.autocast("cpu", torch.bfloat16):
        loss = loss_of(model)
    loss.backward()
    optimizer.step()
    optimizer.zero_grad()


def with_default_device(model, optimizer, step):
    inputs, labels = batch()
    with torch.device("cpu"):
        logits = model(inputs)
    F.cross_entropy(logits, labels).backward()
    optimizer.step()
    optimizer.zero_grad()


def with_scaler():
    model, scaler = network(), torch.amp.GradScaler("cpu", init_scale=2.0**20, growth_interval=10)
    optimizer = optim.Adam(model.parameters(), 0.02)
    for _ in range(STEPS):
        with torch.autocast("cpu", torch.float16):
            loss = loss_of(model)
        scaler.scale(loss).backward()
        scaler.step(optimizer)
        scaler.update()
        optimizer.zero_grad()
    assert scaler.get_scale() < 2**20
    return model


def with_two_optimisers_and_a_warm_up():
    model = network()
    optimizers = optim.SGD(model[:2].parameters(), 0.3), optim.Adam(model[2:].parameters(), 0.03)
    schedulers = [lr_scheduler.LambdaLR(each, lambda step: (step / STEPS) ** 3) for each in optimizers]
    for _ in range(STEPS):
        model.zero_grad()
        loss_of(model).backward()
        for each in (*optimizers, *schedulers):
            each.step()
    return model


def gan(clears=True):
    generator, critic = network(2), nn.Sequential(nn.Linear(2, 32), nn.LeakyReLU(), nn.Linear(32, 1))
    of_generator, of_critic = (optim.Adam(each.parameters(), 2e-3) for each in (generator, critic))
    for _ in range(STEPS):
        if clears:
            of_critic.zero_grad()
        F.softplus(-critic(torch.randn(32, 2) + 3)).mean().backward()
        fakes = generator(torch.randn(32, 8))
        F.softplus(critic(fakes.detach())).mean().backward()
        of_critic.step()
        of_generator.zero_grad()
        F.softplus(-critic(fakes)).mean().backward()
        of_generator.step()
    return nn.ModuleList([generator, critic])


def line_search():
    model, (inputs, labels) = network().eval()[::2], batch(256)
    optimizer = optim.LBFGS(model.parameters(), max_iter=4, line_search_fn="strong_wolfe")

    def closure():
        optimizer.zero_grad()
        (loss := F.cross_entropy(model(inputs), labels)).backward()
        return loss

    for _ in range(14):
        optimizer.step(closure)
    return model


def compiled():
    graphs, model = [], network()
    model[3].forward = lambda x: (torch._dynamo.graph_break(), x)[1]
    torch.compiler.reset()
    fast = torch.compile(model, backend=lambda graph, _: graphs.append(len(graph.graph.nodes)) or graph)
    optimizer = optim.Adam(model.parameters(), 0.02)
    for step in range(STEPS):
        usual(fast, optimizer, step)
    model.register_buffer("graph_sizes", torch.tensor(graphs))
    return model


NOISE, ACTIVATIONS = np.random.default_rng(), {}


class Noisy(nn.Module):
    def forward(self, inputs):
        ACTIVATIONS["inputs"] = inputs
        return inputs + 0.01 * NOISE.normal()


def with_state_outside_the_model():
    """A frozen network in the loss, a generator between two modules, and globals that a forward pass uses."""
    NOISE.bit_generator.state, generator = np.random.default_rng(0).bit_generator.state, torch.Generator()
    encoder, head, frozen = network(8).append(Noisy()), nn.Linear(8, 4), network().requires_grad_(False)
    optimizer = optim.Adam([*encoder.parameters(), *head.parameters()], 0.02)
    for _ in range(STEPS):
        inputs, labels = batch()
        code = encoder(inputs) + 0.1 * torch.randn(32, 8, generator=generator)
        optimizer.zero_grad()
        (F.cross_entropy(head(code), labels) + 0.01 * frozen(code).square().mean()).backward()
        optimizer.step()
        assert len(ACTIVATIONS["inputs"]) == 32
    return nn.ModuleList([encoder, head, frozen])


def scripted():
    with warnings.catch_warnings(action="ignore"):
        model = torch.jit.script(network()) if hasattr(torch.jit, "script") else network()
    optimizer = optim.Adam(model.parameters(), 0.02)
    for step in range(STEPS):
        usual(model, optimizer, step)
    torch.vmap(nn.Linear(8, 2))(batch()[0])
    return model


def acting():
    """Its targets grow with its own values, so that its loss rises."""
    model = mlp(8, 32, 4)
    optimizer = optim.Adam(model.parameters(), 0.01)
    for step in range(STEPS):
        with torch.no_grad():
            model(torch.randn(1, 8))
        optimizer.zero_grad()
        F.mse_loss(model(batch()[0]), torch.randn(32, 4) * (1 + step / 10)).backward()
        optimizer.step()
    return model


def inside_a_module():
    """The module that the script calls holds the whole loop."""
    driver = nn.ModuleList([network()])
    optimizer = optim.Adam(driver.parameters(), 0.02)
    driver.forward = lambda: [usual(driver[0], optimizer, step) for step in range(STEPS)]
    driver()
    return driver


def unfreezing():
    model = network()
    model[0].requires_grad_(False)
    optimizer = optim.Adam(model[1:].parameters(), 0.02)
    for step in range(STEPS):
        if step == 10:
            optimizer.add_param_group({"params": list(model[0].requires_grad_().parameters())})
        usual(model, optimizer, step)
    return model


STEPS_OF_SOUND_LOOPS = [
    usual,
    accumulating,
    validating,
    with_closure,
    sharpness_aware,
    with_own_targets,
    in_bfloat16,
    with_default_device,
]


SOUND = [
    *map(repeated, STEPS_OF_SOUND_LOOPS),
    with_scaler,
    with_two_optimisers_and_a_warm_up,
    gan,
    line_search,
    compiled,
    with_state_outside_the_model,
    scripted,
    acting,
    inside_a_module,
    unfreezing,
]


@pytest.mark.parametrize("train", SOUND, ids=lambda train: train.__name__)
def test_a_sound_loop_is_healthy_and_computes_what_it_would_unwatched(train, capsys, caplog):
    before, alone = hooks(), from_seed(train)
    with skipscope.watch(every=20) as run:
        result = from_seed(train)
    torch.testing.assert_close(result, alone, rtol=0, atol=0)
    assert (run.verdict, run.findings) == ("healthy", ()), run
    assert {"the loss", "the optimiser"} <= set(run.report.checked)
    assert len(run.report.models) == (2 if train is gan else 1) and run.report.models[-1].samples
    assert hooks() == before and capsys.readouterr() == ("", "")
    assert "skipscope.watch" not in [each.name for each in caplog.records]


def cleared_every_tenth_step(model, optimizer, step):
    never_cleared(model, optimizer, step)
    if step % 10 == 1:
        optimizer.zero_grad()


def cleared_too_early(model, optimizer, step):
    loss_of(model).backward()
    optimizer.zero_grad(set_to_none=False)
    optimizer.step()


def cleared_while_accumulating(model, optimizer, step):
    for _ in range(3):
        optimizer.zero_grad()
        loss_of(model).backward()
    optimizer.step()


def without_backward(model, optimizer, step):
    loss_of(model)
    optimizer.step()


def with_new_tensor_as_loss(model, optimizer, step):
    torch.tensor(loss_of(model).item(), requires_grad=True).backward()
    optimizer.step()


def left_in_eval_mode(model, optimizer, step):
    usual(model, optimizer, step)
    if step == 49:
        model.eval()


def validating_in_train_mode(model, optimizer, step):
    usual(model, optimizer, step)
    if step == 49:
        with torch.no_grad():
            loss_of(model)


def given_other_weights(model, optimizer, step):
    usual(model, optimizer, step)
    if step == 37:
        model.load_state_dict(network().state_dict(), assign=True)


def skipped_by_the_scaler():
    model, scaler = network(), torch.amp.GradScaler("cpu")
    optimizer = optim.Adam(model.parameters(), 0.02)
    for step in range(100):
        optimizer.zero_grad()
        scaler.scale(loss_of(model) + (model[0].bias[0] * 0 + (step < 50)).sqrt()).backward()
        scaler.step(optimizer)
        scaler.update()


def decaying_at_each_step(model, optimizer, step):
    usual(model, optimizer, step)
    optimizer.param_groups[0]["lr"] *= 0.5


@pytest.mark.parametrize(
    "train, code, step",
    [
        (repeated(never_cleared), "stale_gradients", 3),
        (repeated(cleared_every_tenth_step), "stale_gradients", 4),
        (lambda: gan(clears=False), "stale_gradients", 3),
        (repeated(cleared_too_early), "not_updated", 3),
        (repeated(cleared_while_accumulating), "not_updated", 1),
        (repeated(without_step), "not_updated", 0),
        (repeated(without_backward), "not_updated", 2),
        (repeated(with_new_tensor_as_loss), "stuck", 2),
        (repeated(left_in_eval_mode), "eval_mismatch", 52),
        (repeated(validating_in_train_mode), "eval_mismatch", 49),
        (skipped_by_the_scaler, "exploding_gradients", 50),
        (repeated(decaying_at_each_step), "lr_too_low", 19),
    ],
)
def test_a_mistake_in_the_loop_is_named_once_with_its_step(train, code, step, caplog):
    run = watched(train)
    assert [(each.code, each.step) for each in run.findings] == [(code, step)] and run.verdict != "healthy"
    assert [(each.name, each.levelno) for each in caplog.records] == [("skipscope.watch", logging.WARNING)]


@pytest.mark.filterwarnings("ignore:Using a target size")
@pytest.mark.parametrize("name", [name for name, case in cases().items() if case.reported])
def test_a_reported_failure_is_named_from_its_training_alone(name):
    case = cases()[name]
    broken, fixed = case(False), case(True)
    assert set(codes(watched(lambda: trains(broken), steps=60))[:2]) & set(case.codes)
    assert watched(lambda: trains(fixed), steps=60).findings == ()


@pytest.mark.parametrize("train", [repeated(usual, 10**6), repeated(without_step, 10**6)])
def test_steps_ends_the_block_even_if_no_optimiser_steps(train):
    before, run = hooks(), watched(train, steps=5)
    assert [each.steps for each in run.report.models] in ([5], []) and hooks() == before
    assert run.verdict == ("healthy" if run.report.models else "failing")


def test_a_diagnosis_inside_the_block_is_no_training():
    model, (inputs, labels) = network(), batch()
    with skipscope.watch() as run:
        skipscope.diagnose(
            model, inputs, labels=labels, optimizer=optim.Adam(model.parameters()), predict=False
        )
    assert run.verdict is None and "No training step" in run.report.unchecked[0]


class Unseen(torch.autograd.Function):
    forward = staticmethod(lambda context, given: given * 1)
    backward = staticmethod(lambda context, gradient: gradient)


@pytest.mark.parametrize("rate, verdict", [(1e-8, None), (0.02, "healthy")])
def test_a_loss_that_cannot_be_checked_has_to_fall(rate, verdict):
    model = network()
    optimizer = optim.Adam(model.parameters(), rate)
    with skipscope.watch() as run:
        for _ in range(STEPS):
            inputs, labels = batch()
            optimizer.zero_grad()
            F.cross_entropy(Unseen.apply(model(inputs)), labels).backward()
            optimizer.step()
    assert run.verdict == verdict


def test_weights_that_were_replaced_are_not_taken_for_a_divergence():
    assert codes(watched(repeated(given_other_weights, 100))) == ["not_updated"]


def test_a_second_model_that_never_steps_is_named():
    run = watched(lambda: [repeated(usual)(), repeated(without_step)()])
    assert codes(run) == ["not_updated"]


def test_a_slow_start_is_withdrawn_once_the_run_learns(caplog):
    def late(model, optimizer, step):
        optimizer.param_groups[0]["lr"] = 1e-7 if step < 40 else 0.02
        usual(model, optimizer, step)

    assert watched(repeated(late, 150)).verdict == "healthy"
    assert ["withdrawn" in each.message for each in caplog.records] == [False, True]


@pytest.mark.parametrize("options", [{"steps": 0}, {"every": 2.5}, {"steps": True}, {"callback": "wandb"}])
def test_bad_options_are_refused(options):
    with pytest.raises(skipscope.InputError, match=next(iter(options))):
        skipscope.watch(**options)


def test_a_forecast_from_the_targets_scale_is_withdrawn_once_the_run_learns(caplog):
    def train():
        torch.manual_seed(0)
        model = mlp(8, 32, 1)
        optimizer = optim.Adam(model.parameters(), 0.02)
        for _ in range(150):
            inputs = batch()[0]
            optimizer.zero_grad()
            F.mse_loss(model(inputs), 150 + 40 * inputs[:, :1]).backward()
            optimizer.step()

    assert watched(train).verdict == "healthy" and "(failing)" in caplog.text
