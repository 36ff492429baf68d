"""Keeps finished runs, so that a stopped benchmark resumes. Other code or another CPU starts afresh."""

import hashlib
import json
from functools import cache
from pathlib import Path

from benchmarks.machine import machine
from skipscope._utils.files import write_text

ROOT = Path(__file__).parents[1]


@cache
def version():
    """A hash of the package, the benchmarks and the machine."""
    files = [
        *ROOT.glob("src/**/*.py"),
        *ROOT.glob("src/skipscope/**/*.json"),
        *ROOT.glob("benchmarks/**/*.py"),
    ]
    contents = b"".join(file.read_bytes() for file in sorted(files))
    return hashlib.sha256(contents + machine().encode()).hexdigest()[:8]


def remembered(key, compute):
    """The stored result under `key`, computed and stored first if there is none."""
    file = ROOT / "runs" / "benchmarks" / version() / f"{hashlib.sha256(key.encode()).hexdigest()[:16]}.json"
    if not file.exists():
        write_text(file, json.dumps(compute()))
    return json.loads(file.read_bytes())
