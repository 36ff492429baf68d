"""--optimizer, --lr and --steps, on diagnose and repair."""

import numpy as np
import pytest
import torch

import skipscope
from tests.cli.test_analysis_commands import folder, report, run  # noqa: F401

SMALL = "mlp-2 -o width=32 --data digits"
OWN_LOSS = """
from torch import nn

class Coder(nn.Module):
    def __init__(self):
        super().__init__()
        self.body = nn.Sequential(nn.Linear(20, 32), nn.Tanh(), nn.Linear(32, 20))

    def forward(self, x):
        decoded = self.body(x)
        return {"decoded": decoded, "loss": (decoded - x).square().mean()}
"""


def test_without_the_flags_there_is_no_trial_and_the_report_names_them():
    diagnosis = report(f"diagnose {SMALL}")
    assert diagnosis["trial"] is None
    assert "--optimizer" in diagnosis["unchecked"][0]
    assert "=" not in str(diagnosis["unchecked"])


@pytest.mark.parametrize(
    ("flags", "optimizer", "lr"),
    [("--optimizer SGD", "sgd", 0.05), ("--optimizer adam", "adam", 0.003), ("--lr 0.01", "adamw", 0.01)],
)
def test_one_flag_takes_a_default_for_the_other(flags, optimizer, lr):
    diagnosis = report(f"diagnose {SMALL} {flags}")
    assert (diagnosis["verdict"], max(diagnosis["trial"]["lr"])) == ("healthy", lr)
    assert f"uses {optimizer} at" in diagnosis["notes"][0]


def test_the_trial_is_no_longer_than_the_run_and_starts_from_the_usual_batch():
    diagnosis = report(f"diagnose {SMALL} --steps 5")
    assert len(diagnosis["trial"]["losses"]) == 5
    assert diagnosis["measured"]["layers"] == report(f"diagnose {SMALL}")["measured"]["layers"]


def test_the_advised_flag_works():
    result = run(f"diagnose {SMALL} --lr 3 --check --save report.json")
    assert result.exit_code == 1
    assert len(result.stdout.splitlines()) < 24
    first = skipscope.load_report("report.json").findings[0]
    assert first.code == "lr_too_high"
    assert (
        report(f"diagnose {SMALL} {first.remedy.removeprefix('Pass ').split('. ')[0]}")["verdict"]
        == "healthy"
    )


def test_repair_advises_a_rate_and_writes_the_weights_that_train_at_it(tmp_path):
    result = report(f"repair {SMALL} --lr 3 --out weights.safetensors")
    assert not result["changes"]
    assert f"Pass --lr {max(result['lr']):g}." in result["advice"][-1]
    assert (tmp_path / "weights.safetensors").exists()


def test_loaded_weights_are_tried_in_training_mode():
    torch.save(skipscope.create_model("residual-bn-1").state_dict(), "start.pt")
    rows = report("diagnose residual-bn-1 --weights start.pt --data digits --steps 2")["measured"]["layers"]
    assert next(row["channel_mean"] for row in rows if row["op"] == "batch_norm") < 1e-5


def test_a_model_that_returns_its_loss_needs_no_labels(tmp_path):
    (tmp_path / "coder.py").write_text(OWN_LOSS)
    losses = report("diagnose coder.py:Coder --data fine.npy --optimizer adam")["trial"]["losses"]
    assert losses[-1] < losses[0]


@pytest.mark.parametrize(
    ("line", "cause", "next_step"),
    [
        ("diagnose mlp-2 --lr 0.1", "needs real data", "--data"),
        ("repair mlp-2 --optimizer sgd --dry-run", "needs real data", "--data"),
        ("diagnose nets.py:stack --data fine.npy --lr 0.1", "no labels", "a class for each input"),
        ("diagnose nets.py:stack --data five.npz --lr 0.1", "5 classes, and 3 outputs", "Leave out"),
        ("diagnose torch.nn:Tanh --data five.npz --lr 0.1", "no trainable parameters", "Unfreeze"),
        ("diagnose mlp-2 --optimizer lion", "cannot be 'lion'", "'adam'"),
        ("diagnose mlp-2 --lr 0", "lr cannot be 0", "greater than 0"),
        ("diagnose mlp-2 --lr nan", "lr cannot be nan", "finite"),
    ],
)
def test_a_trial_that_cannot_run_gets_its_cause_and_the_next_step(line, cause, next_step):
    np.savez("five.npz", x=np.load("fine.npy"), y=np.arange(40) % 5)
    result = run(line)
    assert (result.exit_code, result.stdout) == (2, "")
    assert cause in result.stderr
    assert next_step in result.stderr


def test_find_lr_advises_a_flag_that_passes_the_trial(folder):  # noqa: F811
    found = report(f"find-lr {SMALL} --optimizer muon --steps 300 --save lr.png")
    assert (found["kind"], found["warmup"], found["lr"]) == ("learning_rate", 60, max(found["group_lrs"]))
    assert report(f"diagnose {SMALL} --optimizer muon --lr {found['lr']}")["verdict"] == "healthy"
    assert (folder / "lr.png").read_bytes().startswith(b"\x89PNG")


def test_find_lr_fails_the_check_where_no_rate_learns():
    result = run("find-lr mlp-30 -o width=32 -o weight_var=0.3 --data digits --check")
    assert result.exit_code == 1 and "none advised" in result.stdout and "repair" in result.stdout


def test_find_lr_needs_data():
    result = run("find-lr mlp-2")
    assert result.exit_code == 2 and "--data" in result.stderr and "Leave out" not in result.stderr
