"""The schedule that advice on the learning rate assumes."""


def warmup_then_decay(step: int, warmup: int, steps: int) -> float:
    """The fraction of the peak rate at `step`, counted from 0: a linear rise, and a linear fall to zero."""
    if step < warmup:
        return (step + 1) / (warmup + 1)
    return max(1 - (step - warmup) / (steps - warmup), 0.0)
