"""Whole scripts in processes of their own."""

import json
import os
import signal
import subprocess
import sys
from pathlib import Path

import pytest

import skipscope

SCRIPTS = Path(__file__).with_name("scripts")
PLAIN = SCRIPTS / "plain.py"
TORCHRUN = ["-m", "torch.distributed.run", "--nproc-per-node=2", "--rdzv-backend=c10d"]
TORCHRUN += ["--local-addr=127.0.0.1", "--rdzv-endpoint=127.0.0.1:0"]


LOOP = """
def train(steps):
    import torch
    model = torch.nn.Linear(8, 2)
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    for _ in range(steps):
        inputs = torch.randn(32, 8)
        torch.nn.functional.cross_entropy(model(inputs), (inputs[:, 0] > 0).long()).backward()
        optimizer.step()  # the gradients are never cleared
"""


def python(*arguments, cwd=None):
    command = [sys.executable, *map(str, arguments)]
    return subprocess.run(command, cwd=cwd, capture_output=True, text=True, timeout=300)


def watch(*arguments, cwd=None):
    return python("-m", "skipscope", "watch", *arguments, cwd=cwd)


def write(folder, files):
    for name, text in files.items():
        (folder / name).parent.mkdir(exist_ok=True)
        (folder / name).write_text(text)


def test_a_script_keeps_its_arguments_its_output_and_its_exit_status():
    arguments = os.path.relpath(PLAIN), "--steps", 45, "--then", "exit"
    alone, watched = python(*arguments), watch("--check", *arguments)
    assert watched.stdout == alone.stdout and "'45', '--then', 'exit'] False" in alone.stdout
    assert watched.returncode == alone.returncode == 7
    assert "HEALTHY  model, 45 steps" in watched.stderr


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


MODULE = """
import atexit, logging.config, multiprocessing, os, random, sys
import jinja2, shellingham  # skipscope needs one before the script starts, and the other for the page
from .loop import train

def describe():
    print(__name__, __spec__.name, __package__, __file__, sys.argv, sys.path[0], flush=True)

if __name__ == "__main__":
    describe()
    print("torch" in sys.modules, sys.excepthook is sys.__excepthook__, sorted(globals()), flush=True)
    child = multiprocessing.get_context("spawn").Process(target=describe)
    child.start(), child.join()
    random.seed(0)
    os.chdir("job")
    import rich.console, torch
    sys.path.insert(0, os.path.abspath("../lib"))
    import statistics, typer
    handlers = {"file": {"class": "logging.FileHandler", "filename": "log.txt", "mode": "w"}}
    logging.config.dictConfig({"version": 1, "handlers": handlers, "root": {"handlers": ["file"]}})
    logging.disable(logging.WARNING)
    sys.stderr = open("errors.txt", "w")
    os.dup2(sys.stderr.fileno(), 2)
    train(40)
    import PIL, tensorboard, google
    modules = shellingham, jinja2, statistics, typer, PIL, tensorboard, google
    print([each.OWN for each in modules], random.random())
    sys.stdout.close(), sys.stderr.close()
    sys.stdout = open("late.txt", "w")
    atexit.register(print, "at exit")
"""


def test_a_module_runs_as_under_python_with_its_own_files_logs_and_streams(tmp_path):
    shadows = ["shellingham", "jinja2", "lib/statistics", "typer", "PIL/__init__", "tensorboard", "google"]
    write(tmp_path, {f"{name}.py": "OWN = __name__" for name in shadows})
    write(tmp_path, {"cython.py": "print('SciPy tries this name')", "out/watch.html": "earlier"})
    write(tmp_path, {"pkg/train.py": MODULE, "pkg/loop.py": LOOP, "job/.keep": ""})
    arguments = "-m", "pkg.train", "--steps", "-m"
    alone = python(*arguments, cwd=tmp_path)
    watched = watch("--out", "out", *arguments, cwd=tmp_path)
    assert watched.returncode == alone.returncode == 0, watched.stderr
    assert watched.stdout == alone.stdout and "__mp_main__ pkg.train" in alone.stdout
    assert "skipscope: Step 3, stale_gradients" in watched.stderr and "FAILING" in watched.stderr
    assert "The training goes on" not in watched.stderr
    logs = {each.name: each.read_text() for each in (tmp_path / "job").glob("*.txt")}
    assert logs == {"log.txt": "", "errors.txt": "", "late.txt": "at exit\n"}
    assert (tmp_path / "out/watch-1.html").read_text() == "earlier"
    assert "zero_grad" in (tmp_path / "out/watch.html").read_text()


def test_check_holds_after_os_exit_but_not_in_forked_children():
    result = watch("--check", PLAIN, "--never-clear", "--steps", 10, "--then", "os-exit")
    assert result.returncode == 1 and result.stderr.count("FAILING") == 1
    assert result.stdout.endswith("child 0\nchild 0\n")


STUBBORN = """
import atexit
atexit.register(print, "at exit")
log = open("log.txt", "w")
while True:
    try:
        train(100)
    except:
        log.write("caught")
"""


def test_steps_holds_though_the_script_catches_the_stop(tmp_path):
    write(tmp_path, {"train.py": LOOP + STUBBORN})
    result = watch("--steps", 10, "--check", "--json", "train.py", cwd=tmp_path)
    assert result.returncode == 1 and [each["steps"] for each in json.loads(result.stdout)["models"]] == [10]
    assert "at exit" in result.stderr and (tmp_path / "log.txt").read_text() == "caught"


WAITING = """
import sys, threading
sys.modules["skipscope.cli.exits"].GRACE_SECONDS = 0.1
threading.Thread(target=threading.Event().wait).start()
try:
    train(100)
finally:
    sys.exit(5)
"""


def test_a_stopped_script_neither_sets_the_status_nor_waits_for_its_threads(tmp_path):
    write(tmp_path, {"train.py": LOOP + WAITING})
    result = watch("--steps", 10, "train.py", cwd=tmp_path)
    assert result.returncode == 0 and "model, 10 steps" in result.stderr


TERMINATED = """
import multiprocessing, os, signal, time
train(10)
child = multiprocessing.get_context("fork").Process(target=time.sleep, args=(60,))
child.start(), child.terminate(), child.join()
print(child.exitcode, signal.getsignal(signal.SIGTERM) is signal.SIG_DFL, flush=True)
earlier = signal.signal(signal.SIGTERM, lambda *args: print(callable(earlier) and earlier(*args), flush=True))
signal.raise_signal(signal.SIGTERM)
signal.signal(signal.SIGTERM, earlier)
print('"running": true' in open("out/watch.json").read(), flush=True)
os.kill(os.getpid(), signal.SIGTERM)
time.sleep(60)
"""


def test_sigterm_ends_the_page_and_the_process_but_leaves_the_scripts_handler_alone(tmp_path):
    write(tmp_path, {"train.py": LOOP + TERMINATED})
    result = watch("--out", "out", "train.py", cwd=tmp_path)
    assert result.returncode == -signal.SIGTERM and result.stdout.split() == ["-15", "True", "False", "True"]
    report = skipscope.load_report(tmp_path / "out/watch.json")
    assert not report.running and report.models[0].steps == 10 and not report.checked


def test_a_missing_module_is_an_error():
    result = watch("-m", "no_such.train")
    assert result.returncode == 2 and "There is no module no_such.train" in result.stderr


@pytest.mark.parametrize("text, words", [(None, "no file"), ("print(1)", "never imported torch")])
def test_a_script_with_nothing_to_watch_is_an_error(tmp_path, text, words):
    if text:
        (tmp_path / "train.py").write_text(text)
    result = watch("--check", tmp_path / "train.py")
    assert result.returncode == 2 and words in result.stderr


def framework_results(folder, code, layer):
    """Those of each process, once they have shown a healthy run and a broken one's fault."""
    assert (folder / "watch.html").exists()
    processes = [json.loads(file.read_text()) for file in folder.glob("results*")]
    for results in processes:
        sound, broken = results["sound"], results["broken"]
        assert (sound["verdict"], sound["findings"], sound["unchecked"]) == ("healthy", [], []), folder.name
        assert layer in {each["layer"] for each in sound["models"][0]["samples"]}
        assert broken["findings"][0]["code"] == code and broken["models"][0]["steps"] == 40, folder.name
    return processes


def test_a_frameworks_run_is_unchanged_and_its_fault_is_named(tmp_path):
    """They share a process, since their imports cost more than their runs."""
    faults = {
        "lightning": ("loss_mismatch", "encoder.2"),
        "fabric": ("loss_mismatch", "2"),
        "trainer": ("lr_too_high", "transformer.ln_f"),
    }
    result = python(SCRIPTS / "frameworks.py", tmp_path, *faults)
    assert result.returncode == 0, result.stderr
    for name, fault in faults.items():
        assert len(framework_results(tmp_path / name, *fault)) == 1


def test_a_run_in_two_processes_is_unchanged_and_its_fault_is_named(tmp_path, monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    result = python(*TORCHRUN, SCRIPTS / "frameworks.py", tmp_path, "processes")
    assert result.returncode == 0, result.stderr
    processes = framework_results(tmp_path / "processes", "loss_broadcast", "2")
    # The collective in the model's hook is not run again.
    assert [each["gathers"]["verdict"] for each in processes] == ["healthy"] * 2
