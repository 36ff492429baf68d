import base64
import math
from dataclasses import fields, replace
from html.parser import HTMLParser
from xml.etree import ElementTree

import matplotlib
import numpy as np
import pytest
from PIL import Image

from skipscope import Change, Layer
from skipscope.report import plots, style, table
from skipscope.report.curves import Network
from skipscope.results import Comparison, Diagnosis, Profile, Repair
from tests.report import made_up
from tests.report.made_up import diagnosis, finding, row


class Page(HTMLParser):
    def __init__(self, html):
        super().__init__()
        self.tags, self.attributes, self.text = [], [], ""
        self.feed(html)

    def handle_starttag(self, tag, attributes):
        self.tags.append(tag)
        self.attributes += attributes

    def handle_data(self, data):
        if self.tags[-1:] not in (["style"], ["title"]):
            self.text += data

    def values(self, *names):
        return [value for name, value in self.attributes if name in names]

    def figures(self):
        return [ElementTree.fromstring(base64.b64decode(src.split(",")[1])) for src in self.values("src")]


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("kind", made_up.every_kind())
def test_a_page_stands_alone_and_its_links_lead_somewhere(kind):
    settings = matplotlib.rcParams.copy()
    page = Page(made_up.every_kind()[kind].to_html())
    assert all(source.startswith("data:") for source in page.values("src"))
    assert {link.removeprefix("#") for link in page.values("href")} <= set(page.values("id"))
    assert len(page.figures()) >= 3
    assert dict.items(matplotlib.rcParams) == dict.items(settings)


@pytest.mark.filterwarnings("error")
def test_a_module_named_script_stays_text():
    name = "<script>$\\x$层"
    rows = tuple(row(name + suffix, op=name, block=name) for suffix in ("", "2"))
    sick = Diagnosis(
        verdict="failing",
        findings=(finding(name, name),),
        measured=Profile(layers=rows, model=name, notes=(name,)),
        trial=made_up.trial(updates={f"{name}.weight": 0.1}, angles={name: (1.0, 1.1)}),
        checked=(name,),
        unchecked=(name,),
    )
    change = Change(parameter=name, action=name, reason=name)
    mended = Repair(before=sick, after=sick, changes=(change,), advice=(name,))
    for html in (
        sick.to_html(),
        sick._repr_html_(),
        mended.to_html(),
        Comparison(diagnoses=(sick,)).to_html(),
    ):
        page = Page(html)
        assert "<script" not in html
        assert name in page.text
        assert page.figures()
    assert name in "".join(Page(sick.to_html()).figures()[1].itertext())


def test_the_verdict_comes_first_and_rows_are_grouped_by_block():
    result = diagnosis(30)
    page = Page(result.to_html())
    assert page.text.split()[:2] == ["failing", "net"]
    assert sum(name.startswith("row-") for name in page.values("id")) == len(result.measured)
    blocks = [block for block in table.blocks(Network.of(result)) if block.name]
    assert [block.name for block in blocks] == [f"blocks.{i}" for i in range(30)]
    assert [block.name for block in blocks if block.open] == ["blocks.1"]


def test_every_optional_field_has_a_column():
    optional = {field.name for field in fields(Layer) if field.default is None}
    predicted = {"log10_rms", "log10_grad_rms", "finite_angle", "angle_low", "angle_high"}
    assert optional - predicted == set(table.FIELDS)


def test_predictions_are_marked_and_no_measurement_passes_for_one():
    sources = ["exact", "approximate", "measured", "resumed", "resumed"]
    theory = tuple(row(str(i), math.pi / 3, op="linear", source=source) for i, source in enumerate(sources))
    result = Diagnosis(
        verdict="healthy",
        findings=(),
        measured=Profile(layers=tuple(replace(each, source="measured") for each in theory)),
        predicted=Profile(layers=theory, predicted=True, unreliable_from="4"),
    )
    cells = {column.title: column.cells for column in table.columns(Network.of(result))}
    assert cells["Predicted angle"] == ["60.0°", "≈60.0°", "measured", "↻60.0°", "?60.0°"]
    assert cells["Predicted gradient"][:2] == ["?0.0100"] * 2
    axes = result.plot().axes[0]
    assert set(axes.get_legend_handles_labels()[1]) == {
        "measured",
        *(label for label, _ in plots.DASHES.values()),
    }
    dashed = [line.get_ydata() for line in axes.lines if line.is_dashed() and len(line.get_ydata())]
    assert len(dashed) == 4
    assert all(np.isnan(heights[2]) for heights in dashed)


@pytest.mark.parametrize("start", [None, "head"])
def test_the_head_of_a_page_explains_the_marks_that_it_shows(start):
    result = replace(
        diagnosis(), predicted=made_up.predicted(made_up.residual_rows(3), unreliable_from=start)
    )
    for each in (result, Comparison(diagnoses=(result, diagnosis(model="other")))):
        head = Page(each.to_html().partition("</header>")[0]).text
        assert ("predicted ?" in head) == ("marked ? is unreliable" in head) == bool(start)


def test_a_numbered_module_is_called_a_module_wherever_a_finding_points_at_it():
    measured = Profile(layers=tuple(row(str(i)) for i in range(20)))
    result = Diagnosis(verdict="failing", findings=(finding("15"),), measured=measured)
    assert "Collapse at module 15" in " ".join(Page(result.to_html()).text.split())
    assert "^ module 15" in str(result)
    assert "collapse at module 15" in result.plot().axes[0].get_legend_handles_labels()[1]


def test_the_plot_shows_the_trunk_in_degrees_under_the_band():
    result = diagnosis(20)
    axes = result.plot().axes[0]
    trunk = [1.5, *(each.angle for each in result.measured if each.trunk)]
    assert axes.lines[0].get_ydata() == pytest.approx(np.degrees(trunk))
    band = axes.collections[0].get_paths()[0].vertices[:, 1]
    assert (band.min(), band.max()) == pytest.approx(np.degrees([0.8 * trunk[-1], 1.5]))


def test_the_families_keep_their_colours():
    names = ["residual-bn-9", "mlp-100", "highway-3"]
    colours = plots.colours(Comparison(diagnoses=tuple(diagnosis(model=name) for name in names)))
    assert colours == [style.FAMILY_COLOURS[family] for family in ("residual-bn", "plain", "highway")]
    assert (
        len(set(plots.colours(Comparison(diagnoses=(diagnosis(model="mlp-1"), diagnosis(model="mlp-2"))))))
        == 2
    )


def test_the_suffix_chooses_the_format(tmp_path):
    for suffix in ("png", "pdf", "txt"):
        made_up.overflowed().save(tmp_path / f"report.{suffix}")
    assert Image.open(tmp_path / "report.png").size == (1200, 1200)
    assert (tmp_path / "report.pdf").read_bytes().startswith(b"%PDF")
    assert (tmp_path / "report.txt").read_text(encoding="utf-8").startswith("FAILING")


def test_a_deep_network_stays_small_in_a_notebook():
    view = diagnosis(1000)._repr_html_()
    assert "<html" not in view
    assert "3,002 rows" in view
    assert len(view) < 600_000
