"""Finds what a PyTorch module does that an export would silently drop.

An export records the operators of one run. It misses three things, and none raises a warning:

- A value that is read into Python, as by `torch.equal`, is frozen, with any branch on it.
- An `except` clause that the example does not reach is left out.
- The tracing exporter follows tensor objects and not their memory, so it loses an in-place edit
  that is made through one view and read through another.
"""

import inspect
from collections.abc import Iterator
from contextlib import AbstractContextManager, suppress
from types import CodeType
from typing import Any, NamedTuple, TypeAlias
from unittest.mock import patch

import torch
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

#: These copy a tensor's values out without running an operator.
COPIES = ("tolist", "numpy", "__array__", "__dlpack__", "__repr__", "__format__")
#: These read only a tensor's shape or type, so no value makes them fail.
METADATA = ("__get__", "__len__", "size", "dim", "numel", "stride", "is_contiguous")
#: TorchScript's export rewrites these in-place operators on a slice, which `x[i] = v` gives.
ASSIGNMENTS = ("aten::copy_", "aten::fill_", "aten::index_put_")

#: The calls in progress, each as its code and its position in that.
CallStack: TypeAlias = tuple[tuple[CodeType, int], ...]


class Audit(NamedTuple):
    """What a run of a module does with the values that depend on its input."""

    #: The names of the functions by which such values reach Python.
    python_reads: set[str]
    #: Whether a tensor is read after its memory was edited through another one.
    edits_alias: bool
    #: Whether such a value is assigned to a tensor's `.data`.
    assigns_data: bool
    #: The name of a function on such values whose failure the module would catch, if there is one.
    caught: str | None


def audit(module: torch.nn.Module, x: torch.Tensor) -> Audit:
    """Run the module on x and watch it.

    A call that may be inside a `try` is then made to fail in a run of its own. If the module still
    returns, it has a path that the export would not have.
    """
    operators = _Operators(x := x.clone())
    calls = _Calls(operators)
    with torch.no_grad(), data_as_detach():
        with operators, calls:
            y = module(x.clone())
        calls.note_reads(y)
        failures = (name for at, name in calls.guarded.items() if _survives(module, x, at))
        caught = next(failures, None)
    edits_alias = calls.edits_alias or any(map(_script_edits_view, module.modules()))
    return Audit(operators.reads, edits_alias, calls.assigns_data, caught)


def data_as_detach() -> AbstractContextManager[Any]:
    """Make `x.data` mean `x.detach()`. A trace takes only the first for a constant."""
    assign = vars(torch._C.TensorBase)["data"].__set__
    return patch.object(torch.Tensor, "data", property(torch.Tensor.detach, assign))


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


class _Calls(TorchFunctionMode):
    """Watches the module's own calls, above the operators that PyTorch builds them from."""

    def __init__(self, operators: _Operators) -> None:
        self._operators = operators
        self.edits_alias = self.assigns_data = False
        self.guarded: dict[CallStack, str] = {}
        # Views share a count of their edits. This is its value when each tensor was last used.
        self._versions: dict[int, tuple[torch.Tensor, int]] = {}

    def note_reads(self, values: Any) -> None:
        for x in _tensors(values):
            if id(x) in self._versions and self._versions[id(x)][1] != x._version:
                self.edits_alias = True

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name = getattr(func, "__name__", "")
        if name in METADATA:
            result = func(*args, **(kwargs or {}))
            if torch.is_tensor(result):  # A property such as `T` gives a view.
                self.note_reads(args)
            return self._remembered(result)
        self.note_reads((args, kwargs))
        if self._operators.is_variable((args, kwargs)):
            self.assigns_data |= name == "__set__"
            if name in COPIES:
                self._operators.reads.add(name)
            stack = tuple(_call_stack())
            if any(code.co_exceptiontable for code, _ in stack):
                self.guarded[stack] = name
        result = func(*args, **(kwargs or {}))
        edited = args[0] if name == "__setitem__" else None
        for x in _tensors((args, kwargs)):
            self._versions.setdefault(id(x), (x, x._version))
        return self._remembered((result, edited))[0]

    def _remembered(self, values: Any) -> Any:
        self._versions.update({id(x): (x, x._version) for x in _tensors(values)})
        return values


class _InjectedError(torch.linalg.LinAlgError, ValueError, IndexError, AssertionError):  # type: ignore[misc,name-defined]
    """An error of every kind that PyTorch raises for a tensor's values."""


class _Failing(TorchFunctionMode):
    """Makes the call at one place fail."""

    def __init__(self, at: CallStack) -> None:
        self._at, self.failed = at, False

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if not self.failed and tuple(_call_stack()) == self._at:
            self.failed = True
            raise _InjectedError
        return func(*args, **(kwargs or {}))


def _survives(module: torch.nn.Module, x: torch.Tensor, at: CallStack) -> bool:
    with suppress(Exception), _Failing(at) as failing:
        module(x.clone())
        return bool(failing.failed)
    return False


def _call_stack() -> Iterator[tuple[CodeType, int]]:
    """Yield the calls in progress inside the module, without PyTorch's own and ours."""
    frame = inspect.currentframe()
    while frame is not None and frame.f_code not in (audit.__code__, _survives.__code__):
        if not frame.f_code.co_filename.startswith((*torch.__path__, __file__)):
            yield frame.f_code, frame.f_lasti
        frame = frame.f_back


def _script_edits_view(module: torch.nn.Module) -> bool:
    """Tell whether TorchScript code, whose calls cannot be watched, edits a view in place."""
    if not (isinstance(module, torch.jit.ScriptModule) and hasattr(module, "forward")):
        return False
    blocks: list[Any] = [module.inlined_graph]
    for node in (node for block in blocks for node in block.nodes()):
        blocks += node.blocks()
        kind = node.kind()
        if kind.endswith("_") and not kind.endswith("__") and kind not in ASSIGNMENTS:
            target = next(node.inputs())
            neighbours = [target.node(), *(use.user for use in target.uses())]
            # A schema marks a result that shares an argument's memory as Tensor(a).
            viewed = any("(a)" in each.schema().partition("->")[2] for each in neighbours)
            if viewed or target.node().kind() == "prim::ListUnpack":
                return True
    return False


def _tensors(values: Any) -> list[torch.Tensor]:
    dense = (x for x in tree_leaves(values) if torch.is_tensor(x) and x.layout == torch.strided)
    return [x for x in dense if x.numel()]


def _address(x: torch.Tensor) -> int:
    return int(x.untyped_storage().data_ptr())
