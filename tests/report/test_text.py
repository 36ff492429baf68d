import math
from dataclasses import replace

import pytest
from hypothesis import given
from hypothesis import strategies as st

from skipscope import SkipscopeError
from skipscope.report.curves import ANGLE, SCALE, Network, stage_ends
from skipscope.report.format import degrees, magnitude
from skipscope.report.sparkline import BARS, sparkline
from skipscope.report.text import summary
from skipscope.results import Comparison, Profile
from tests.report import made_up
from tests.report.made_up import diagnosis, finding, row


@pytest.mark.parametrize("depth", [1, 1000])
def test_every_result_fits_one_screen(depth):
    for result in made_up.every_kind(depth).values():
        lines = str(result).splitlines()
        assert len(lines) < 24
        assert max(map(len, lines)) <= 80
        assert repr(result) == str(result)


def test_verdict_comes_first_and_angles_are_in_degrees():
    text = str(diagnosis(10))
    assert text.startswith("FAILING  net: 32 rows, 8 inputs, loss 2.30")
    assert "Fix: skipscope.repair" in text
    assert "^ blocks.1.add" in text
    assert next(line for line in text.splitlines() if line.startswith("angle")).split()[-2:] == ["43.0°"] * 2


def test_what_does_not_fit_is_counted_and_shown_in_full():
    crowded = diagnosis(
        30, findings=[finding(f"blocks.{i}.add") for i in range(20)], notes=map(str, range(9))
    )
    text = str(crowded)
    assert len(text.splitlines()) < 24
    assert f"{20 - text.count('Fix:')} findings" in text
    assert "note     0" in text
    assert crowded.summary(full=True).count("Fix:") == 20


@pytest.mark.parametrize("width", [40, 45, 60, 200])
def test_no_line_is_wider_than_the_terminal(width):
    long_name = diagnosis(model="some/long/path/" * 9 + "net.py:make")
    for result in [*made_up.every_kind(40).values(), long_name, Comparison(diagnoses=(long_name,))]:
        assert max(map(len, summary(result, width=width).plain.splitlines())) <= width


def test_a_comparison_shows_leading_faults_and_the_rest_in_full():
    both = Comparison(
        diagnoses=(diagnosis(findings=[finding("stem"), finding("head")]), diagnosis(model="b"))
    )
    assert str(both).count("indistinguishable") == 2
    assert both.summary(full=True).count("Fix:") == 3


def test_a_repair_gives_each_reason_once():
    repair = made_up.repair(50)
    assert "- 50 parameters, blocks.0.weight to blocks.49.weight: Scaled" in str(repair)
    varied = tuple(replace(change, action=f"scaled by {i}") for i, change in enumerate(repair.changes))
    text = str(replace(repair, changes=varied))
    assert text.startswith("FAILING → HEALTHY  net: 50 parameters changed")
    assert (text.count("It grew."), text.count("scaled by"), text.count("and 48 more")) == (1, 2, 1)


def test_names_are_neither_markup_nor_control_codes():
    name = "[red]\x1b[2J"
    text = str(diagnosis(model=name, findings=[finding(name)]))
    assert "\x1b" not in text
    assert text.count(r"[red]\x1b[2J") == 2


def test_overflow_is_named_and_not_a_table_of_nan():
    text = str(made_up.overflowed())
    assert "NaN" not in text
    assert "overflow" in text
    assert "1.0e400" in text
    assert "1 of 2 seeds fail (95% interval 9% to 91%): overflow in 1." in text


def test_branch_rows_make_no_saw():
    heights = [BARS.index(bar) for bar in sparkline(Network.of(diagnosis(20)), ANGLE, 60)]
    assert heights == sorted(heights, reverse=True)
    assert heights[0] > heights[-1]


def test_a_steady_scale_looks_steady():
    rows = tuple(row(str(i), rms=1 + 0.1 * (i % 2), op="linear") for i in range(30))
    assert len(set(sparkline(Network.of(Profile(layers=rows)), SCALE, 40))) == 1


def test_a_plain_stack_is_drawn_through_its_activations():
    rows = [row(f"{op}{i}", op=op) for i in range(5) for op in ("conv2d", "batch_norm", "relu")]
    assert [rows[i].op for i in stage_ends(rows)] == ["relu"] * 5


def test_a_skip_over_the_whole_network_hides_nothing():
    inside = [replace(each, trunk=False) for each in made_up.residual_rows(30)]
    rows = [*inside, row("out", op="add")]
    assert [rows[i].op for i in stage_ends(rows)] == ["add"] * 31


def test_rows_are_found_by_name():
    result = diagnosis()
    assert result["blocks.1.act"] is result.measured["blocks.1.act"] is result.measured.layers[5]
    assert result[-1].name == "head"
    assert "head" in result and "tail" not in result
    with pytest.raises(KeyError, match=r"nearest names are 'blocks\.1\.act'") as error:
        result["block.1.act"]
    assert isinstance(error.value, SkipscopeError)


@pytest.mark.parametrize(
    ("radians", "text"),
    [(math.pi / 2, "90.0°"), (math.radians(0.2), "0.2°"), (1e-6, "5.7e-5°"), (0.0, "0°"), (math.nan, "NaN")],
)
def test_degrees(radians, text):
    assert degrees(radians) == text


@given(st.floats(min_value=-280, max_value=280))
def test_numbers_are_short_and_right(power):
    text = magnitude(power)
    assert len(text) <= 8
    assert float(text) == pytest.approx(10**power, rel=0.05, abs=0)


def test_magnitudes_past_a_float():
    assert [magnitude(power) for power in (400.30103, -400.5, 500.9999)] == [
        "2.0e400",
        "3.2e-401",
        "1.0e501",
    ]
