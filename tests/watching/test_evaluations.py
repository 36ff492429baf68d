"""What a run is evaluated on, and with which weights. Each fault has sound runs that resemble it."""

import copy
from functools import partial

import pytest
import torch
import torch.nn.functional as F
from torch import nn, optim
from torch.utils.data import DataLoader, TensorDataset

import skipscope
from skipscope.replay.device_buffer import DeviceBuffer
from tests.watching.loops import from_seed, mlp, step, watched

CENTRES = torch.randn(4, 12, generator=torch.Generator().manual_seed(0))


def blobs(count, noise=0.5):
    labels = torch.randint(4, (count,))
    return CENTRES[labels] + noise * torch.randn(count, 12), labels


def by_loss(model, inputs, labels):
    return F.cross_entropy(model(inputs), labels)


def by_accuracy(model, inputs, labels):
    return (model(inputs).argmax(1) == labels).sum()


def in_numpy(model, inputs, labels):
    return (model(inputs).numpy().argmax(1) == labels.numpy()).sum()


def evaluate(model, data, score=by_loss):
    model.eval()
    with torch.no_grad():
        scores = [score(model, *each) for each in DataLoader(TensorDataset(*data), 64)]
    model.train()
    return scores


def fit(train, *valid, score=by_loss, epochs=5, rate=0.02, augment=lambda x: x, model=None, after=None):
    model = model or mlp(4, 12)
    optimizer, loader = optim.Adam(model.parameters(), rate), DataLoader(TensorDataset(*train), 32, True)
    for _ in range(epochs):
        for inputs, labels in loader:
            step(optimizer, by_loss(model, augment(inputs), labels))
        for each in valid:
            evaluate(model, each, score)
        after(model) if after else None
    return model


def faults(train):
    torch.manual_seed(0)
    run = watched(train)
    assert not [each for each in run.report.unchecked if "Error" in each]
    return [each.code for each in run.findings if each.severity != "note"]


@pytest.mark.parametrize("score", [by_loss, by_accuracy, in_numpy])
def test_the_validation_loss_is_that_of_the_held_out_set_however_the_script_scores_it(score):
    train, valid, model = blobs(256), blobs(150), mlp(4, 12)
    run = watched(partial(fit, train, train, valid, score=score, model=model))
    steps, losses = zip(*run.report.models[0].validation_losses, strict=True)
    assert (run.verdict, steps) == ("healthy", (8, 16, 24, 32, 40))
    assert losses[-1] == pytest.approx(by_loss(model, *valid).item(), rel=1e-4)


def test_two_samplers_of_one_data_set_are_told_apart():
    def train():
        model, data = mlp(4, 12), TensorDataset(*blobs(356))
        first, second = (DataLoader(data, 32, sampler=each) for each in (range(256), range(256, 356)))
        optimizer = optim.Adam(model.parameters(), 0.02)
        for _ in range(5):
            for batch in first:
                step(optimizer, by_loss(model, *batch))
            with torch.no_grad():
                [by_loss(model, *batch) for batch in second]

    run = watched(train)
    assert run.verdict == "healthy" and len(run.report.models[0].validation_losses) == 5


def test_a_loss_that_is_written_by_hand_is_followed_without_a_loader_or_no_grad():
    def train():
        optimizer = optim.Adam(model.parameters(), 0.02)
        for number in range(40):
            inputs = torch.randn(32, 8)
            step(optimizer, (model.train()(inputs) - inputs[:, :1]).square().mean())
            if number % 10 == 9:
                losses.append((model.eval()(valid) - valid[:, :1]).square().mean().item())

    model, valid, losses = mlp(1), torch.randn(100, 8), []
    assert [loss for _, loss in watched(train).report.models[0].validation_losses] == pytest.approx(losses)


def test_an_evaluation_in_inference_mode_leaves_the_buffers_fit_for_later_steps():
    with torch.inference_mode():
        (buffer := DeviceBuffer(64)).put(torch.ones(2))
    buffer.fetch()
    reading = buffer.put(torch.zeros(2))
    buffer.fetch()
    assert reading.array.tolist() == [0, 0]


def test_following_the_evaluations_changes_no_number():
    def train():
        return fit(blobs(256), blobs(100), score=by_accuracy)

    with skipscope.watch():
        seen = from_seed(train)
    torch.testing.assert_close(seen, from_seed(train), rtol=0, atol=0)


def changed(data, inputs=lambda x: x, labels=lambda y: y):
    return inputs(data[0]), labels(data[1])


def joined(first, second):
    return tuple(map(torch.cat, zip(first, second, strict=True)))


def part(data, rows):
    return tuple(each[rows] for each in data)


def shuffled(labels):
    return labels[torch.randperm(len(labels))]


def only_inputs_shuffled():
    model, (inputs, labels) = mlp(4, 12), blobs(128)
    optimizer = optim.Adam(model.parameters(), 0.003)
    for _ in range(12):
        for batch in zip(shuffled(inputs).split(32), labels.split(32), strict=True):
            step(optimizer, by_loss(model, *batch))


def with_average(decay, *, validates=False):
    model, data = mlp(4, 12), blobs(256)
    average, optimizer = copy.deepcopy(model), optim.Adam(model.parameters(), 0.02)
    for _ in range(60):
        step(optimizer, by_loss(model, *blobs(32)))
        for slow, fast in zip(average.parameters(), model.parameters(), strict=True):
            slow.data.lerp_(fast.data, 1 - decay)
    evaluate(model, data) if validates else None
    evaluate(average, data)


def ends_with(use, *valid):
    model = mlp(4, 12)
    initial = copy.deepcopy(model)
    use(fit(blobs(256), *valid, model=model), initial)


def compares(data, *models):
    return [evaluate(each, data) for each in models]


def memorises(**options):
    model = nn.Sequential(nn.Linear(12, 128), nn.ReLU(), nn.Linear(128, 4))
    fit(blobs(96, 2), blobs(300, 2), epochs=30, model=model, **options)


def colours(count):
    labels = torch.randint(3, (count,))
    images = F.one_hot(labels, 3)[..., None, None] + 0.3 * torch.randn(count, 3, 4, 4)
    return images + torch.tensor([0.5, 0, -0.5])[:, None, None], labels


def on_images(valid):
    fit(colours(256), valid, model=nn.Sequential(nn.Flatten(), mlp(4, 48)))


def forecast(trend):
    series = torch.arange(600.0).sin() + trend * torch.arange(600) + 0.1 * torch.randn(600)
    windows, model = series.unfold(0, 13, 1), mlp(1, 12)
    optimizer = optim.Adam(model.parameters(), 0.01)
    for _ in range(6):
        for batch in shuffled(windows[:300]).split(32):
            step(optimizer, F.mse_loss(model(batch[:, :12]), batch[:, 12:]))
        evaluate(model, (windows[400:, :12], windows[400:, 12:]), lambda f, x, y: F.mse_loss(f(x), y))


def attacked(model, inputs, labels):
    with torch.enable_grad():
        (gradient,) = torch.autograd.grad(by_loss(model, inputs.requires_grad_(), labels), inputs)
    return by_loss(model, inputs.detach() + 3 * gradient.sign(), labels)


def two_tasks():
    data = blobs(600)
    first, second = part(data, data[1] < 2), part(data, data[1] >= 2)
    fit(first, part(second, slice(100)))


def accuracy_after_each_step():
    model, data = mlp(4, 12), blobs(512)
    optimizer = optim.Adam(model.parameters(), 0.02)
    for _ in range(10):
        for batch in DataLoader(TensorDataset(*data), 128, True):
            step(optimizer, by_loss(model, *batch))
            with torch.no_grad():
                by_accuracy(model, *batch)


def only_acts(loads):
    model = mlp(4, 12)
    optimizer = optim.Adam(model.parameters())
    model.load_state_dict(model.state_dict()) if loads else None
    with torch.no_grad():
        for inputs in torch.randn(300, 12):
            model(inputs)
    return optimizer


BROKEN = {
    "rescaled": ("eval_data_mismatch", lambda: fit(blobs(256), changed(blobs(99), lambda x: x / 4 + 1))),
    "rescaled, in NumPy": (
        "eval_data_mismatch",
        lambda: fit(blobs(256), changed(blobs(99), lambda x: x + 4), score=in_numpy),
    ),
    "BGR": ("eval_data_mismatch", lambda: on_images(changed(colours(200), lambda x: x.flip(1)))),
    "renumbered": (
        "label_mismatch",
        lambda: fit(blobs(256), changed(blobs(99), labels=lambda y: (y + 1) % 4), score=by_accuracy),
    ),
    "training labels shuffled": (
        "label_mismatch",
        lambda: fit(changed(blobs(256), labels=shuffled), blobs(200), epochs=14),
    ),
    "held-out labels shuffled": (
        "label_mismatch",
        lambda: fit(blobs(256), changed(blobs(200), labels=shuffled), epochs=14),
    ),
    "only inputs shuffled": ("label_mismatch", only_inputs_shuffled),
    "overlap": ("data_overlap", lambda: fit(data := blobs(256), joined(part(data, slice(40)), blobs(60)))),
    "no held-out set": ("data_overlap", lambda: fit(data := blobs(256), part(data, slice(100)))),
    "overfits": ("overfitting", memorises),
    "slow average": ("wrong_weights", lambda: with_average(0.998)),
    "new model": ("wrong_weights", lambda: ends_with(lambda *_: evaluate(mlp(4, 12), blobs(64)), blobs(64))),
    "saves the initial copy": ("wrong_weights", lambda: ends_with(lambda _, initial: initial.state_dict())),
    "never trains": ("not_updated", lambda: only_acts(False)),
}
SOUND = {
    "heavy augmentation": lambda: fit(
        blobs(256, 0.1), blobs(99, 0.1), augment=lambda x: x * 6 * torch.rand(len(x), 1), epochs=8
    ),
    "same colours": lambda: on_images(colours(200)),
    "a trend": lambda: forecast(0.01),
    "an attack": lambda: fit(blobs(256), blobs(99), score=attacked),
    "classes that are not trained": two_tasks,
    "a part of the training set too": lambda: fit(data := blobs(256), part(data, slice(100)), blobs(99)),
    "all the data": lambda: fit(data := blobs(256), joined(data, blobs(60))),
    "accuracy after each step": accuracy_after_each_step,
    "keeps the best": lambda: memorises(after=lambda model: model.state_dict()),
    "quick average": lambda: with_average(0.9),
    "both are evaluated": lambda: with_average(0.998, validates=True),
    "a baseline": lambda: ends_with(partial(compares, blobs(64))),
    "a loaded copy": lambda: ends_with(
        lambda model, other: (other.load_state_dict(model.state_dict()), evaluate(other, blobs(64)))
    ),
    "only plays": lambda: only_acts(True),
}


@pytest.mark.parametrize("name", BROKEN)
def test_a_fault_is_named_alone(name):
    code, train = BROKEN[name]
    assert faults(train) == [code]


@pytest.mark.parametrize("name", SOUND)
def test_a_sound_run_that_resembles_one_is_not(name):
    assert faults(SOUND[name]) == []


def test_overfitting_names_the_best_step():
    torch.manual_seed(0)
    report = watched(memorises).report
    best = min(report.models[0].validation_losses, key=lambda each: each[1])[0]
    assert f"lowest after step {best}," in report.findings[0].message
