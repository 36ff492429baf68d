"""What every command shares: start-up, options, progress, and the ways a run can end."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import typer
from typer.testing import CliRunner

from skipscope import InputError, OutputError
from skipscope.cli import options
from skipscope.cli.app import COMMANDS, build
from skipscope.cli.console import progress_bar, progress_log, say_json
from skipscope.cli.outputs import check_writable, print_and_save
from tests.report import made_up


def run(body, *before, **settings):
    app = build()
    app.command("try")(body)
    return CliRunner().invoke(app, [*before, "try"], **settings)


def test_help_imports_nothing_heavy():
    script = """
import sys
from skipscope.cli.app import COMMANDS, build
for words in [[], *([name] for name in COMMANDS)]:
    build()([*words, "--help"], prog_name="skipscope", standalone_mode=False)
sys.exit(" ".join({"torch", "numpy", "matplotlib", "sklearn"} & set(sys.modules)) or 0)
"""
    done = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert (done.returncode, done.stderr) == (0, "")
    assert all(f"Usage: skipscope {name}" in done.stdout for name in COMMANDS)


def test_runs_as_a_module():
    done = subprocess.run([sys.executable, "-m", "skipscope", "--version"], capture_output=True, text=True)
    assert done.stdout.startswith("skipscope 0.")


def test_bad_input_is_a_message_and_status_2():
    def fail():
        raise InputError("No [red]such\x1b[2J file.")

    result = run(fail)
    assert (result.exit_code, result.stdout) == (2, "")
    assert result.stderr == "Error: No [red]such\\x1b[2J file.\n"
    assert isinstance(run(fail, "--traceback").exception, InputError)


def test_an_interrupt_is_quiet():
    def interrupted():
        with progress_bar():
            raise KeyboardInterrupt

    result = run(interrupted)
    assert (result.exit_code, result.stderr) == (130, "Interrupted.\n")


@pytest.mark.skipif(os.name == "nt", reason="Windows reports a closed pipe as another error")
def test_a_closed_pipe_is_quiet_and_loses_no_file(tmp_path):
    script = """
import sys
from skipscope.cli.app import build
from skipscope.cli.outputs import print_and_save
from tests.report.made_up import diagnosis
app = build()
app.command("try")(lambda: print_and_save(diagnosis(), save=[sys.argv[1]]))
app(["try"])
"""
    reader, writer = os.pipe()
    os.close(reader)
    file = tmp_path / "report.json"
    root = Path(__file__).parents[2]
    done = subprocess.run(
        [sys.executable, "-c", script, file], stdout=writer, stderr=subprocess.PIPE, text=True, cwd=root
    )
    os.close(writer)
    assert (done.returncode, done.stderr) == (141, f"Wrote {file}\n")


@pytest.mark.skipif(not Path("/dev/full").exists(), reason="needs a device that is always full")
def test_a_full_disk_under_standard_output_is_a_message():
    with Path("/dev/full").open("w") as full:
        command = [sys.executable, "-m", "skipscope", "--version"]
        done = subprocess.run(command, stdout=full, stderr=subprocess.PIPE, text=True)
    assert done.returncode == 2
    assert done.stderr.startswith("Error: Cannot write the standard output")
    assert len(done.stderr.splitlines()) == 1


def test_a_narrow_terminal_gets_a_narrow_summary():
    result = run(lambda: print_and_save(made_up.diagnosis(50)), env={"COLUMNS": "50"})
    assert max(map(len, result.stdout.splitlines())) == 50


def test_a_terminal_without_unicode_still_gets_its_picture():
    app = build()
    app.command("try")(lambda: print_and_save(made_up.diagnosis(50)))
    result = CliRunner(charset="ascii").invoke(app, ["try"])
    assert result.exit_code == 0
    assert "from 71d" in result.stdout
    assert "?" not in result.stdout


@pytest.mark.parametrize("terminal", ["0", "1"])
def test_progress_and_stray_prints_stay_out_of_the_json(terminal):
    def work():
        with progress_bar() as progress:
            typer.echo("a factory's chatter")
            progress("[/first]", 5, 5)
            progress("[/second]", 1, 9)
        say_json({"loss": float("nan")})

    result = run(work, env={"TTY_COMPATIBLE": terminal, "TERM": "xterm"})
    assert result.stdout == '{"loss": "NaN"}\n'
    assert "chatter" in result.stderr
    assert ("[/second]" in result.stderr) == (terminal == "1")


def test_a_log_gets_a_line_every_ten_seconds(capsys):
    now = 0
    progress = progress_log(clock=lambda: now)
    for now in range(25):
        progress("Training", now, 1000)
    assert (
        capsys.readouterr().err
        == "Training: 10 of 1,000, 0:16:30 left\nTraining: 20 of 1,000, 0:16:20 left\n"
    )


@pytest.mark.parametrize("text", ["3x8x8", "3X8X8", "3,8,8", "(3, 8, 8)", "[3, 8, 8,]", "3 × 8 × 8"])
def test_shapes_as_people_type_them(text):
    assert options.parse_shape(text) == (3, 8, 8)


def test_sizes_and_options_as_people_type_them():
    assert [options.parse_memory(text) for text in ("2GB", "2g", "1.5 GiB")] == [2**31, 2**31, 3 * 2**29]
    typed = ["width=256", "gate-bias = -2.5", "activation=tanh", "bias=false", "num_classes=None", "path=a=b"]
    assert options.parse_options(typed) == {
        "width": 256,
        "gate_bias": -2.5,
        "activation": "tanh",
        "bias": False,
        "num_classes": None,
        "path": "a=b",
    }


@pytest.mark.parametrize(
    ("parse", "text"),
    [
        *((options.parse_shape, text) for text in ("", "3x0", "-1x8", "big")),
        *((options.parse_memory, text) for text in ("2", "0GB", "much")),
        (options.parse_options, ["width"]),
    ],
)
def test_what_cannot_be_read_gets_an_example(parse, text):
    with pytest.raises(InputError, match="like"):
        parse(text)


def test_unwritable_places_are_seen_before_the_work(tmp_path):
    (tmp_path / "file").touch()
    check_writable(None, tmp_path / "new" / "folder" / "report.html")
    for path in (tmp_path, tmp_path / "file" / "report.html", tmp_path / ("x" * 300) / "report.html", "/"):
        with pytest.raises(OutputError, match="Cannot write"):
            check_writable(Path(path))
    assert [path.name for path in tmp_path.iterdir()] == ["file"]


def raising(error):
    def command():
        raise error

    return command


@pytest.mark.parametrize(
    ("error", "words"),
    [
        (MemoryError(), "not enough memory"),
        (RuntimeError("DefaultCPUAllocator: can't allocate memory: you tried 9 bytes"), "--batch-size"),
        (ZeroDivisionError("division by zero"), "Unexpected ZeroDivisionError: division by zero."),
        (EOFError(), "--traceback"),
        (typer.Abort(), "Abort"),
        (SystemExit(1), "sys.exit(1)"),
        (SystemExit(0), "sys.exit(0)"),
    ],
)
def test_any_failure_is_a_message_and_status_2(error, words):
    result = run(raising(error))
    assert (result.exit_code, result.stdout, result.stderr.count("\n")) == (2, "", 1)
    assert words in result.stderr


def in_process_of_its_own(body, *words):
    script = f"""
import atexit, ctypes, os, sys
from skipscope.cli import app, console
made = app.build()
made.command("try")(lambda: {body})
app.build = lambda: made
app.main()
"""
    return subprocess.run([sys.executable, "-c", script, *words, "try"], capture_output=True, text=True)


def test_a_traceback_on_request_still_has_status_2():
    done = in_process_of_its_own("1 / 0", "--traceback")
    assert (done.returncode, done.stderr.splitlines()[0]) == (2, "Traceback (most recent call last):")


@pytest.mark.skipif(os.name == "nt", reason="loads the C library as POSIX does")
def test_child_processes_and_c_code_stay_out_of_the_json():
    noise = "os.system('echo child'), ctypes.CDLL(None).puts(b'buffered'), atexit.register(print, 'late')"
    done = in_process_of_its_own(f"({noise}, console.say_json(dict(loss=1)))")
    assert (done.returncode, done.stdout) == (0, '{"loss": 1}\n')
    assert sorted(done.stderr.split()) == ["buffered", "child", "late"]


@pytest.mark.parametrize("text", ["{[1]}", "-" * 10_000 + "1", "1e", "\0"], ids=len)
def test_an_option_that_is_no_literal_is_text(text):
    assert options.parse_options([f"width={text}"]) == {"width": text}


@pytest.mark.parametrize("name", ["run.json", "weights.safetensors", "checkpoint.safetensors"])
def test_no_result_is_written_over_a_run(name):
    run_folder = Path(__file__).parents[1] / "samples" / "run-v1"
    with pytest.raises(OutputError, match="part of the run"):
        check_writable(run_folder / name)


@pytest.mark.parametrize("missing", ["", "run.json", "run.json checkpoint.safetensors"])
@pytest.mark.parametrize("folder", ["run", "run/new/..", "~/run"])
def test_repair_does_not_replace_a_runs_weights(folder, missing, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for variable in ("HOME", "USERPROFILE"):
        monkeypatch.setenv(variable, str(tmp_path))
    sample = Path(__file__).parents[1] / "samples" / "run-v1"
    shutil.copytree(sample, "run", ignore=shutil.ignore_patterns(*missing.split()))
    result = CliRunner().invoke(build(), ["repair", "mlp-2", "--out", f"{folder}/weights.safetensors"])
    assert result.exit_code == 2 and "part of the run" in result.stderr
    assert Path("run/weights.safetensors").read_bytes() == (sample / "weights.safetensors").read_bytes()


@pytest.mark.parametrize("name", ["weights.safetensors", "checkpoint.safetensors"])
def test_repair_may_replace_its_own_file(name, tmp_path):
    for _ in range(2):
        assert CliRunner().invoke(build(), ["repair", "mlp-2", "--out", str(tmp_path / name)]).exit_code == 0


@pytest.mark.parametrize("before", [[], ["--traceback"]])
def test_an_error_that_is_no_exception_has_status_2(before, tmp_path):
    (tmp_path / "net.py").write_text("import asyncio\ndef make():\n    raise asyncio.CancelledError")
    command = [sys.executable, "-m", "skipscope", *before, "diagnose", f"{tmp_path}/net.py:make"]
    done = subprocess.run(command, capture_output=True, text=True)
    assert done.returncode == 2 and "CancelledError" in done.stderr
    assert ("Traceback" in done.stderr) == bool(before)


@pytest.mark.parametrize(
    "line",
    [
        "diagnose mlp-2 --weights LONG",
        "diagnose LONG.py:make",
        "diagnose mlp-2 --data LONG",
        "detect evaluate faster-rcnn-resnet18 --data LONG",
        "detect train faster-rcnn-resnet18 --data LONG --out run",
        "train mlp-2 --data digits --out LONG",
    ],
)
def test_a_name_that_is_too_long_is_a_message(line, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    result = CliRunner().invoke(build(), line.replace("LONG", "x" * 300).split())
    assert result.exit_code == 2 and "Unexpected" not in result.stderr
