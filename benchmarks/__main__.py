"""Run the commands that docs/results.md names, and write their output into that page.

It takes about five hours. After an interruption, it goes on with the tables that are not from the present
code and machine.
"""

import argparse
import importlib.util
import os
import re
import subprocess
import sys

from benchmarks.cache import ROOT, version
from skipscope.files import write_text

PAGE = ROOT / "docs" / "results.md"
BLOCK = re.compile(r"<!-- benchmarks\.(?P<line>.+?) -->\n.*?<!-- end ?(?P<version>\w*) -->", re.DOTALL)


def with_output(page, line, output):
    """The page, with the output of a command in that command's block."""
    new = f"<!-- benchmarks.{line} -->\n{output.strip()}\n<!-- end {version()} -->"
    return BLOCK.sub(lambda block: new if block["line"] == line else block[0], page)


def main():
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    parser.add_argument("--only", nargs="+", metavar="WORDS", help="run the commands that start with these")
    parser.add_argument("--peer", metavar="PYTHON", help="an interpreter that has neural-tangents")
    options = parser.parse_args()
    if "SKIPSCOPE_DATA" not in os.environ:
        parser.error("set SKIPSCOPE_DATA, as docs/results.md describes")
    if not importlib.util.find_spec("lsuv"):
        parser.error('install the peers: pip install ".[benchmark]"')

    failed = []
    for block in BLOCK.finditer(PAGE.read_text(encoding="utf-8")):
        line = block["line"]
        if not (line.startswith(tuple(options.only)) if options.only else block["version"] != version()):
            continue
        print(f"python -m benchmarks.{line}", flush=True)
        peer = ["--peer", options.peer] if options.peer and line == "kernels speed" else []
        command = [sys.executable, "-m", *f"benchmarks.{line}".split(), *peer]
        run = subprocess.run(command, stdout=subprocess.PIPE, encoding="utf-8", cwd=ROOT, check=False)
        if run.returncode:
            failed.append(line)
        else:
            write_text(PAGE, with_output(PAGE.read_text(encoding="utf-8"), line, run.stdout))
    sys.exit(f"Failed: {', '.join(failed)}" if failed else 0)


if __name__ == "__main__":
    main()
