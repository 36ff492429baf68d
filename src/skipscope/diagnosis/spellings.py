"""How each part of a training script reads in the libraries' words. The likeliest spelling comes first."""

import ast
import re

from skipscope.capture.source import Matches, assigns, calls, name_of
from skipscope.diagnosis.check import Part


def _calls_like(pattern: str) -> Matches:
    return lambda tree: isinstance(tree, ast.Call) and bool(re.search(pattern, name_of(tree)))


def _names_in(tree: ast.AST) -> set[str]:
    return set(map(name_of, ast.walk(tree)))


def _fills_weights(tree: ast.AST) -> bool:
    is_method = calls("zero_", "fill_")(tree) and "weight" in _names_in(tree)
    return is_method or (calls("zeros_", "ones_", "constant_")(tree) and "bias" not in _names_in(tree))


def _zeroes_weights(tree: ast.AST) -> bool:
    last = getattr(tree, "args", [])[-1:] if isinstance(tree, ast.Call) else []
    is_zero = calls("zeros_", "zero_")(tree) or [getattr(each, "value", None) for each in last] == [0]
    return is_zero and _fills_weights(tree)


def _freezes(tree: ast.AST) -> bool:
    return assigns("requires_grad")(tree) or (
        calls("requires_grad_")(tree) and bool(getattr(tree, "args", ()))
    )


def _freezes_in_loop(tree: ast.AST) -> bool:
    is_over_weights = isinstance(tree, ast.For) and _names_in(tree.iter) & {"parameters", "named_parameters"}
    return bool(is_over_weights) and any(map(_freezes, ast.walk(tree)))


SPELLINGS: dict[Part, tuple[Matches, ...]] = {
    Part.LOADER: (calls("DataLoader"), _calls_like("_(data)?loaders?$")),
    Part.OPTIMIZER: (
        _calls_like("_optimi[sz]er"),
        lambda tree: isinstance(tree, ast.keyword) and tree.arg in ("lr", "learning_rate"),
    ),
    Part.SCHEDULER: (_calls_like("LR($|On)|schedule"),),
    Part.ZEROS: (_zeroes_weights,),
    Part.CONSTANT: (_fills_weights,),
    Part.FREEZE: (_freezes_in_loop, _freezes, calls("LoraConfig"), calls("get_peft_model")),
    Part.CAST: (
        lambda tree: isinstance(tree, ast.Attribute) and tree.attr in ("half", "float16", "bfloat16"),
    ),
    Part.CHECKPOINT: (calls("checkpoint", "checkpoint_sequential", "gradient_checkpointing_enable"),),
    Part.ZERO_GRAD: (calls("zero_grad"),),
    Part.BACKWARD: (calls("backward"),),
}
