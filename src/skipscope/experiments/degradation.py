"""Without shortcuts, a deeper network fits even its training set worse."""

from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch
from matplotlib.figure import Figure

import skipscope
from skipscope.data import fit_preprocessing, sample_batch
from skipscope.errors import InputError
from skipscope.experiments.drawing import panel_legend, shade
from skipscope.experiments.fitting import QUIET
from skipscope.experiments.harness import Harness, Measured
from skipscope.experiments.outcome import Claim, Outcome, Status, holds, unclear_unless
from skipscope.report.style import FAMILY_COLOURS, figure

SOURCE = "He, Zhang, Ren and Sun (2015), Figures 1 and 6"
DATA = "cifar10"
NETWORKS = {
    "Plain-20": "cifar-plain20",
    "Plain-56": "cifar-plain56",
    "ResNet-20": "cifar-resnet20",
    "ResNet-56": "cifar-resnet56",
    "Plain-56, repaired": "cifar-plain56",
}


@dataclass(frozen=True)
class Setup:
    examples: int
    side: int
    epochs: int
    start_scale: float = 1.0
    batch_size: int = 128
    warmup: float = 0.1
    width: int = 16


QUICK = Setup(examples=640, side=8, epochs=2, batch_size=64, width=8)
FULL = Setup(examples=50_000, side=32, epochs=12, start_scale=0.5)
PAPER = Setup(examples=50_000, side=32, epochs=164, warmup=0)


def run(harness: Harness, setup: Setup) -> Outcome:
    if len(harness.data.shape) != 3:
        raise InputError(f"This experiment needs images, which {harness.data.name} lacks. Try cifar10.")
    order = torch.randperm(len(harness.split.train), generator=torch.Generator().manual_seed(0))
    data = replace(harness.split, train=harness.split.train.subset(order[: setup.examples]))
    shape = (data.shape[0], setup.side, setup.side)

    def errors(network: str) -> dict[str, Any]:
        loaded = skipscope.load_model(
            NETWORKS[network],
            options={"width": setup.width},
            input_shape=shape,
            num_classes=len(data.classes),
            seed=0,
        )
        if network.endswith("repaired"):
            sample = sample_batch(data, preprocessing=fit_preprocessing(data, shape), size=64)
            skipscope.repair(loaded.model, sample.inputs)
        history = skipscope.train(
            loaded,
            data,
            out=harness.folder / network,
            resume=True,
            device=harness.device,
            preset="cifar-paper",
            epochs=setup.epochs,
            batch_size=setup.batch_size,
            warmup=setup.warmup,
            start_scale=setup.start_scale,
            shift=setup.side // 8,
            flip=data.shape[0] == 3,  # a mirrored photo shows the same thing, and a mirrored digit does not
            progress=lambda task, done, total: harness.progress(f"{network}: {task}", done, total),
            **QUIET,
        ).history
        return {
            "train": [1 - row["train_top1"] for row in history],
            "test": [1 - row["top1"] for row in history],
        }

    found = harness.sweep("Training", errors, network=list(NETWORKS))
    sizes = {"train": len(data.train), "test": len(data.test or ())}
    noise = {split: np.sqrt(error * (1 - error) / sizes[split]) for split, error in found.items()}

    def worse(claim: str, split: str, first: int, second: int) -> Claim:
        a, b = found[split][[first, second], -1]
        clear = abs(a - b) > 2 * np.hypot(*noise[split][[first, second], -1])
        status: Status = holds(a > b) if clear else "unclear"
        return unclear_unless(setup == PAPER, Claim(claim, f"{a:.1%} against {b:.1%}", status))

    plain20, plain56, resnet20, resnet56, repaired = range(len(NETWORKS))
    growth = (
        f", which start at {setup.start_scale:.0%} of that side and grow" if setup.start_scale < 1 else ""
    )
    return Outcome(
        figure=draw(found, noise),
        claims=[
            worse("Plain-56 has a higher training error than Plain-20", "train", plain56, plain20),
            worse("Plain-56 has a higher test error than Plain-20", "test", plain56, plain20),
            worse("Plain-56 has a higher test error than ResNet-56", "test", plain56, resnet56),
            worse(
                "ResNet-20 has a higher test error than ResNet-56 (8.75%, 6.97%)", "test", resnet20, resnet56
            ),
            worse(
                "skipscope's own: Plain-20 has a higher test error than repaired Plain-56",
                "test",
                plain20,
                repaired,
            ),
        ],
        method=(
            f"One run of each network: {setup.epochs} epochs on {sizes['train']:,} images of {setup.side} "
            f"pixels{growth}. All have the paper's optimiser, steps of the rate and augmentation, a warm-up "
            f"over {setup.warmup:.0%} of the run, and {setup.width} channels in the first stage. The paper "
            "has 164 epochs on 50,000 images of 32 pixels, 16 channels and no warm-up. The repair sees 64 "
            "images and no labels. The training error is an epoch's mean, with augmentation, and the test "
            "images are always of full size. Bands are two binomial standard errors, and leave out the "
            "spread over seeds."
        ),
    )


def draw(found: Measured, noise: Measured) -> Figure:
    plot, panels = figure(1, 2, size=(10, 4), sharey=True)
    for axes, split, title in zip(panels, ("train", "test"), ("Training error", "Test error"), strict=True):
        for name, error, margin in zip(NETWORKS, 100 * found[split], 200 * noise[split], strict=True):
            colour = FAMILY_COLOURS["plain" if name.startswith("Plain") else "residual-bn"]
            dashes = {"20": "--", "56": "-"}.get(name[-2:], ":")
            epochs = np.arange(1, len(error) + 1)
            axes.plot(epochs, error, dashes, color=colour, linewidth=2, label=name)
            shade(axes, epochs, error - margin, error + margin, colour)
        axes.set(title=title, xlabel="Epoch", ylabel="Error (%)", ylim=(0, 100))
        axes.locator_params("x", integer=True)
    panel_legend(panels[0], loc="upper right", ncols=2, handlelength=3.2)
    return plot
