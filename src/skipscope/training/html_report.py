"""A run's curves and its HTML report."""

from collections.abc import Sequence
from datetime import timedelta
from pathlib import Path

from jinja2 import ChoiceLoader, PackageLoader

from skipscope._utils.files import write_text
from skipscope.report.format import humanise, number
from skipscope.report.page import templates
from skipscope.report.style import save_figure
from skipscope.runs.checkpoint import TrainingState
from skipscope.runs.manifest import Manifest
from skipscope.runs.recipe import to_toml
from skipscope.training.plots import curves_plot, separation_plot


def write_report(folder: Path, manifest: Manifest, state: TrainingState, notes: Sequence[str]) -> None:
    curves = curves_plot(state.history) if state.history else None
    if curves:
        save_figure(curves, folder / "curves.png")
    loaders = [PackageLoader("skipscope.report"), PackageLoader("skipscope.training")]
    page = templates().overlay(loader=ChoiceLoader(loaders)).get_template("run.html.jinja")
    text = page.render(
        title=f"{Path(manifest.model or 'A model').name} on {manifest.data}",
        tiles=_tiles(manifest, state),
        notes=[*notes, *manifest.notes],
        curves=curves,
        separation=separation_plot(state.angles) if state.angles else None,
        recipe=to_toml(manifest.recipe),
    )
    write_text(folder / "report.html", text)


def _tiles(manifest: Manifest, state: TrainingState) -> dict[str, str]:
    latest = {name: value for row in state.history for name, value in row.items()}
    tiles = {"Epochs": f"{len(state.history)} of {manifest.recipe.epochs}"}
    if "top1" in latest:
        tiles["Held-out top-1"] = f"{latest['top1']:.2%}"
    for kind in ("box", "mask"):
        if f"{kind}_map" in latest:
            tiles[f"Held-out {kind} mAP"] = f"{latest[f'{kind}_map']:.1%}"
    if "train_loss" in latest:
        tiles["Training loss"] = number(latest["train_loss"])
    tiles["Time"] = str(timedelta(seconds=round(state.seconds)))
    if manifest.verdict:
        tiles["Diagnosis at the start"] = humanise(manifest.verdict)
    return tiles
