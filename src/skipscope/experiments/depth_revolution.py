"""From AlexNet to ResNet-152: nineteen times the depth, a fifth of the error, and inputs that stay apart."""

from dataclasses import dataclass
from typing import Any

import numpy as np
from matplotlib.figure import Figure

import skipscope
from skipscope.data import sample_batch
from skipscope.experiments.drawing import band, panel_legend
from skipscope.experiments.harness import Harness
from skipscope.experiments.outcome import Claim, Outcome, holds
from skipscope.models import describe
from skipscope.report.format import plural
from skipscope.report.style import FAMILY_COLOURS, figure

SOURCE = "He, Zhang, Ren and Sun (2015), and their talk's “revolution of depth”"
DATA = QUICK_DATA = "photos"
NETWORKS = {"alexnet": "AlexNet", "vgg19": "VGG-19", "resnet152": "ResNet-152"}
COLOURS = [FAMILY_COLOURS[family] for family in ("plain", "plain", "residual-bn")]
PUBLISHED_DEPTHS = [8, 19, 152]
PUBLISHED_ERRORS = [16.4, 7.3, 3.57]
"""Top-5 error (%) of each team's entry, an ensemble, to the ImageNet challenges of 2012, 2014 and 2015."""
DEPTH_FRACTIONS = np.linspace(0, 1, 101)


@dataclass(frozen=True)
class Setup:
    side: int
    inputs: int
    seeds: int


QUICK = Setup(side=64, inputs=4, seeds=1)
FULL = PAPER = Setup(side=224, inputs=16, seeds=2)


def run(harness: Harness, setup: Setup) -> Outcome:
    inputs = sample_batch(harness.data, shape=(3, setup.side, setup.side), size=setup.inputs).inputs

    def sizes(network: str) -> dict[str, Any]:
        entry = describe(network)
        return {"depth": entry.depth, "parameters": entry.parameters, "multiply_adds": entry.multiply_adds}

    def diagnoses(network: str, seed: int) -> dict[str, Any]:
        diagnosis = skipscope.diagnose(skipscope.create_model(network, seed=seed), inputs, predict=False)
        rows = [row for row in diagnosis.measured.layers if row.trunk]
        maps = np.array([diagnosis.measured.input_angle, *(row.angle for row in rows if len(row.shape) == 4)])
        return {
            "verdict": diagnosis.verdict,
            "findings": ", ".join(finding.code for finding in diagnosis.findings),
            "angle": np.interp(DEPTH_FRACTIONS, np.linspace(0, 1, len(maps)), maps),
        }

    size = harness.sweep("Counting", sizes, network=list(NETWORKS))
    found = harness.sweep("Diagnosing", diagnoses, network=list(NETWORKS), seed=range(setup.seeds))
    cost, angles = size["multiply_adds"] / 1e9, np.degrees(found["angle"])

    def diagnosed(index: int, name: str) -> Claim:
        results = zip(found["verdict"][index], found["findings"][index], strict=True)
        verdicts = dict.fromkeys(f"{verdict} ({codes})" if codes else verdict for verdict, codes in results)
        return Claim(
            f"{name} can be trained from random weights",
            f"Diagnosed as {' or '.join(verdicts).replace('_', ' ')}; not trained here",
            "not measured",
        )

    return Outcome(
        figure=draw(size["depth"], cost, angles),
        claims=[
            Claim(
                "The networks have 8, 19 and 152 layers",
                "{}, {} and {}".format(*size["depth"]),
                holds(size["depth"].tolist() == PUBLISHED_DEPTHS),
            ),
            Claim(
                "ResNet-152 costs less than VGG-19",
                f"{cost[2]:.1f} against {cost[1]:.1f} billion multiply-adds",
                holds(cost[2] < cost[1]),
            ),
            Claim(
                "ImageNet's top-5 error fell from 16.4% to 7.3% to 3.57%", "Published figures", "not measured"
            ),
            *(diagnosed(index, name) for index, name in enumerate(NETWORKS.values())),
        ],
        method=(
            "Each network is freshly initialised as in torchvision, and diagnosed in training mode on "
            f"{len(inputs)} images of {setup.side} pixels, in {plural(setup.seeds, 'seed')}. "
            "Costs are for 224 pixels. The errors are the published ones of each team's entry to the "
            "ImageNet challenge, an ensemble; nothing was trained here. Bands are one standard deviation "
            "over seeds."
        ),
    )


def draw(depths: np.ndarray, cost: np.ndarray, angles: np.ndarray) -> Figure:
    plot, (*bars, profile) = figure(1, 4, size=(13, 4), width_ratios=[1, 1, 1, 1.7])
    charts = [
        ("Depth", "Layers", depths),
        ("Cost of one image", "Multiply-adds (billions)", cost),
        ("ImageNet error, as published", "Top-5 error (%)", PUBLISHED_ERRORS),
    ]
    for axes, (title, unit, values) in zip(bars, charts, strict=True):
        axes.bar_label(axes.bar(list(NETWORKS.values()), values, color=COLOURS), fmt="%.3g")
        axes.set(title=title, ylabel=unit)
        axes.grid(False, axis="x")
    for runs, name, colour, dashes in zip(angles, NETWORKS.values(), COLOURS, ("--", "-", "-"), strict=True):
        band(profile, 100 * DEPTH_FRACTIONS, runs, color=colour, linestyle=dashes, label=name)
    profile.set(title="Angle between inputs, untrained", ylabel="Mean angle (°)", ylim=(0, 100))
    profile.set_xlabel("Way through the convolutions (%)")
    panel_legend(profile)
    return plot
