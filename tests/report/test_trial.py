"""How a trial, the coverage and findings about the set-up are shown."""

import math
from dataclasses import replace

import pytest

from skipscope import Location
from skipscope.report import plots, table, trial_plots
from skipscope.report.curves import Network
from skipscope.report.format import share
from skipscope.report.phrases import trial_outcome
from skipscope.results import Repair
from tests.report.made_up import diverged, finding, trial, tried
from tests.report.test_drawing import Page


def words(result, start):
    return next(line for line in str(result).splitlines() if line.strip().startswith(start)).split()


def test_the_summary_shows_the_loss_the_updates_and_the_angles():
    result = tried()
    assert [word for word in words(result, "trial") if word.isascii()] == [
        "trial",
        "rate",
        "0.001",
        "2.30",
        "0.500",
        "2.25",
    ]
    assert words(result, "update")[1::2] == ["2%", "30%"]  # and not the biases' 100%
    assert words(result, "after")[-1] == "80.2°"
    assert words(diverged(), "trial")[-2] == "NaN"
    assert str(diverged()).count("\ntried") == 2


def test_a_healthy_report_says_what_was_checked_and_what_was_not():
    for text in (str(tried()), Page(tried()._repr_html_()).text, diverged().summary(full=True)):
        assert "the loss and 4 steps of training." in " ".join(text.split())
        assert "The training loop itself was not seen." in text


def test_the_remedies_give_way_to_a_long_finding():
    long = replace(finding(), message="blocks.1.add " + "word " * 90)
    text = str(replace(diverged(), findings=(long, finding()), notes=("A note.",)))
    assert len(text.splitlines()) < 24
    assert "\ntrial" in text and "\ntried" not in text


def test_a_finding_about_the_set_up_points_at_no_layer():
    result = diverged()
    assert "head" not in str(result)
    assert not table.severities(Network.of(result))
    assert not Page(result.to_html()).values("href")
    assert not any("head" in label for label in result.plot().axes[0].get_legend_handles_labels()[1])
    assert "^ stem" in str(replace(result, findings=(*result.findings, finding("stem"))))


def test_the_line_is_quoted_as_text():
    location = Location(file="/work/<b>net.py", line=31, text="x = '<script>' \x1b[2J [red]")
    result = replace(diverged(), findings=(replace(finding("stem"), location=location),))
    assert r"/work/<b>net.py:31    x = '<script>' \x1b[2J [red]" in str(result)
    assert "&lt;b&gt;net.py:31" in result.to_html() and "&lt;script&gt;" in result.to_html()


def test_a_repair_gives_the_rate_and_each_remedy_once():
    advice = ("lr_too_high: Lower it.",)
    result = Repair(
        before=diverged(), after=diverged(), changes=(), applied=False, advice=advice, lr=(0.03, 0.03)
    )
    assert "train at a rate of 0.03" in str(result).splitlines()[0]
    assert (str(result).count("Lower it."), str(result).count("\ntrial")) == (1, 1)
    assert "Unchanged" in result.to_html() and "Before" not in result.to_html() and result.plot().axes


def test_a_run_that_diverges_does_not_flatten_its_remedy():
    axes = plots.trial_panel(diverged(), trial_plots.LOSS).axes[0]
    assert axes.get_yscale() == "log" and axes.get_ylim()[1] < 1e4
    assert axes.get_legend_handles_labels()[1] == [
        "rate 30: NaN at step 3",
        "tried: new weights: inf at step 2",
        "tried: rate 0.03",
        "constant guess",
    ]


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("losses", [(math.nan,), (0.0, 0.0), (-1.0, -3.0, -1e30)])
def test_any_losses_can_be_shown(losses, tmp_path):
    updates = {"a.weight": 0.0, "b.weight": math.nan, "scale": math.inf}
    result = replace(
        tried(), trial=trial(losses=losses, verdict=None, constant_losses=(), updates=updates, angles={})
    )
    assert "\ntrial" in str(result)
    result.save(tmp_path / "plot.svg")


def test_the_outcome_tells_of_a_peak_that_the_ends_would_hide():
    assert "to 2.30 after a peak of 1.0e5, against 2.25" in trial_outcome(trial(losses=(2.5, 1e5, 2.3)))
    assert "peak" not in trial_outcome(trial())


def test_shares():
    assert [share(each) for each in (0, 2e-7, 3e-4, 0.0999, 2.5, 120)] == [
        "0",
        "2.0e-5%",
        "0.03%",
        "10%",
        "250%",
        "120×",
    ]
