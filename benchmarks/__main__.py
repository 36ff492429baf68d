"""Rerun the benchmarks, each in a process of its own, and print their tables. It takes about three hours."""

import argparse
import importlib.util
import os
import platform
import subprocess
import sys
from importlib.metadata import version

RUNS = {
    "measure": ["measure"],
    "prediction": ["prediction"],
    "stock": ["stock --quiet"],
    "pairs": ["pairs --quiet", "pairs --quiet --peer"],
    "watch": ["pairs --quiet --watch", "instability", "watch", "watch --long"],
    "survey": ["survey", "survey --no-weights", "survey --cure"],
    "rates": ["rates", "rates --deep"],
    "repair": ["repair cures", "repair deep", "repair cost"],
    "training": ["training"],
    "finetuning": ["finetuning"],
    "tables": ["tables"],
    "pretrained": ["pretrained"],
    "kernels": ["kernels speed", "kernels memory", "kernels mnist"],
}


def main():
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    parser.add_argument("--only", nargs="+", choices=RUNS, default=list(RUNS))
    parser.add_argument("--peer", metavar="PYTHON", help="an interpreter that has neural-tangents")
    options = parser.parse_args()
    if "SKIPSCOPE_DATA" not in os.environ:
        parser.error("set SKIPSCOPE_DATA, as docs/benchmarks.md describes")
    if not importlib.util.find_spec("lsuv"):
        parser.error('install the peers: pip install ".[benchmark]"')

    print(f"{platform.machine()}, {os.cpu_count()} cores, torch {version('torch')}")
    failed = []
    for line in (line for name in options.only for line in RUNS[name]):
        print(f"\n## python -m benchmarks.{line}\n", flush=True)
        module, *words = line.split()
        if line == "kernels speed":
            if not options.peer:
                print("Skipped: it needs --peer.")
                continue
            words += ["--peer", options.peer]
        if subprocess.call([sys.executable, "-m", f"benchmarks.{module}", *words]):
            failed.append(line)
    sys.exit(f"Failed: {', '.join(failed)}" if failed else 0)


if __name__ == "__main__":
    main()
