"""What reading a table costs, beside `pandas.read_csv`: `python -m benchmarks.tables [--megabytes N]`.

Each read runs in a fresh interpreter. Its memory is the rise of the peak over that after the imports.
"""

import argparse
import gzip
import json
import resource
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import numpy as np
import pandas as pd

from benchmarks.output import print_table
from skipscope import InputError
from skipscope.data import load_data
from skipscope.data.archives import MAX_BYTES

READERS = {"pandas": pd.read_csv, "skipscope": load_data}
ROWS = 2000


def pixels(random):
    return pd.DataFrame(random.integers(255, size=(ROWS, 784)) * (random.random((ROWS, 784)) < 0.2))


def decimals(random):
    return pd.DataFrame(random.normal(size=(ROWS, 50)).round(6))


def mixed(random):
    names = pd.DataFrame(random.choice(["north", "south", "east", "west"], (ROWS, 4)))
    counts = pd.DataFrame(random.integers(10_000, size=(ROWS, 4)))
    amounts = decimals(random).iloc[:, :8].mask(random.random((ROWS, 8)) < 0.05)
    return pd.concat([names, counts, amounts], axis=1, ignore_index=True)


def write(make, path, megabytes):
    table = make(np.random.default_rng(0)).add_prefix("x").assign(label=np.arange(ROWS) % 10)
    header, rows = table.to_csv(index=False).split("\n", 1)
    with path.open("w") as file:
        file.write(header + "\n")
        file.writelines([rows] * max(1, round(megabytes * 1e6 / len(rows))))


def peak():
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024


def cost(reader, path):
    command = [sys.executable, "-m", "benchmarks.tables", "--read", reader, str(path)]
    return json.loads(subprocess.check_output(command))


def refusal_time(path):
    """A gzip file may be a row of members, so one past the limit is quick to write."""
    rows = b"0.5,1.5,2\n" * 2**20
    path.write_bytes(gzip.compress(rows) * (MAX_BYTES // len(rows) * 9 // 8))
    start = time.process_time()
    try:
        load_data(path)
    except InputError:
        return time.process_time() - start
    raise SystemExit("A file past the limit was read.")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--megabytes", type=float, default=104)
    parser.add_argument("--read", nargs=2, help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.read:
        memory, start = peak(), time.process_time()
        READERS[options.read[0]](options.read[1])
        print(json.dumps([peak() - memory, time.process_time() - start]))
        return

    rows = []
    with tempfile.TemporaryDirectory() as folder:
        for make in (pixels, decimals, mixed):
            with ProcessPoolExecutor(1) as pool:  # since each reader inherits this process's peak memory
                pool.submit(write, make, path := Path(folder, "table.csv"), options.megabytes).result()
            theirs, ours = (cost(reader, path) for reader in READERS)
            rows.append([make.__name__, *(f"{a / b:.2f}" for a, b in zip(ours, theirs, strict=True))])
        print_table(["Columns", "Memory ratio", "Time ratio"], rows)
        print(f"A .csv.gz of 9 GiB is refused in {refusal_time(Path(folder, 'large.csv.gz')):.1f} s.")


if __name__ == "__main__":
    main()
