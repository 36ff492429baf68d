"""Checks that a model is in train mode for training, and in eval mode for validation."""

from collections.abc import Callable, Sequence

from torch import nn

from skipscope.errors import first_few
from skipscope.records import Finding
from skipscope.watching.loop_checks import OFTEN, finding


class ModeChecks:
    def __init__(self, layers_with_modes: Callable[[], list[str]]) -> None:
        self._find_layers = layers_with_modes
        self._has_looked, self._steps_in_eval_mode, self._last_without_gradients = False, 0, -1

    def after_step(self, name: str, *, in_eval_mode: bool) -> Finding | None:
        self._steps_in_eval_mode = self._steps_in_eval_mode + 1 if in_eval_mode else 0
        if self._steps_in_eval_mode != OFTEN or not (layers := self._layers()):
            return None
        return _mismatch(
            f"The training of {name} runs in eval mode, where dropout is off and norms do not follow the "
            "batch",
            layers,
            "Call model.train() before training, and again after each validation.",
        )

    def called_without_gradients(self, name: str, module: nn.Module, step: int) -> Finding | None:
        """In train mode. A loop that does so at every step is making targets, and not validating."""
        is_rare, self._last_without_gradients = step - self._last_without_gradients > 2, step
        if not is_rare or _recalibrates(module) or not (layers := self._layers()):
            return None
        return _mismatch(
            f"The evaluation of {name} runs in train mode, where dropout is on and norms learn from the "
            "batch",
            layers,
            "Call model.eval() before validation, and model.train() after it. torch.no_grad() does not "
            "switch modes.",
        )

    def _layers(self) -> list[str]:
        """They are looked for once, since that takes a pass."""
        has_looked, self._has_looked = self._has_looked, True
        return [] if has_looked else self._find_layers()


def _recalibrates(module: nn.Module) -> bool:
    """`swa_utils.update_bn` takes away the norms' momentum, to average their statistics afresh."""
    return any(vars(each).get("momentum", 0) is None for each in module.modules())


def _mismatch(message: str, layers: Sequence[str], remedy: str) -> Finding:
    return finding("eval_mismatch", "at_risk", f"{message}: {first_few(layers, 3)}.", remedy, layers[0])
