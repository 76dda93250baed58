"""Finds where a module turns values that depend on its input into Python's.

A trace freezes such a value, and any branch on it. Some, as `torch.equal`, raise no warning.
"""

from contextlib import AbstractContextManager
from typing import Any
from unittest.mock import patch

import torch
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

#: These copy a tensor's values out without running an operator.
COPIES = ("tolist", "numpy", "__array__", "__dlpack__", "__repr__", "__format__")


class _Operators(TorchDispatchMode):
    """Follows the input through memory, so that views and writes in place carry it too."""

    def __init__(self, x: torch.Tensor) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self.reads: set[str] = set()
        # Each tensor is kept, so that its address is not used again.
        self._variable = {_address(x): x}

    def is_variable(self, arguments: Any) -> bool:
        return any(_address(x) in self._variable for x in _tensors(arguments))

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result, name = func(*args, **(kwargs or {})), func.overloadpacket.__name__
        shape_only = name.startswith("new_") or name.endswith("_like")
        if not shape_only and self.is_variable((args, kwargs)):
            self._variable.update({_address(y): y for y in _tensors(result)})
            if torch.Tag.data_dependent_output in func.tags:
                self.reads.add(name)
        return result


class _Copies(TorchFunctionMode):
    def __init__(self, operators: _Operators) -> None:
        self._operators = operators

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name = getattr(func, "__name__", "")
        if name in COPIES and self._operators.is_variable(args):
            self._operators.reads.add(name)
        return func(*args, **(kwargs or {}))


def data_as_detach() -> AbstractContextManager[Any]:
    """A trace takes `x.data` for a constant, but follows `x.detach()`, with the same values."""
    assign = vars(torch._C.TensorBase)["data"].__set__
    return patch.object(torch.Tensor, "data", property(torch.Tensor.detach, assign))


def _tensors(values: Any) -> list[torch.Tensor]:
    dense = (x for x in tree_leaves(values) if torch.is_tensor(x) and x.layout == torch.strided)
    return [x for x in dense if x.numel()]


def _address(x: torch.Tensor) -> int:
    return int(x.untyped_storage().data_ptr())


def python_reads(module: torch.nn.Module, x: torch.Tensor) -> set[str]:
    """The names of the functions by which values that depend on x reach Python."""
    with torch.no_grad(), _Operators(x) as operators, _Copies(operators):
        module(x)
    reads: set[str] = operators.reads
    return reads
