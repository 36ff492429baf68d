"""Optimisers, schedules, augmentation and the loop, each against an independent version."""

import copy
import sys

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st
from torch import nn
from torchvision.transforms.v2 import functional as tv

import skipscope
from skipscope import Recipe
from skipscope.runs.recipe import PRESETS
from skipscope.training import precision_and_layout
from skipscope.training.augmentation import augment, scale_at, shift
from skipscope.training.loop import fit
from skipscope.training.optimizers import Muon, build_optimizers, lr_factor, orthogonalise
from skipscope.training.seeding import shuffled


def test_the_loop_equals_a_plain_pytorch_loop(blobs):
    inputs, labels = blobs
    model = nn.Sequential(nn.Linear(6, 8), nn.BatchNorm1d(8), nn.ReLU(), nn.Linear(8, 3))
    twin = copy.deepcopy(model)
    settings = {"flip": False, "shift": 0, "epochs": 4, "batch_size": 30, "validation": 0, "clip": 0.5}
    run = skipscope.train(model, blobs, preset="cifar-paper", **settings)

    optimizer = torch.optim.SGD(twin.parameters(), 0.1, 0.9, weight_decay=1e-4)
    schedule = torch.optim.lr_scheduler.MultiStepLR(optimizer, [6, 9])
    for epoch in range(4):
        losses = []
        for batch in shuffled(90, 0, epoch).split(30):
            optimizer.zero_grad()
            losses.append(F.cross_entropy(twin(inputs[batch]), labels[batch]))
            losses[-1].backward()
            nn.utils.clip_grad_norm_(twin.parameters(), 0.5)
            optimizer.step()
            schedule.step()
        assert run.history[epoch]["train_loss"] == pytest.approx(sum(losses).item() / 3, rel=1e-5)
    torch.testing.assert_close(model.state_dict(), twin.state_dict())


def test_the_loop_serves_a_task_with_lists_and_several_losses():
    class Lengths:
        rows = tuple(torch.ones(n, 1) for n in range(1, 9))

        def __len__(self):
            return 8

        def load(self, indices, epoch):
            return [self.rows[i] for i in indices]

        def losses(self, model, batch, device):
            error = torch.stack([(model(row).mean() - 2) ** 2 for row in batch]).mean()
            return {"loss": 2 * error, "error": error}

        def infer(self, model, share, device):
            return [model(row).mean().item() for row in self.rows[share]]

        def score(self, shares):
            return {"mean": sum(shares[0]) / 8}

    recipe = Recipe(epochs=20, batch_size=4, optimizer="sgd", lr=0.05, momentum=0, validate_every=7)
    history = fit(nn.Linear(1, 1), Lengths(), recipe).history
    assert [row["epoch"] for row in history if "mean" in row] == [7, 14, 20]
    assert history[-1]["mean"] == pytest.approx(2, abs=0.01)
    assert history[0]["train_loss"] == pytest.approx(2 * history[0]["train_error"])


@pytest.mark.parametrize("shape", [(6, 20), (20, 6)])
@pytest.mark.skipif(not hasattr(torch.optim, "Muon"), reason="this PyTorch has no Muon to compare with")
def test_muon_follows_pytorchs_on_matrices(shape):
    ours, theirs = (nn.Parameter(torch.ones(shape)) for _ in range(2))
    settings = {"lr": 0.1, "momentum": 0.9, "nesterov": True, "weight_decay": 0.1}
    optimizers = Muon([ours], **settings), torch.optim.Muon([theirs], **settings)
    for _ in range(4):
        ours.grad = torch.randn(shape)
        theirs.grad = ours.grad.clone()
        for optimizer in optimizers:
            optimizer.step()
    assert (ours - theirs).norm() < 0.04 * (theirs - 0.99**4).norm()  # theirs iterates in bfloat16


def test_orthogonalising_keeps_the_singular_vectors_and_evens_the_values():
    matrices = torch.randn(3, 8, 30) * torch.logspace(0, -1, 8)[:, None]
    left, _, right = torch.linalg.svd(matrices, full_matrices=False)
    values = left.mT @ orthogonalise(matrices) @ right.mT
    diagonal = values.diagonal(dim1=1, dim2=2)
    torch.testing.assert_close(values, diagonal.diag_embed(), atol=1e-3, rtol=0)
    assert diagonal.min() > 0.6 and diagonal.max() < 1.25
    assert not orthogonalise(torch.zeros(1, 2, 3)).any()


@pytest.mark.parametrize("optimizer", ["sgd", "adamw", "muon"])
@pytest.mark.parametrize("decay_on", ["weights", "all"])
def test_weight_decay_reaches_norms_and_biases_only_when_asked(optimizer, decay_on):
    model = nn.Sequential(nn.Conv2d(2, 4, 3), nn.BatchNorm2d(4), nn.Conv2d(4, 4, 1), nn.Linear(4, 1))
    model.layer_scale = nn.Parameter(torch.empty(4, 1, 1))
    for parameter in model.parameters():
        nn.init.ones_(parameter)
        parameter.grad = torch.zeros_like(parameter)
    for each in build_optimizers(model, Recipe(optimizer=optimizer, decay_on=decay_on, lr=0.1)):
        each.step()
    shrunk = {name for name, parameter in model.named_parameters() if (parameter < 1).all()}
    everything = set(dict(model.named_parameters()))
    assert shrunk == (everything if decay_on == "all" else {"0.weight", "2.weight", "3.weight"})


def test_the_papers_schedule_falls_at_32_and_48_thousand_steps():
    recipe = Recipe(**PRESETS["cifar-paper"])
    factors = [lr_factor(recipe, step, 64_000) for step in (0, 31_999, 32_000, 47_999, 48_000)]
    assert factors == pytest.approx([1, 1, 0.1, 0.1, 0.01])


@given(st.sampled_from(["linear", "cosine", "steps", "constant"]), st.floats(0, 0.99), st.integers(1, 300))
def test_every_schedule_peaks_at_one_and_wastes_no_step(schedule, warmup, steps):
    recipe = Recipe(schedule=schedule, warmup=warmup, milestones=())
    factors = [lr_factor(recipe, step, steps) for step in range(steps)]
    assert max(factors) == 1 and min(factors) > 0


@given(st.integers(1, 4), st.integers(5, 9), st.integers(5, 9))
def test_shifting_equals_torchvisions_pad_and_crop(margin, height, width):
    images, corners = torch.randn(5, 3, height, width), torch.randint(2 * margin + 1, (5, 2))
    for image, corner, shifted in zip(images, corners.tolist(), shift(images, corners, margin), strict=True):
        assert shifted.equal(tv.crop(tv.pad(image, [margin], padding_mode="reflect"), *corner, height, width))


def test_flips_alternate_and_do_not_depend_on_the_batch():
    images, indices = torch.randn(200, 1, 4, 4), torch.arange(200)
    even, odd = (augment(images, indices, examples=200, epoch=e, recipe=Recipe(flip=True)) for e in (2, 3))
    assert even.equal(odd.flip(3))
    assert 70 < (even == images).flatten(1).all(1).sum() < 130
    settings = {"examples": 200, "epoch": 1, "recipe": Recipe(flip=True, shift=2)}
    assert augment(images, indices, **settings)[1::2].equal(augment(images[1::2], indices[1::2], **settings))


@given(st.integers(1, 50), st.floats(0.25, 1))
def test_images_grow_and_end_at_full_size(epochs, start):
    scales = [scale_at(Recipe(epochs=epochs, start_scale=start), epoch) for epoch in range(epochs)]
    assert scales == sorted(scales) and scales[-1] == 1


@pytest.mark.parametrize(("native", "precision"), [(True, "bfloat16"), (False, "float32")])
def test_bfloat16_is_chosen_only_where_it_pays(native, precision, pictures, blobs, monkeypatch):
    monkeypatch.setattr(precision_and_layout, "_fast_bfloat16", lambda device: native)
    model = nn.Sequential(nn.Conv2d(3, 2, 8), nn.Flatten())
    assert skipscope.train(model, pictures, epochs=1).recipe.precision == precision
    assert skipscope.train(nn.Linear(6, 3), blobs, epochs=1).recipe.precision == "float32"


def test_a_model_that_cannot_take_channels_last_trains_without_it(pictures):
    class Viewing(nn.Sequential):
        def forward(self, x):
            return self[1](self[0](x).view(len(x), -1))

    run = skipscope.train(Viewing(nn.Conv2d(3, 4, 3), nn.Linear(144, 2)), pictures, epochs=1)
    assert run.recipe.layout == "contiguous"
    assert any("layout = channels_last failed" in note and "view size" in note for note in run.notes)


class Failing(nn.Linear):
    """Fails in one mode, always or once it is told to."""

    def __init__(self, failure, in_training, armed):
        super().__init__(6, 3)
        self.failure, self.in_training, self.armed = failure, in_training, armed

    def forward(self, x):
        if self.armed and self.training == self.in_training and len(x) > 1:
            self.failure()
        return super().forward(x)


@pytest.mark.parametrize("at_once", [True, False])
@pytest.mark.parametrize("in_training", [True, False])
@pytest.mark.parametrize(
    ("failure", "message"),
    [(lambda: {}["gone"], "KeyError: 'gone'"), (lambda: torch.empty(2**58), "smaller batch_size")],
    ids=["raises", "memory"],
)
def test_a_model_that_fails_gets_a_message(failure, message, in_training, at_once, blobs, tmp_path):
    model, out = Failing(failure, in_training, at_once), tmp_path / "run"
    settings = {"out": out, "epochs": 2, "batch_size": 27, "snapshots": 0, "tensorboard": False}

    def arm(task, done, total):
        model.armed |= task.startswith("Epoch") and done == 4

    with pytest.raises(skipscope.ModelError, match=message) as stop:
        skipscope.train(model, blobs, progress=arm, **settings)
    assert out.exists() != at_once
    if not at_once:
        assert "--resume" in stop.value.__notes__[0]
        model.armed = False
        assert len(skipscope.train(model, blobs, resume=True, **settings).history) == 2


def test_a_dataset_that_fails_gets_a_message(blobs):
    class Flaky(torch.utils.data.TensorDataset):
        broken = False

        def __getitem__(self, index):
            return super().__getitem__(index + 1000 * self.broken)

    def spoil(task, done, total):
        data.broken = task.startswith("Epoch")

    data = Flaky(*blobs)
    with pytest.raises(skipscope.InputError, match="IndexError"):
        skipscope.train(nn.Linear(6, 3), data, progress=spoil)


def test_training_and_the_users_accelerator_do_not_affect_each_other(blobs, monkeypatch):
    accelerate = pytest.importorskip("accelerate")
    start = nn.Linear(6, 3)

    def trained():
        return skipscope.train(copy.deepcopy(start), blobs, epochs=1, optimizer="sgd").model.state_dict()

    alone = trained()
    monkeypatch.setenv("ACCELERATE_GRADIENT_ACCUMULATION_STEPS", "8")
    monkeypatch.setenv("ACCELERATE_MIXED_PRECISION", "bf16")
    try:
        theirs = accelerate.Accelerator(cpu=True)
        torch.testing.assert_close(trained(), alone, atol=0, rtol=0)
        assert (theirs.mixed_precision, theirs.gradient_accumulation_steps) == ("bf16", 8)
    finally:
        accelerate.state.AcceleratorState._reset_state(reset_partial_state=True)
        accelerate.state.GradientState._reset_state()


@pytest.mark.skipif(sys.platform != "linux", reason="names Linux's loopback interface")
def test_a_process_group_of_the_users_is_left_running(blobs, monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    torch.distributed.init_process_group("gloo", store=torch.distributed.HashStore(), rank=0, world_size=1)
    try:
        assert len(skipscope.train(nn.Linear(6, 3), blobs, epochs=1).history) == 1
        assert torch.distributed.is_initialized()
    finally:
        torch.distributed.destroy_process_group()
