"""Training is seen without an optimiser, without a call of a module, and without an input."""

from functools import partial

import pytest
import torch
import torch.nn.functional as F
from torch import nn, optim

import skipscope
from tests.watching.loops import (
    batch,
    codes,
    from_seed,
    hooks,
    loss_of,
    mlp,
    network,
    step,
    trained,
    usual,
    watched,
)

STEPS = 45


class Matrices(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.second = (nn.Parameter(torch.randn(each) / 4) for each in ((32, 8), (32, 4)))

    def forward(self, inputs):
        return (inputs @ self.first.T).relu() @ self.second

    def loss(self, inputs, labels):
        return F.cross_entropy(self.forward(inputs), labels)


def by_hand(rate=0.3, clears=True, passes=1):
    net = mlp(4)
    for _ in range(STEPS):
        for _ in range(passes):
            (loss_of(net) / passes).backward()
        for each in net.parameters():
            each.data.sub_(rate * each.grad)  # which autograd does not count as a write
            each.grad = None if clears else each.grad
    return net


def by_returned_gradients(rate=0.3):
    net = mlp(4)
    for _ in range(STEPS):
        gradients = torch.autograd.grad(loss_of(net), net.parameters())
        with torch.no_grad():
            for each, gradient in zip(net.parameters(), gradients, strict=True):
                each -= rate * gradient
    return net


class Signs:
    """An optimiser of no class of PyTorch's."""

    def __init__(self, weights, rate):
        self.weights, self.rate = list(weights), rate

    def zero_grad(self):
        for each in self.weights:
            each.grad = None

    @torch.no_grad()
    def step(self):
        for each in self.weights:
            each.sub_(self.rate * each.grad.sign())


def by_a_foreign_optimiser(rate=0.02):
    net = mlp(4)
    optimizer = Signs(net.parameters(), rate)
    for number in range(STEPS):
        usual(net, optimizer, number)
    return net


class TwoPaths(Matrices):
    """It uses a weight before it calls a layer."""

    def __init__(self):
        super().__init__()
        self.shortcut = nn.Linear(8, 4)

    def forward(self, inputs):
        return super().forward(inputs) + self.shortcut(inputs)


def by_a_method(kind):
    net = kind()
    optimizer = optim.Adam(net.parameters(), 0.02)
    for _ in range(STEPS):
        optimizer.zero_grad()
        net.loss(*batch()).backward()
        optimizer.step()
    return net


def by_forward():
    net = mlp(4)
    optimizer = optim.Adam(net.parameters(), 0.02)
    for _ in range(STEPS):
        inputs, labels = batch()
        optimizer.zero_grad()
        F.cross_entropy(net.forward(inputs), labels).backward()
        optimizer.step()
    return net


def inside_the_backward_pass():
    net = mlp(4)
    optimizers = {each: optim.Adam([each], 0.02) for each in net.parameters()}
    for each in net.parameters():
        each.register_post_accumulate_grad_hook(
            lambda one: optimizers[one].step() or optimizers[one].zero_grad()
        )
    for _ in range(STEPS):
        inputs, labels = batch()
        F.cross_entropy(net(inputs), labels).backward()
    return net


def without_a_module(rate=0.3):
    weights = [(torch.randn(each) / 4).requires_grad_() for each in ((8, 32), (32,), (32, 4))]
    for _ in range(STEPS):
        inputs, labels = batch()
        F.cross_entropy((inputs @ weights[0] + weights[1]).relu() @ weights[2], labels).backward()
        with torch.no_grad():
            for each in weights:
                each -= rate * each.grad
                each.grad = None
    return nn.ParameterList(weights)


@pytest.mark.parametrize(
    "train, name",
    [
        (partial(by_hand, passes=2), "net"),
        (by_returned_gradients, "net"),
        (by_a_foreign_optimiser, "net"),
        (partial(by_a_method, Matrices), "net"),
        (partial(by_a_method, TwoPaths), "net"),
        (by_forward, "net"),
        (inside_the_backward_pass, "net"),
        (without_a_module, "weights"),
    ],
)
def test_a_sound_run_is_unchanged_and_healthy_and_has_all_its_steps(train, name):
    before, alone = hooks(), from_seed(train)
    with skipscope.watch(every=20) as run:
        torch.testing.assert_close(from_seed(train), alone, rtol=0, atol=0)
    (model,) = run.report.models
    assert (run.verdict, run.findings) == ("healthy", ()) and "the loss" in run.report.checked, run
    assert (model.name, model.steps, model.verdict) == (name, STEPS, "healthy") and model.constant_loss
    assert max(each.step for each in model.samples if each.rms) >= 40 and hooks() == before


@pytest.mark.parametrize(
    "train, code, words",
    [
        (partial(by_hand, clears=False), "stale_gradients", ""),
        (partial(by_hand, 50), "lr_too_high", "rate of 50 "),
        (partial(by_a_foreign_optimiser, 5), "lr_too_high", "rate of 5 "),
        (partial(without_a_module, 50), "lr_too_high", "rate of 50 "),
    ],
)
def test_its_fault_is_named(train, code, words):
    run = watched(train)
    assert run.verdict == "failing" and codes(run)[0] == code and words in run.findings[0].message, run


def perturbing(model, optimizer, step):
    """The weights change by hand between two passes of one step."""
    inputs, labels = batch()
    for sign in (1, -1):
        optimizer.zero_grad()
        F.cross_entropy(model(inputs), labels).backward()
        model[0].weight.data += sign * 0.01
    optimizer.step()


def attacking(model, optimizer, step):
    inputs, labels = batch()
    change = torch.zeros_like(inputs, requires_grad=True)
    for _ in range(2):
        (gradient,) = torch.autograd.grad(F.cross_entropy(model(inputs + change), labels), change)
        change.data += 0.01 * gradient.sign()
    torch.autograd.grad(loss_of(model), model.parameters())
    usual(model, optimizer, step)


def looking_while_frozen(model, optimizer, step):
    loss_of(model.requires_grad_(False))
    usual(model.requires_grad_(), optimizer, step)


@pytest.mark.parametrize("one_step", [perturbing, attacking, looking_while_frozen])
def test_what_comes_between_the_steps_of_an_optimiser_is_no_step(one_step):
    model = mlp(4)
    optimizer = optim.Adam(model.parameters(), 0.02)
    run = watched(lambda: [one_step(model, optimizer, step) for step in range(STEPS)])
    assert (run.verdict, [each.steps for each in run.report.models]) == ("healthy", [STEPS]), run


def test_an_inner_loop_may_adapt_a_tensor_and_the_outer_one_assign_its_gradients():
    net, context = mlp(4), []
    net[0].register_forward_hook(lambda _, __, result: result + context[-1])
    optimizer = optim.Adam(net.parameters(), 0.02)
    with skipscope.watch() as run:
        for _ in range(STEPS):
            context.append(torch.zeros(32, requires_grad=True))
            context.append(context[-1] - torch.autograd.grad(loss_of(net), context[-1], create_graph=True)[0])
            gradients = torch.autograd.grad(loss_of(net), net.parameters())
            for each, gradient in zip(net.parameters(), gradients, strict=True):
                each.grad = gradient
            optimizer.step()
    assert (run.verdict, run.findings, run.report.models[0].steps) == ("healthy", (), STEPS), run


def test_a_fit_of_scalars_has_its_rate_named():
    slope, offset = (torch.zeros((), requires_grad=True) for _ in range(2))
    with skipscope.watch() as run:
        for _ in range(STEPS):
            inputs = torch.randn(32)
            (slope * inputs + offset - 3 * inputs).square().sum().backward()
            for each in slope, offset:
                each.data, each.grad = each.data - each.grad, None
    assert codes(run)[0] == "lr_too_high"


class CausalLayer(nn.TransformerEncoderLayer):
    def forward(self, x):
        return super().forward(x, nn.Transformer.generate_square_subsequent_mask(len(x)))


class Table(nn.Module):
    def __init__(self):
        super().__init__()
        self.logits = nn.Parameter(torch.zeros(12, 12))

    def forward(self, ids):
        return self.logits[ids]


@pytest.mark.parametrize(("time_axis", "found"), [(0, []), (1, ["batch_mixing"])])
def test_attention_may_take_the_sequence_first(time_axis, found):
    torch.manual_seed(0)
    model = nn.Sequential(nn.Embedding(12, 16), CausalLayer(16, 2, 32, 0), nn.Linear(16, 12))
    optimizer = optim.Adam(model.parameters(), 0.01)
    with skipscope.watch() as run:
        for _ in range(40):
            text = (torch.randint(12, (20,)) + torch.arange(11)[:, None]) % 12
            inputs, labels = (each.movedim(0, time_axis) for each in (text[:-1], text[1:]))
            optimizer.zero_grad()
            F.cross_entropy(model(inputs).flatten(0, 1), labels.flatten()).backward()
            optimizer.step()
    assert codes(run) == found


def test_weights_that_all_start_at_zero_take_steps_of_a_useful_size():
    torch.manual_seed(0)
    model = Table()
    optimizer = optim.Adam(model.parameters(), 0.02)
    with skipscope.watch() as run:
        for ids in torch.randint(12, (60, 32)):
            optimizer.zero_grad()
            F.cross_entropy(model(ids), (ids + 1) % 12).backward()
            optimizer.step()
    assert (run.verdict, codes(run)) == ("healthy", [])


def test_a_second_pass_may_leave_the_running_statistics_alone():
    def train():
        model = network()
        optimizer = optim.Adam(model.parameters(), 0.02)
        for _ in range(40):
            inputs, labels = batch()
            for model[1].momentum in (0.1, 0):
                optimizer.zero_grad()
                F.cross_entropy(model(inputs), labels).backward()
            optimizer.step()
        with torch.no_grad():
            model.eval()(batch()[0])

    assert codes(watched(train)) == []


def test_a_finding_is_withdrawn_as_soon_as_a_run_learns():
    torch.manual_seed(0)
    model = mlp(4)
    optimizer = optim.SGD(model.parameters(), 1e-5)
    with skipscope.watch() as run:
        for number in range(330):
            if number == 170:
                assert codes(run) == ["lr_too_low"]
                optimizer.param_groups[0]["lr"] = 0.3
            usual(model, optimizer, number)
        assert (run.verdict, codes(run)) == ("healthy", [])


class Factors(nn.Module):
    def __init__(self):
        super().__init__()
        self.left, self.right = (nn.Parameter(torch.randn(*each) / 10) for each in ((40, 4), (4, 30)))

    def forward(self):
        return self.left @ self.right


@pytest.mark.parametrize(
    ("rate", "verdict", "found"), [(0.03, "healthy", []), (1e-7, "at_risk", ["lr_too_low"])]
)
def test_a_model_may_take_no_input(rate, verdict, found):
    torch.manual_seed(0)
    model, matrix = Factors(), torch.randn(40, 4) @ torch.randn(4, 30)
    optimizer = optim.Adam(model.parameters(), rate)
    run = watched(lambda: [step(optimizer, F.mse_loss(model(), matrix)) for _ in range(100)])
    assert (run.verdict, codes(run)) == (verdict, found)


class RunningMean(nn.Module):
    """As a metric of torchmetrics computes the loss of one batch."""

    def forward(self, errors):
        self.total, self.count = torch.tensor(0.0), torch.tensor(0)
        self.total += errors.sum()
        self.count += torch.ones_like(errors, dtype=torch.bool).sum()
        return self.total / self.count


def test_remedies_are_tried_on_a_loss_that_is_summed_in_place():
    mean = RunningMean()

    def loss(model, frozen, number):
        inputs, labels = batch()
        return mean(F.cross_entropy(model(inputs), labels, reduction="none"))

    run = trained(loss, rate=1e-7)
    assert (codes(run), run.report.unchecked) == (["lr_too_low"], ())


def test_two_passes_do_not_excuse_statistics_that_are_too_slow():
    def train():
        model = network()
        model[1].momentum = 1e-9
        optimizer = optim.Adam(model.parameters(), 0.02)
        for _ in range(40):
            inputs, labels = batch()
            for _ in range(2):
                optimizer.zero_grad()
                F.cross_entropy(model(4 * inputs), labels).backward()
            optimizer.step()
        with torch.no_grad():
            model.eval()(batch()[0])

    assert codes(watched(train)) == ["eval_mismatch"]


@pytest.mark.parametrize(("noisy_steps", "steps", "told"), [(40, 150, 0), (40, 40, 1), (170, 170, 1)])
def test_a_warning_without_a_cause_waits_for_the_second_look(caplog, noisy_steps, steps, told):
    torch.manual_seed(0)
    model = mlp(4)
    optimizer = optim.Adam(model.parameters(), 0.02)
    with skipscope.watch() as run:
        for number in range(steps):
            inputs, labels = batch()
            step(optimizer, F.cross_entropy(model(inputs), labels.roll(int(number < noisy_steps))))
            if number == 38:
                assert (codes(run), caplog.records) == (["not_learning"], [])
        assert len(caplog.records) == (noisy_steps > 144)
    assert len(caplog.records) == told


def functional(how, rate):
    def loss_at(weights):
        return F.cross_entropy(torch.func.functional_call(model, weights, inputs), inputs[:, :4].argmax(1))

    def by_backward(weights):
        hidden = F.linear(inputs, weights["0.weight"], weights["0.bias"]).relu()
        F.cross_entropy(
            F.linear(hidden, weights["3.weight"], weights["3.bias"]), inputs[:, :4].argmax(1)
        ).backward()
        return {name: each.grad for name, each in weights.items()}

    def by_grad(weights):
        return dict(zip(weights, torch.autograd.grad(loss_at(weights), list(weights.values())), strict=True))

    torch.manual_seed(0)
    model, inputs = mlp(4), torch.randn(64, 8)
    weights = dict(model.named_parameters())
    gradients_at = {"torch.func": torch.func.grad(loss_at), "backward": by_backward, "grad": by_grad}[how]
    for _ in range(50):
        gradients = gradients_at(weights)
        weights = {
            name: (each - rate * gradients[name]).detach().requires_grad_() for name, each in weights.items()
        }
    return weights


@pytest.mark.parametrize("how", ["torch.func", "backward", "grad"])
def test_weights_that_are_new_tensors_at_each_step_are_judged_by_their_loss(how):
    with skipscope.watch() as run:
        weights = functional(how, 0.5)
    torch.testing.assert_close(weights, functional(how, 0.5), rtol=0, atol=0)
    assert [(each.verdict, each.steps) for each in run.report.models] == [("healthy", 50)]
    assert run.verdict == "healthy" and "only the loss" in run.report.unchecked[-1]
    assert watched(lambda: functional(how, 1e-6)).verdict is None
