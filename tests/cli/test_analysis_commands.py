"""diagnose, compare, predict and models, as a user runs them."""

import json

import numpy as np
import pytest
import torch
from typer.testing import CliRunner

import skipscope
from skipscope.cli.app import build

NETS = """
from torch import nn

def stack(depth=2, width=32):
    print("building")
    hidden = [part for _ in range(depth) for part in (nn.Linear(width, width), nn.ReLU())]
    return nn.Sequential(nn.Linear(20, width), *hidden, nn.Linear(width, 3))

def one_output():
    return nn.Sequential(nn.Linear(20, 20), nn.Linear(20, 1), nn.Flatten(0))

class Rows(nn.Module):
    def __init__(self):
        super().__init__()
        self.reader, self.head = nn.LSTM(8, 16, batch_first=True), nn.Linear(16, 10)

    def forward(self, rows):
        return self.head(self.reader(rows)[0][:, -1])

def broken():
    raise RuntimeError("no such backbone")

def marked_up():
    model = nn.Sequential(nn.Linear(20, 20))
    model.add_module("<script>", nn.Linear(20, 3))
    return model
"""


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "nets.py").write_text(NETS)
    inputs = np.random.default_rng(0).normal(size=(40, 20))
    np.save("fine.npy", inputs)
    np.save("one.npy", inputs[:1])
    np.save("same.npy", inputs[[0] * 8])
    np.save("nan.npy", inputs * np.nan)
    return tmp_path


def run(line):
    return CliRunner().invoke(build(), line.split(), catch_exceptions=False)


def report(line):
    result = run(f"{line} --json")
    assert result.exit_code == 0, result.stderr
    return json.loads(result.stdout, parse_constant=pytest.fail)


def test_diagnose_prints_the_verdict_and_writes_every_file(folder):
    result = run("diagnose nets.py:stack -o depth=40 --html out/page --save out/report.json --save plot.png")
    assert result.exit_code == 0
    assert result.stdout.startswith("FAILING  nets.py:stack")
    assert "synthetic inputs" in result.stdout
    assert "synthetic inputs" in (folder / "out/page").read_text(encoding="utf-8")
    assert str(skipscope.load_report("out/report.json")) == result.stdout.rstrip()
    assert (folder / "plot.png").read_bytes().startswith(b"\x89PNG")


def test_check_fails_only_a_failing_network():
    assert run("diagnose nets.py:stack -o depth=40 --check").exit_code == 1
    assert run("diagnose mlp-2 --check").exit_code == 0
    assert run("compare mlp-2 mlp-60 -o width=8 --check").exit_code == 1


def test_real_data_is_not_called_synthetic():
    diagnosis = report("diagnose nets.py:stack --data fine.npy --batch-size 6")
    assert diagnosis["measured"]["inputs"] == 6
    assert "synthetic" not in str(diagnosis)


def test_the_seed_decides_the_result():
    assert report("diagnose mlp-3 --seed 1") == report("diagnose mlp-3 --seed 1") != report("diagnose mlp-3")


def test_the_mode_reaches_batch_norm():
    def channel_mean(mode):
        rows = report(f"diagnose residual-bn-1 {mode}")["measured"]["layers"]
        return next(row["channel_mean"] for row in rows if row["op"] == "batch_norm")

    assert channel_mean("--train") < 1e-5 < 0.1 < channel_mean("--eval")


def test_weights_are_loaded():
    weights = skipscope.create_model("mlp-2").state_dict()
    torch.save({name: 0 * value for name, value in weights.items()}, "zero.pt")
    assert report("diagnose mlp-2 --weights zero.pt")["measured"]["layers"][-1]["rms"] == 0


def test_a_typed_shape_is_kept():
    rows = report("diagnose cifar-resnet8 --input-shape 3x12x12 --batch-size 4")["measured"]["layers"]
    assert rows[0]["shape"] == [4, 16, 12, 12]


def test_the_risk_over_seeds():
    risk = report("diagnose nets.py:stack -o depth=40 --seeds 3")["seed_risk"]
    assert (risk["verdicts"], risk["failing"]) == (["failing"] * 3, 1)


def test_compare_shows_the_models_in_order_on_one_batch():
    diagnoses = report("compare mlp-3 highway-3 --data digits")["diagnoses"]
    first, second = (each["measured"] for each in diagnoses)
    assert (first["model"], second["model"]) == ("mlp-3", "highway-3")
    assert first["input_angle"] == second["input_angle"]


def test_no_predict_leaves_out_the_theory_and_nothing_else():
    whole, measured = (report(f"diagnose nets.py:stack -o depth=20 {flag}") for flag in ("", "--no-predict"))
    assert whole["predicted"]
    assert measured == whole | {"predicted": None}
    assert [each["predicted"] for each in report("compare mlp-2 mlp-3 --no-predict")["diagnoses"]] == [
        None
    ] * 2


def test_predict_without_weights_agrees_with_predict_with_them():
    real, absent = (report(f"predict mlp-10 -o width=512 {flag}") for flag in ("", "--no-weights"))
    assert real["predicted"] and absent["predicted"]
    assert [row["name"] for row in absent["layers"]] == [row["name"] for row in real["layers"]]
    assert absent["layers"][-1]["angle"] == pytest.approx(real["layers"][-1]["angle"], abs=0.01)


def test_predict_takes_a_model_of_ten_billion_weights():
    rows = report("predict mlp-10 -o width=32768 --no-weights --batch-size 4")["layers"]
    assert rows[-2]["shape"] == [4, 32768]
    assert rows[-2]["rms"] == pytest.approx(rows[0]["rms"], rel=0.1)


def test_diagnose_without_weights_judges_a_model_of_ten_billion():
    options = "-o width=32768 --no-weights --batch-size 8 --check"
    sound, collapsed = (
        run(f"diagnose {model} {options}") for model in ("mlp-3", "nets.py:stack -o depth=40")
    )
    assert (sound.exit_code, collapsed.exit_code) == (0, 1)
    assert "nets.py:stack" in collapsed.stdout
    assert "predicted" in collapsed.stdout.lower()
    assert "--optimizer" not in collapsed.stdout


@pytest.mark.parametrize(
    "flag", ["--weights w.pt", "--optimizer sgd", "--lr 0.1", "--no-predict", "--seeds 2"]
)
def test_no_weights_is_refused_with_a_flag_that_needs_them(flag):
    result = run(f"diagnose mlp-2 --no-weights {flag}")
    assert result.exit_code == 2
    assert f"{flag.split()[0]} needs weights, and --no-weights does without them" in result.stderr


def test_models_counts_as_the_paper_does():
    (entry,) = report("models cifar-resnet20")["models"]
    assert (entry["depth"], entry["parameters"]) == (20, 269_722)
    assert run("models cifar-resnet20").stdout.splitlines()[1].split()[:3] == [
        "cifar-resnet20",
        "20",
        "269,722",
    ]


def test_a_module_named_script_stays_text(folder):
    assert run("diagnose nets.py:marked_up --html report.html").exit_code == 0
    page = (folder / "report.html").read_text(encoding="utf-8")
    assert "<script" not in page
    assert "&lt;script&gt;" in page


@pytest.mark.parametrize(
    ("line", "cause", "next_step"),
    [
        ("diagnose mlp-2 --batch-size 1", "fewer than two inputs", "pass a batch"),
        ("diagnose nets.py:stack --data one.npy", "fewer than two inputs", "pass a batch"),
        ("diagnose nets.py:stack --data same.npy", "identical", "Pass different inputs"),
        ("diagnose nets.py:stack --data nan.npy", "nan.npy holds NaN", "remove such values"),
        ("diagnose nets.py:stack --input-shape 21", "(32, 21)", "shape and type it expects"),
        ("diagnose resnet5o", "Unknown model 'resnet5o'", "Did you mean resnet50"),
        ("diagnose nets.py:broken", "no such backbone", "Check the code"),
        ("diagnose mlp-2 -o widht=3", "no option 'widht'", "Did you mean width"),
        ("diagnose mlp-2 --html nets.py/report.html", "Cannot write nets.py", "Choose another"),
        ("diagnose mlp-2 --save report.docx", "report.docx", "End it in .html"),
        ("compare mlp-2 nets.py:stack --input-shape 21", "nets.py:stack: The model failed", "Check"),
        ("models vgg", "Unknown model", "vgg19"),
    ],
)
def test_bad_input_gets_its_cause_and_the_next_step(line, cause, next_step):
    result = run(line)
    assert (result.exit_code, result.stdout) == (2, "")
    assert cause in result.stderr
    assert next_step in result.stderr


def test_a_recurrence_reads_a_grey_image_row_by_row():
    assert report("diagnose nets.py:Rows --data digits")["measured"]["layers"][0]["shape"] == [32, 8, 16]


def test_one_output_takes_two_classes_and_no_labels_of_synthetic_inputs():
    np.savez("two.npz", x=np.load("fine.npy"), y=np.arange(40) % 2)
    options = "-o in_features=20 -o out_features=1"
    assert report(f"diagnose torch.nn:Linear {options} --data two.npz")["measured"]["loss"] > 0
    assert "labels" not in run("diagnose nets.py:one_output --full").stdout


@pytest.mark.parametrize(
    "words", [["mlp-3", "--data", "~nouser/x"], ["~nouser/x"], ["mlp-3", "--weights", "~nouser"]]
)
def test_a_path_under_an_unknown_user_is_a_missing_file(words):
    result = CliRunner().invoke(build(), ["diagnose", *words])
    assert result.exit_code == 2
    assert "~nouser" in result.stderr
    assert "Unexpected" not in result.stderr
