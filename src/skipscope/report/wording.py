"""Makes sentences of templates and values, in the words of the interface through which the user has asked."""

import math
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from functools import cache
from typing import Any, Literal

import jinja2
from jinja2.runtime import Context

from skipscope._utils.global_state import set_to
from skipscope.errors import first_few
from skipscope.graph import Node
from skipscope.graph.nodes import LOSS
from skipscope.report.format import degrees, in_sentence, number, percent, plural, share
from skipscope.report.phrases import listed, rates, trial_outcome
from skipscope.results.records import Layer

Interface = Literal["python", "command", "train", "watch"]

_INTERFACE = ContextVar[Interface]("interface", default="python")
_SEARCHES = {
    "python": "skipscope.find_lr finds the best rate.",
    "command": "skipscope find-lr finds the best rate.",
    "train": "With --lr auto, the rate is searched for.",
}
_OPERATION_NAMES = {
    **dict.fromkeys(["gt", "ge", "lt", "le", "eq", "ne"], "comparison"),
    **dict.fromkeys(["div", "rdiv"], "division"),
    **dict.fromkeys(["sub", "rsub"], "subtraction"),
    **dict.fromkeys(["matmul", "mm", "bmm"], "matrix product"),
    "add": "addition",
    "mul": "product",
    "pow": "power",
    "data": ".data",
    "getitem": "indexing",
    "scaled_dot_product_attention": "attention",
}


@contextmanager
def worded_for(interface: Interface) -> Iterator[None]:
    """Inside, advice names this interface's own keywords or flags."""
    with set_to(_INTERFACE, interface):
        yield


def worded(template: str, /, **values: Any) -> str:
    """A Jinja template, which may use the filters below, `interface`, `in_trial` and `search`."""
    interface = _INTERFACE.get()
    in_trial = "" if interface == "watch" else " in the trial"
    return (
        _compiled(template)
        .render(
            values,
            interface=interface,
            in_trial=in_trial,
            search=_SEARCHES.get(interface, _SEARCHES["python"]),
        )
        .strip()
    )


def place(node: Node) -> str:
    """Such as "in blocks.2.attention"."""
    return (
        f"in {node.module or 'forward()'}" if node.module in ("", LOSS) else f"in {in_sentence(node.module)}"
    )


def operation(node: Node) -> str:
    """Such as "softmax in blocks.2.attention"."""
    return f"{_OPERATION_NAMES.get(node.op, node.op)} {place(node)}"


@jinja2.pass_context
def _layer(context: Context, row: Layer) -> str:
    """Such as "body.14 (layer 15 of 100)", if the template is given the rows' `depths`."""
    depths: Mapping[str, int] = context.get("depths", {})
    if row.name not in depths or (depth := max(depths.values())) < 2:
        return in_sentence(row.name)
    return f"{in_sentence(row.name)} (layer {max(depths[row.name], 1)} of {depth})"


def _batch(step: int | None, position: int | None) -> str:
    if step is None:
        return "a later batch" if position is None else f"batch {position:,} (counted from 0)"
    run = "" if _INTERFACE.get() == "watch" else " of the trial"
    return f"{f'batch {position}' if position else 'the batch'} of step {step:,}{run}"


def rate_flag(better: Sequence[float], own: Sequence[float]) -> float:
    """The `--lr` that goes with other rates. It is the highest of the groups' rates, and scales them all.

    So it follows the group with that rate or, if that one has not changed, the group that was lowered most.
    """
    changed = [(old, new / old) for old, new in zip(own, better, strict=True) if old and new != old]
    if not changed:
        return max(better)
    _, factor = min(changed, key=lambda pair: (pair[0] < max(own), pair[1]))
    return float(f"{factor * max(own):.2g}")


_ENVIRONMENT = jinja2.Environment(undefined=jinja2.StrictUndefined)
_ENVIRONMENT.globals.update(log=math.log)
_ENVIRONMENT.filters.update(
    {
        each.__name__: each
        for each in (degrees, number, percent, share, plural, listed, rates, place, operation)
    },
    layer=_layer,
    batch=lambda which: _batch(*which),
    name=lambda row: in_sentence(row if isinstance(row, str) else row.name),
    few=lambda names: first_few(names, 3),
    dtype=lambda node: str(node.outputs[0].dtype).removeprefix("torch."),
    outcome=trial_outcome,
    rate_flag=rate_flag,
    spec=format,
)
_compiled = cache(_ENVIRONMENT.from_string)
