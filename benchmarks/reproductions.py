"""Remake the tables and figures of docs/reproductions.md from the results in docs/results."""

import json
import re
import shutil
import tempfile
import textwrap
from pathlib import Path

from skipscope.experiments.reproduction import reproduce

DOCS = Path(__file__).parents[1] / "docs"


def section(result):
    """An experiment's heading, method, figure and table. Remarks may follow it on the page."""
    name = result["experiment"]
    rows = [
        f"| {claim['published']} | {claim['measured']} | {claim['status']} |\n" for claim in result["claims"]
    ]
    return (
        f"## {name}\n\n{textwrap.fill(result['source'] + '. ' + result['method'], 120)}\n\n"
        f"![{result['title']}](images/{name}.png)\n\n| Claim | Measured | Result |\n|---|---|---|\n"
    ) + "".join(rows).replace("| does not hold |", "| **does not hold** |")


def main():
    page = DOCS / "reproductions.md"
    text = page.read_text(encoding="utf-8")
    for file in sorted((DOCS / "results").glob("*.json")):
        stored = json.loads(file.read_bytes())
        with tempfile.TemporaryDirectory() as out:
            made = reproduce(file.stem, Path(out), size=stored["size"], measurements=stored["measurements"])
            shutil.copy(made.page.with_suffix(".png"), DOCS / "images")
            shutil.copy(made.page.with_suffix(".json"), file)
        old = re.search(rf"## {file.stem}\n(?:(?!\|).*\n)+(?:\|.*\n)+", text)
        text = text.replace(old[0], section(made.document))
    page.write_text(text, encoding="utf-8")


if __name__ == "__main__":
    main()
