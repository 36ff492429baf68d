"""Whole scripts in processes of their own."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

import skipscope

SCRIPTS = Path(__file__).with_name("scripts")
PLAIN = SCRIPTS / "plain.py"
TORCHRUN = ["-m", "torch.distributed.run", "--nproc-per-node=2", "--rdzv-backend=c10d"]
TORCHRUN += ["--local-addr=127.0.0.1", "--rdzv-endpoint=127.0.0.1:0"]


def python(*arguments):
    return subprocess.run([sys.executable, *map(str, arguments)], capture_output=True, text=True, timeout=300)


def watch(*arguments):
    return python("-m", "skipscope", "watch", *arguments)


def test_a_script_keeps_its_arguments_its_output_and_its_exit_status():
    arguments = os.path.relpath(PLAIN), "--steps", 45, "--then", "exit"
    alone, watched = python(*arguments), watch("--check", *arguments)
    assert watched.stdout == alone.stdout and "'45', '--then', 'exit'] False" in alone.stdout
    assert watched.returncode == alone.returncode == 7
    assert "HEALTHY  Sequential, 45 steps" in watched.stderr


def test_check_stops_a_broken_script_early_and_fails():
    result = watch("--steps", 20, "--check", "--json", PLAIN, "--never-clear", "--steps", 10**6)
    report = json.loads(result.stdout)
    assert result.returncode == 1 and report["models"][0]["steps"] == 20
    assert [(each["code"], each["step"]) for each in report["findings"]] == [("stale_gradients", 3)]


def test_a_scripts_error_is_printed_as_python_prints_it():
    result = watch("--json", PLAIN, "--then", "raise")
    assert result.returncode == 1 and json.loads(result.stdout)["verdict"] == "healthy"
    assert f'most recent call last):\n  File "{PLAIN}"' in result.stderr and "__main__" in result.stderr


def test_the_page_survives_a_kill(tmp_path):
    assert watch("--out", tmp_path, PLAIN, "--never-clear", "--then", "kill").returncode == -9
    report = skipscope.load_report(tmp_path / "watch.json")
    assert report.running and report.findings[0].code == "stale_gradients"
    assert "zero_grad" in (tmp_path / "watch.html").read_text()


@pytest.mark.parametrize("text, words", [(None, "no file"), ("print(1)", "never imported torch")])
def test_a_script_with_nothing_to_watch_is_an_error(tmp_path, text, words):
    if text:
        (tmp_path / "train.py").write_text(text)
    result = watch("--check", tmp_path / "train.py")
    assert result.returncode == 2 and words in result.stderr


@pytest.mark.parametrize(
    "name, code, layer",
    [
        ("lightning", "loss_mismatch", "encoder.2"),
        ("trainer", "lr_too_high", "transformer.ln_f"),
        ("processes", "loss_broadcast", "2"),
    ],
)
def test_a_frameworks_run_is_unchanged_and_its_fault_is_named(tmp_path, monkeypatch, name, code, layer):
    launcher = TORCHRUN if name == "processes" else []
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    result = python(*launcher, SCRIPTS / "frameworks.py", name, tmp_path)
    assert result.returncode == 0, result.stderr
    files = list(tmp_path.glob("results*"))
    assert len(files) == (2 if launcher else 1) and (tmp_path / "watch.html").exists()
    for results in (json.loads(file.read_text()) for file in files):
        sound, broken = results["sound"], results["broken"]
        assert (sound["verdict"], sound["findings"], sound["unchecked"]) == ("healthy", [], [])
        assert layer in {each["layer"] for each in sound["models"][0]["samples"]}
        assert broken["findings"][0]["code"] == code and broken["models"][0]["steps"] == 40
        if launcher:  # a model that talks to the other process is not run on the side
            assert results["gathers"]["verdict"] is None
            assert "other processes" in results["gathers"]["unchecked"][0]
