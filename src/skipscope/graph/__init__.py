"""A recorded forward pass, and the one place that says what each of its nodes is.

`nodes`, `ops` and `layers` do not import torch, so that reports can use them.
"""

from skipscope.graph.nodes import BatchAxis, Graph, ModuleCall, Node, Value

__all__ = ["BatchAxis", "Graph", "ModuleCall", "Node", "Value"]
