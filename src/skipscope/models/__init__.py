"""Built-in networks, their blocks, and a loader for anyone else's."""

from skipscope.models import dense  # noqa: F401, I001  (importing registers the names, in this order)
from skipscope.models import convolutional, detectors  # noqa: F401
from skipscope.models.blocks import ConvBlock, HighwayBlock, ResidualBlock
from skipscope.models.listing import Entry, catalogue, describe
from skipscope.models.shape_inference import replace_head
from skipscope.models.registry import register

__all__ = [
    "ConvBlock",
    "Entry",
    "HighwayBlock",
    "ResidualBlock",
    "catalogue",
    "describe",
    "register",
    "replace_head",
]
