"""Results whose every number is known, built without running a network."""

import math
from dataclasses import replace

from skipscope import Change, Finding, Layer
from skipscope.results import Comparison, Diagnosis, Profile, Repair, SeedRisk
from skipscope.results.records import Trial


def row(name, angle=1.0, rms=1.0, grad_rms=0.01, **fields):
    return Layer(name=name, angle=angle, rms=rms, grad_rms=grad_rms, **fields)


def residual_rows(depth):
    """The trunk's angle falls steadily, while each branch sits far from it."""
    rows = [row("stem", 1.5, op="linear")]
    for i in range(depth):
        block = f"blocks.{i}"
        rows += [
            row(f"{block}.linear", 1.55, op="linear", block=block, trunk=False),
            row(f"{block}.act", 0.01, op="relu", block=block, trunk=False, dead=0.25),
            row(f"{block}.add", 1.5 / (1 + (i + 1) / 10), rms=1.1**i, op="add", block=block, shape=(8, 16)),
        ]
    return (*rows, row("head", 1.5 / (1 + depth / 10), op="linear"))


def finding(layer="blocks.1.add", code="collapse", severity="failing"):
    return Finding(
        code=code,
        severity=severity,
        layer=layer,
        message=f"Inputs become indistinguishable at {layer}: the mean angle falls from 71° to 0.2°.",
        remedy="skipscope.repair(model, inputs), or add skip connections.",
    )


def predicted(rows, **fields):
    bands = [
        replace(
            each,
            source="exact",
            finite_angle=each.angle * 0.9,
            angle_low=each.angle * 0.8,
            angle_high=each.angle,
        )
        for each in rows
    ]
    return Profile(layers=tuple(bands), predicted=True, inputs=8, **fields)


def diagnosis(depth=3, *, findings=None, model="net", notes=()):
    rows = residual_rows(depth)
    findings = (finding(),) if findings is None else tuple(findings)
    return Diagnosis(
        verdict="failing" if findings else "healthy",
        findings=findings,
        measured=Profile(layers=rows, model=model, inputs=8, input_angle=1.5, loss=2.3),
        predicted=predicted(rows),
        notes=tuple(notes),
    )


def overflowed():
    rows = (
        row("a", op="linear", rms=1e30, grad_rms=0.0),
        row("b", math.nan, math.inf, math.nan, op="linear", finite=False),
        row("c", math.nan, math.nan, math.inf, op="linear", finite=False),
    )
    theory = [
        row(name, rms=math.inf, source="exact", log10_rms=400.0, log10_grad_rms=-math.inf) for name in "abc"
    ]
    return Diagnosis(
        verdict="failing",
        findings=(finding("b", "overflow"),),
        measured=Profile(layers=rows, model="hot", inputs=2),
        predicted=Profile(layers=tuple(theory), predicted=True),
        seed_risk=SeedRisk(
            verdicts=("failing", "healthy"), failing=0.5, interval=(0.09, 0.91), causes={"overflow": 1}
        ),
    )


def trial(depth=3, losses=(2.3, 1.8, 1.1, 0.5), lr=1e-3, verdict="healthy", **fields):
    updates = {
        f"blocks.{i}.linear.{kind}": size
        for i in range(depth)
        for kind, size in [("weight", 0.02), ("bias", 1.0)]
    }
    angles = {each.name: (each.angle, 1.4) for each in residual_rows(depth) if each.trunk}
    fields = {
        "constant_losses": (2.25,) * len(losses),
        "updates": updates | {"head.weight": 0.3},
        "angles": angles,
    } | fields
    return Trial(verdict=verdict, lr=(lr, lr), losses=tuple(losses), **fields)


def tried(depth=3):
    return replace(
        diagnosis(depth, findings=[]),
        trial=trial(depth),
        checked=("each layer's signal", "the loss", "4 steps of training"),
        unchecked=("The training loop itself was not seen.",),
    )


def diverged(depth=3):
    too_high = Finding(
        code="lr_too_high",
        severity="failing",
        layer="head",
        subject="optimiser",
        message="The rate of 30 is too high.",
        remedy="Lower it.",
    )
    own = trial(depth, (2.3, 1e20, math.nan), 30.0, "failing", updates={}, angles={"stem": (1.5, math.nan)})
    remedies = trial(depth, (2.3, math.inf), 30.0, "failing", new_weights=True), trial(depth, lr=0.03)
    return replace(tried(depth), verdict="failing", findings=(too_high,), trial=own, remedy_trials=remedies)


def repair(depth=3):
    changes = [
        Change(parameter=f"blocks.{i}.weight", action="Scaled", reason="It grew.") for i in range(depth)
    ]
    return Repair(before=diagnosis(depth), after=diagnosis(depth, findings=[]), changes=tuple(changes))


def every_kind(depth=3):
    return {
        "measured": diagnosis(depth).measured,
        "predicted": diagnosis(depth).predicted,
        "diagnosis": diagnosis(depth),
        "comparison": Comparison(diagnoses=(diagnosis(depth), overflowed())),
        "repair": repair(depth),
        "overflow": overflowed(),
        "trial": tried(depth),
        "repair with trials": replace(
            repair(depth),
            before=replace(diagnosis(depth), trial=trial(depth)),
            after=diverged(depth),
            lr=(0.03, 0.03),
        ),
    }
