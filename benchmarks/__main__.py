"""Run the commands that docs/results.md names, and write their output into that page and the README.

After an interruption, it goes on with the tables that are not from the present code and machine.
"""

import argparse
import importlib.util
import os
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from threading import Lock

from benchmarks.cache import ROOT, version
from benchmarks.headlines import write_headlines
from benchmarks.output import BLOCK, PAGE
from skipscope._utils.files import write_text

UNTIMED = (
    *("survey --cure", "watch --long", "detection", "rates", "repair cures", "survey", "instability"),
    *("pairs", "pretrained"),
)
"""The commands that start so time nothing, so they run side by side, on a thread each. The longest lead."""
ON_REQUEST = ("survey --cure --only-peers", "presets")
"""Only `--only` runs these again. The first never calls skipscope, and the second trains whole recipes."""
_WRITING = Lock()


def with_output(page, line, output):
    """The page, with the output of a command in that command's block."""
    new = f"<!-- benchmarks.{line} -->\n{output.strip()}\n<!-- end {version()} -->"
    return BLOCK.sub(lambda block: new if block["line"] == line else block[0], page)


def run(line, peer, **environment):
    """Writes a command's block, and tells whether the command succeeded."""
    print(f"python -m benchmarks.{line}", flush=True)
    start = time.monotonic()
    command = [sys.executable, "-m", *f"benchmarks.{line}".split()]
    if peer and line == "kernels speed":
        command += ["--peer", peer]
    done = subprocess.run(
        command, stdout=subprocess.PIPE, encoding="utf-8", cwd=ROOT, env=os.environ | environment, check=False
    )
    print(f"{line} took {(time.monotonic() - start) / 60:.1f} minutes", flush=True)
    if not done.returncode:
        with _WRITING:
            write_text(PAGE, with_output(PAGE.read_text(encoding="utf-8"), line, done.stdout))
    return not done.returncode


def main():
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    parser.add_argument("--only", nargs="+", metavar="WORDS", help="run the commands that start with these")
    parser.add_argument("--peer", metavar="PYTHON", help="an interpreter that has neural-tangents")
    options = parser.parse_args()
    if "SKIPSCOPE_DATA" not in os.environ:
        parser.error("set SKIPSCOPE_DATA, as docs/results.md describes")
    if not importlib.util.find_spec("lsuv"):
        parser.error('install the peers: pip install -e ".[benchmark]"')

    versions = {block["line"]: block["version"] for block in BLOCK.finditer(PAGE.read_text(encoding="utf-8"))}
    if options.only:
        lines = [line for line in versions if line.startswith(tuple(options.only))]
    else:
        lines = [line for line in versions if versions[line] != version() and line not in ON_REQUEST]
    untimed = list(dict.fromkeys(line for start in UNTIMED for line in lines if line.startswith(start)))
    with ThreadPoolExecutor(os.cpu_count()) as pool:
        succeeded = list(pool.map(partial(run, peer=options.peer, OMP_NUM_THREADS="1"), untimed))
    failed = [line for line, done in zip(untimed, succeeded, strict=True) if not done]
    failed += [line for line in lines if line not in untimed and not run(line, options.peer)]
    write_headlines()
    sys.exit(f"Failed: {', '.join(failed)}" if failed else 0)


if __name__ == "__main__":
    main()
