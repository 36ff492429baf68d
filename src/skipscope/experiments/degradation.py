"""Without shortcuts, a deeper network fits even its training set worse."""

from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch
from matplotlib.figure import Figure

import skipscope
from skipscope.errors import InputError
from skipscope.experiments.drawing import panel_legend, shade
from skipscope.experiments.fitting import QUIET
from skipscope.experiments.harness import Harness, Measured
from skipscope.experiments.outcome import Claim, Outcome, Status, holds
from skipscope.report.style import FAMILY_COLOURS, figure

SOURCE = "He, Zhang, Ren and Sun (2015), Figures 1 and 6"
DATA = "cifar10"
KINDS = {"plain": ("Plain", "plain"), "resnet": ("ResNet", "residual-bn")}
DEPTHS = (20, 56)


@dataclass(frozen=True)
class Setup:
    examples: int
    side: int
    epochs: int
    batch_size: int = 128
    warmup: float = 0.1
    width: int = 16


QUICK = Setup(examples=640, side=8, epochs=3, batch_size=64, width=8)
FULL = Setup(examples=16_000, side=12, epochs=6)
PAPER = Setup(examples=50_000, side=32, epochs=164, warmup=0)


def run(harness: Harness, setup: Setup) -> Outcome:
    if len(harness.data.shape) != 3:
        raise InputError(f"This experiment needs images, which {harness.data.name} lacks. Try cifar10.")
    order = torch.randperm(len(harness.split.train), generator=torch.Generator().manual_seed(0))
    data = replace(harness.split, train=harness.split.train.subset(order[: setup.examples]))

    def errors(kind: str, depth: int) -> dict[str, Any]:
        name = f"cifar-{kind}{depth}"
        model = skipscope.load_model(
            name,
            options={"width": setup.width},
            input_shape=(data.shape[0], setup.side, setup.side),
            num_classes=len(data.classes),
            seed=0,
        )
        history = skipscope.train(
            model,
            data,
            out=harness.folder / name,
            resume=True,
            device=harness.device,
            preset="cifar-paper",
            epochs=setup.epochs,
            batch_size=setup.batch_size,
            warmup=setup.warmup,
            shift=setup.side // 8,
            flip=data.shape[0] == 3,  # a mirrored photo shows the same thing, and a mirrored digit does not
            progress=lambda task, done, total: harness.progress(f"{name}: {task}", done, total),
            **QUIET,
        ).history
        return {
            "train": [1 - row["train_top1"] for row in history],
            "test": [1 - row["top1"] for row in history],
        }

    found = harness.sweep("Training", errors, kind=list(KINDS), depth=DEPTHS)
    sizes = {"train": len(data.train), "test": len(data.test or ())}
    noise = {split: np.sqrt(error * (1 - error) / sizes[split]) for split, error in found.items()}

    def worse(claim: str, split: str, first: tuple[int, int], second: tuple[int, int]) -> Claim:
        a, b = found[split][first][-1], found[split][second][-1]
        clear = abs(a - b) > 2 * np.hypot(noise[split][first][-1], noise[split][second][-1])
        status: Status = holds(a > b) if clear else "unclear"
        return Claim(claim, f"{a:.1%} against {b:.1%}", status)

    plain20, plain56, resnet20, resnet56 = np.ndindex(2, 2)
    return Outcome(
        figure=draw(found, noise),
        claims=[
            worse("Plain-56 has a higher training error than Plain-20", "train", plain56, plain20),
            worse("Plain-56 has a higher test error than Plain-20", "test", plain56, plain20),
            worse("Plain-56 has a higher test error than ResNet-56", "test", plain56, resnet56),
            worse(
                "ResNet-20 has a higher test error than ResNet-56 (8.75%, 6.97%)", "test", resnet20, resnet56
            ),
        ],
        method=(
            f"One run of each network: {setup.epochs} epochs on {sizes['train']:,} images of {setup.side} "
            "pixels, with the paper's optimiser, steps of the rate and augmentation, a warm-up over "
            f"{setup.warmup:.0%} of the run, and {setup.width} channels in the first stage. The paper has "
            "164 epochs on 50,000 images of 32 pixels, 16 channels and no warm-up. The training error is an "
            "epoch's mean, with augmentation. Bands are two binomial standard errors, and leave out the "
            "spread over seeds."
        ),
    )


def draw(found: Measured, noise: Measured) -> Figure:
    plot, panels = figure(1, 2, size=(10, 4), sharey=True)
    for axes, split, title in zip(panels, ("train", "test"), ("Training error", "Test error"), strict=True):
        for k, (name, family) in enumerate(KINDS.values()):
            for d, depth in enumerate(DEPTHS):
                error, margin = 100 * found[split][k, d], 200 * noise[split][k, d]
                epochs, colour = np.arange(1, len(error) + 1), FAMILY_COLOURS[family]
                axes.plot(epochs, error, ("--", "-")[d], color=colour, linewidth=2, label=f"{name}-{depth}")
                shade(axes, epochs, error - margin, error + margin, colour)
        axes.set(title=title, xlabel="Epoch", ylabel="Error (%)", ylim=(0, 100))
        axes.locator_params("x", integer=True)
    panel_legend(panels[0], loc="lower left", ncols=2)
    return plot
