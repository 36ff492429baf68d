"""Benchmarks print their results as Markdown, which `python -m benchmarks` copies into docs/results.md."""

from itertools import chain


def print_table(header, rows):
    for row in chain([header, ["---"] * len(header)], rows):
        print(f"| {' | '.join(row)} |", flush=True)
    print()


def fraction(count, total):
    return f"{count} of {total} ({count / total:.1%})" if total else "none"
