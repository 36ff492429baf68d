import json
import math
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from skipscope import Fix, InputError, Location, OutputError, load_report
from skipscope.results import Profile
from tests.report import made_up

SAMPLES = Path(__file__).parents[1] / "samples"


@pytest.mark.parametrize("kind", ["measured", "predicted", "diagnosis", "repair", "trial"])
def test_results_load_back_equal(kind, tmp_path):
    result = made_up.every_kind()[kind]
    result.save(tmp_path / "new" / "report.JSON")
    assert load_report(tmp_path / "new" / "report.JSON") == result


@given(value=st.floats() | st.sampled_from([math.nan, math.inf, -math.inf]), name=st.text() | st.just("NaN"))
def test_any_number_and_name_survive_in_strict_json(value, name, tmp_path_factory):
    path = tmp_path_factory.mktemp("json") / "report.json"
    Profile(layers=(made_up.row(name, rms=value, dead=value),)).save(path)
    json.loads(path.read_text(), parse_constant=pytest.fail)
    loaded = load_report(path).layers[0]
    assert (loaded.name, repr(loaded.rms), repr(loaded.dead)) == (name, repr(value), repr(value))


def test_numpy_numbers_are_stored():
    profile = Profile(layers=(made_up.row("a", rms=np.float32("inf"), shape=(np.int64(3),)),))
    stored = json.loads(profile.to_json())["layers"][0]
    assert (stored["rms"], stored["shape"]) == ("Infinity", [3])


def is_part(stored, written):
    """Whether all that was stored is written again. A later release may add fields."""
    if isinstance(stored, dict):
        return all(name in written and is_part(each, written[name]) for name, each in stored.items())
    if isinstance(stored, list):
        return len(stored) == len(written) and all(map(is_part, stored, written))
    return stored == written


def test_a_finding_that_was_stored_without_a_line_has_none_and_gets_its_subject():
    finding = load_report(SAMPLES / "report-v1-trial.json").findings[0]
    assert (finding.code, finding.subject, finding.location, finding.fixes) == (
        "lr_too_high",
        "optimiser",
        None,
        (),
    )


def test_a_stored_line_and_its_fixes_load():
    (finding,) = load_report(SAMPLES / "report-v1-location.json").findings
    assert finding.location == Location(
        file="train.py", line=12, text="optimizer = SGD(model.parameters(), 30)"
    )
    assert finding.fixes == (Fix(kind="lr", value=0.03, loss_before=2.3, loss_after=0.4, group_lrs=(0.03,)),)


def test_a_stored_trial_loads_and_is_written_back_unchanged():
    path = SAMPLES / "report-v1-trial.json"
    result = load_report(path)
    assert math.isnan(result.trial.losses[-1]) and math.isnan(result.trial.angles["stem"][1])
    assert result.remedy_trials[0].losses[-1] == math.inf
    assert result.remedy_trials[1] == made_up.trial(1, lr=0.03)
    assert is_part(json.loads(path.read_text()), json.loads(result.to_json()))


def test_stored_advice_on_the_rate_loads_and_is_written_back_unchanged():
    path = SAMPLES / "report-v1-learning-rate.json"
    result = load_report(path)
    assert result.low <= result.lr <= result.high and result.schedule(result.warmup) == 1
    assert is_part(json.loads(path.read_text()), json.loads(result.to_json()))


def test_a_stored_watch_loads_and_is_written_back_unchanged():
    path = SAMPLES / "report-v1-watch.json"
    result = load_report(path)
    assert [each.step for each in result.findings] == [3] and result.models[0].samples[0].angle > 0
    assert is_part(json.loads(path.read_text()), json.loads(result.to_json()))
    assert "stale_gradients" in result.summary() and result.to_html() and result.plot().axes


def test_version_1_still_loads():
    profile, diagnosis, comparison, repair = (
        load_report(SAMPLES / f"report-v1-{kind}.json")
        for kind in ("profile", "diagnosis", "comparison", "repair")
    )
    assert (diagnosis.trial, diagnosis.checked, repair.lr) == (None, (), None)
    assert "No fault was found" in str(repair.after)
    assert profile["stem"].finite_angle == pytest.approx(1.35)
    assert (diagnosis.verdict, diagnosis["b"].rms, diagnosis.seed_risk.causes) == (
        "failing",
        math.inf,
        {"overflow": 1},
    )
    assert math.isnan(diagnosis["b"].angle)
    assert [each.measured.model for each in comparison.diagnoses] == ["net", "hot"]
    assert (repair.after.verdict, repair.changes[0].parameter) == ("healthy", "blocks.0.weight")


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda text: text[:100], "cut short"),
        (lambda text: "", "not JSON"),
        (lambda text: "[1]", "no skipscope report"),
        (lambda text: text.replace('"version": 1', '"version": 2'), "version 2.*Upgrade"),
        (lambda text: text.replace('"verdict": "failing"', '"verdict": "ill"'), "damaged at verdict"),
        (lambda text: text.replace('"angle": 1.5,', "", 1), r"damaged at measured\.layers\.0\.angle"),
        (lambda text: text.replace('"layers": [', '"layers": [], "other": [', 1), "damaged at measured"),
    ],
)
def test_a_damaged_report_names_the_damage(damage, message, tmp_path):
    path = tmp_path / "report.json"
    path.write_text(damage(made_up.diagnosis().to_json()))
    with pytest.raises(InputError, match=message):
        load_report(path)


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_json_redirected_by_powershell_loads(encoding, tmp_path):
    (tmp_path / "report.json").write_text(made_up.diagnosis().to_json(), encoding=encoding)
    assert load_report(tmp_path / "report.json") == made_up.diagnosis()


def test_bad_paths(tmp_path):
    (tmp_path / "file").touch()
    with pytest.raises(InputError, match="Cannot read"):
        load_report(tmp_path / "missing.json")
    with pytest.raises(InputError, match=r"End it in \.html"):
        made_up.diagnosis().save(tmp_path / "report.docx")
    with pytest.raises(OutputError, match="Cannot write"):
        made_up.diagnosis().save(tmp_path / "file" / "report.json")
    assert [path.name for path in tmp_path.iterdir()] == ["file"]


def test_a_path_may_start_at_the_home_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for name in ("HOME", "USERPROFILE"):
        monkeypatch.setenv(name, str(tmp_path))
    made_up.diagnosis().save("~/report.json")
    assert [path.name for path in tmp_path.iterdir()] == ["report.json"]
    assert load_report("~/report.json").verdict == made_up.diagnosis().verdict


def test_a_watched_model_that_was_stored_without_a_verdict_gets_its_own():
    report = load_report(SAMPLES / "report-v1-watch.json")
    assert report.verdict and [each.verdict for each in report.models] == [report.verdict]
