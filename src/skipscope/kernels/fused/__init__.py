"""The fused path: a graph compiled to a short program on pairs of inputs.

`lowering` walks the graph with the algebra of `moments`. That does all the work on single inputs at once, and
leaves an `Expr` for the work on each pair. `program` schedules it, and `native` or `tensors` runs it. What
these do not cover is left to the rules.
"""
