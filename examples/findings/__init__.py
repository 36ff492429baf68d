"""A script for each finding's code, which has that fault and ends by printing skipscope's result.

Its docstring names the mistake. Comments that start with `# Fixed:` hold what replaces the line above them.
The finding must point to such a line, or to one that ends in `# The fault shows here.`
"""

import runpy
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory
from unittest import mock

import skipscope

FIXED, SHOWS = "# Fixed: ", "  # The fault shows here."


@dataclass(frozen=True)
class Example:
    code: str
    broken: list[str]
    """The script's lines, without those comments."""
    replacements: dict[int, list[str]]
    """By the number of the line that they replace."""
    lines_at_fault: set[int]

    @classmethod
    def read(cls, path: Path) -> "Example":
        broken, replacements, marked = [], {}, set()
        for line in path.read_text(encoding="utf-8").splitlines():
            if line.lstrip().startswith(FIXED):
                replacements.setdefault(len(broken), []).append(line.replace(FIXED, "", 1))
            else:
                broken.append(line.removesuffix(SHOWS))
                marked |= {len(broken)} if line.endswith(SHOWS) else set()
        return cls(path.stem, broken, replacements, marked | set(replacements))

    @property
    def fixed(self) -> list[str]:
        return [new for at, line in enumerate(self.broken, 1) for new in self.replacements.get(at, [line])]

    def __call__(self, *, is_fixed: bool = False) -> skipscope.Diagnosis | skipscope.WatchReport:
        """Run the script, and return what it would print. The theory changes no finding, and is left out."""
        printed = []
        without_theory = partial(skipscope.diagnose, predict=False)
        with TemporaryDirectory() as folder, mock.patch.object(skipscope, "diagnose", without_theory):
            script = Path(folder, f"{self.code}.py")
            script.write_text("\n".join(self.fixed if is_fixed else self.broken), encoding="utf-8")
            runpy.run_path(str(script), {"print": printed.append}, "__main__")
        return printed[-1]


EXAMPLES = {path.stem: Example.read(path) for path in sorted(Path(__file__).parent.glob("[a-z]*.py"))}
