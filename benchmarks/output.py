"""Benchmarks print their results as Markdown, which `python -m benchmarks` copies into docs/results.md."""

import re
from itertools import chain
from pathlib import Path

PAGE = Path(__file__).parents[1] / "docs" / "results.md"
BLOCK = re.compile(r"<!-- benchmarks\.(?P<line>.+?) -->\n.*?<!-- end ?(?P<version>\w*) -->", re.DOTALL)


def print_table(header, rows):
    for row in chain([header, ["---"] * len(header)], rows):
        print(f"| {' | '.join(row)} |", flush=True)
    print()


def fraction(count, total):
    return f"{count} of {total} ({count / total:.1%})" if total else "none"
