"""Names the machine on which the benchmarks run."""

import os
import platform
import re
from importlib.metadata import version
from pathlib import Path


def machine():
    details = Path("/proc/cpuinfo")
    named = re.search(r"model name\s*: (.+)", details.read_text()) if details.exists() else None
    name = named[1] if named else platform.machine()
    return f"{os.cpu_count()} CPU cores ({name}), with torch {version('torch')}"


if __name__ == "__main__":
    print(f"The figures are from {machine()}.")
