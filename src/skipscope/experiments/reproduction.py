"""Runs an experiment, and writes its figure, its numbers and its page."""

import hashlib
from dataclasses import asdict, dataclass
from importlib import import_module, metadata
from pathlib import Path
from typing import Any, Literal

from jinja2 import ChoiceLoader, PackageLoader

from skipscope._utils.files import write_text
from skipscope._utils.progress import Progress, silent
from skipscope.data import load_data
from skipscope.errors import InputError
from skipscope.experiments import NAMES
from skipscope.experiments.harness import Harness
from skipscope.experiments.outcome import Outcome
from skipscope.loading.dataset import fingerprint
from skipscope.report.page import templates
from skipscope.report.style import save_figure
from skipscope.results.serialization import strict_json

Size = Literal["quick", "full", "paper"]
CAVEATS = {
    "quick": "This is the quick form, a check that the experiment runs. Draw no conclusion from it.",
    "full": "This run is smaller than the source's: see the method. --paper runs it at that size.",
    "paper": "",
}


@dataclass(frozen=True, kw_only=True)
class Reproduction:
    outcome: Outcome
    document: dict[str, Any]
    """The contents of the JSON file."""
    page: Path


def reproduce(
    name: str,
    out: Path,
    *,
    size: Size = "full",
    data: str | None = None,
    device: str = "auto",
    progress: Progress = silent,
    measurements: dict[str, Any] | None = None,
) -> Reproduction:
    """Finished steps are kept in `out/steps`, by setup and data set, so a rerun resumes.

    With the `measurements` of an earlier run's JSON, its figure and claims are made from those.
    """
    name = name.lower().replace("_", "-")
    if name not in NAMES:
        raise InputError(f"There is no experiment {name!r}. Choose one of {', '.join(NAMES)}.")
    experiment = import_module(f"skipscope.experiments.{name.replace('-', '_')}")
    setup = getattr(experiment, size.upper())
    default = getattr(experiment, "QUICK_DATA", "digits") if size == "quick" else experiment.DATA
    source = load_data(data or default, progress=progress)

    setting = {"experiment": name, "plan": asdict(setup), "skipscope": metadata.version("skipscope")}
    key = hashlib.sha256(strict_json([setting, fingerprint(source)]).encode()).hexdigest()[:8]
    harness = Harness(source, out / "steps" / f"{name}-{key}", progress, device, dict(measurements or {}))
    write_text(harness.folder / "setting.json", strict_json(setting))  # fails now if `out` cannot be written
    outcome = experiment.run(harness, setup)

    document = {
        "format": "skipscope-reproduction",
        "version": 1,
        **setting,
        "title": (experiment.__doc__ or name).splitlines()[0],
        "source": experiment.SOURCE,
        "size": size,
        "data": source.name,
        "notes": [*filter(None, [setup != experiment.PAPER and CAVEATS[size]]), *source.notes],
        "method": outcome.method,
        "claims": [asdict(claim) for claim in outcome.claims],
        "measurements": harness.measurements,
    }
    loaders = [PackageLoader("skipscope.report"), PackageLoader("skipscope.experiments")]
    page = templates().overlay(loader=ChoiceLoader(loaders)).get_template("reproduction.html.jinja")
    save_figure(outcome.figure, out / f"{name}.png")
    write_text(out / f"{name}.json", strict_json(document) + "\n")
    write_text(out / f"{name}.html", page.render(figure=outcome.figure, **document))
    return Reproduction(outcome=outcome, document=document, page=out / f"{name}.html")
