"""How a graphed model looks to torch, as a module around the model."""

from collections.abc import Sequence
from types import FunctionType
from typing import Any, NoReturn

from torch import nn

from voxtool.core.errors import OptionError
from voxtool.torch.state import StandIn


class Wrapper(StandIn):
    """Its `module` may be a function. Then its `parts` are the modules that the function uses."""

    def _show(self, modules: Sequence[nn.Module]) -> None:
        """Let `parameters`, `train` and the like reach these, which are all of the model's modules."""
        if not isinstance(self.module, nn.Module):
            self.parts = _Parts(modules)

    def __getstate__(self) -> dict[str, Any]:
        if isinstance(self.module, FunctionType) and self.parts.outermost:
            raise OptionError(
                "A copy of a graphed function would still use the original's modules.",
                "Graph a module or one of its methods, or copy the modules themselves.",
            )
        return super().__getstate__()

    def _replicate_for_data_parallel(self) -> NoReturn:
        raise OptionError("DataParallel cannot copy a graphed model.", "Use DistributedDataParallel.")


class _Parts(nn.Module):
    """Its children are the outermost of some modules, except one that has come to contain it.

    A module may graph its own method and keep the result, and torch would follow that cycle without end.
    """

    def __init__(self, modules: Sequence[nn.Module]) -> None:
        super().__init__()
        children = {id(child) for each in modules for child in each.children()}
        self.outermost = [each for each in modules if id(each) not in children]

    @property
    def _modules(self) -> dict[str, nn.Module | None]:
        return {str(number): each for number, each in enumerate(self.outermost) if not self._lies_in(each)}

    @_modules.setter
    def _modules(self, empty: Any) -> None:
        """`nn.Module` sets it at the start."""

    def _lies_in(self, module: nn.Module) -> bool:
        return module is self if isinstance(module, _Parts) else any(map(self._lies_in, module.children()))
