"""The papers' experiments, each a short program on the public interface.

An experiment's module has a `SOURCE`, a default `DATA`, the setups `QUICK`, `FULL` and `PAPER`, and
`run(harness, setup)`. The first line of its docstring is its page's title.
"""

NAMES = (
    "angle-map",
    "angle-depth",
    "training-angles",
    "few-labels",
    "highway-depth",
    "highway-gates",
    "degradation",
    "depth-revolution",
)
