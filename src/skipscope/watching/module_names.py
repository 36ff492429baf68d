"""What to call a module that the loop calls by itself."""

import gc
import sys
import weakref

from torch import nn

from skipscope.capture.modules import members


class ModuleNames:
    """Its path in the largest module that holds it, or else the script's variable, or else its class."""

    def __init__(self) -> None:
        self._names = weakref.WeakKeyDictionary[nn.Module, str]()

    def of(self, modules: list[nn.Module]) -> list[str]:
        if missing := {each for each in modules if each not in self._names}:
            variables = {id(each): name for name, each in vars(sys.modules["__main__"]).items()}
            self._names.update({each: variables.get(id(each), type(each).__name__) for each in missing})
            # No reference leads to a parent, and reading the callers' variables would keep them alive.
            alive = [each for each in gc.get_objects() if issubclass(type(each), nn.Module)]
            built = [
                each
                for each in alive
                if "_modules" in vars(each) and not type(each).__module__.startswith("skipscope.watching")
            ]
            children = {id(child) for each in built for child in each.children()}
            for root in (each for each in built if id(each) not in children):
                self._names.update(
                    {each.module: each.path for each in members(root) if each.path and each.module in missing}
                )
        return [self._names[each] for each in modules]
