"""Named tuples that kernels hand to each other by address.

numba spells out a tuple at each call, in seven words for each array. For a pass's state that makes
hundreds of arguments, which take most of the time to compile. A kernel can only read the fields of
such a tuple: it cannot make, index or return one.
"""

import hashlib
from typing import Any, TypeVar

from llvmlite import ir
from numba import extending, types
from numba.core import cgutils
from numba.core.imputils import impl_ret_borrowed, lower_getattr_generic
from numba.core.typing.templates import AttributeTemplate, infer_getattr

Tuple = TypeVar("Tuple", bound=type[tuple[Any, ...]])


class _Address(types.Type):  # type: ignore[misc]
    def __init__(self, content: Any) -> None:
        self.content, self.types = content, (content,)
        # The name goes into each kernel's symbol, where the whole of it would fill pages.
        digest = hashlib.sha256(str(content).encode()).hexdigest()[:16]
        super().__init__(f"{content.instance_class.__name__}_{digest}")


def by_address(named_tuple: Tuple) -> Tuple:
    """A class decorator."""

    def typeof(value: tuple[Any, ...], context: Any) -> _Address:
        members = [extending.typeof_impl(member, context) for member in value]
        return _Address(types.BaseTuple.from_types(members, named_tuple))

    extending.typeof_impl.register(named_tuple)(typeof)
    return named_tuple


def _model(manager: Any, address: _Address) -> Any:
    pointer = manager.lookup(address.content).get_value_type().as_pointer()
    return extending.models.PrimitiveModel(manager, address, pointer)


def _fill(place: Any, kind: Any, value: Any, c: Any) -> None:
    """Write a Python value's native form in place. `typeof` has checked it, so this cannot fail."""
    if isinstance(kind, types.Array):
        # No reference is counted, since the caller's tuple holds the array throughout.
        form = ir.FunctionType(ir.IntType(32), [c.pyapi.pyobj, c.pyapi.voidptr])
        adapt = cgutils.get_or_insert_function(c.builder.module, form, "numba_adapt_ndarray")
        c.builder.call(adapt, [value, c.builder.bitcast(place, c.pyapi.voidptr)])
    elif isinstance(kind, types.BaseTuple):
        for k, member in enumerate(kind):
            field = cgutils.gep_inbounds(c.builder, place, 0, k)
            _fill(field, member, c.pyapi.tuple_getitem(value, k), c)
    else:
        assert isinstance(kind, types.Number | _Address), f"{kind} cannot be handed over by address"
        c.builder.store(c.unbox(kind, value).value, place)


def _unbox(address: _Address, value: Any, c: Any) -> Any:
    """The tuple lies in the frame of the entry from Python, which outlives every kernel's."""
    place = cgutils.alloca_once(c.builder, c.context.get_value_type(address.content))
    _fill(place, address.content, value, c)
    return extending.NativeValue(place)


class _Fields(AttributeTemplate):  # type: ignore[misc]
    key = _Address

    def generic_resolve(self, address: _Address, name: str) -> Any:
        return dict(zip(address.content.fields, address.content, strict=True)).get(name)


def _load(builder: Any, pointer: Any) -> Any:
    """Word by word, each marked as constant, so that no store in a loop makes it be read again."""
    kind = pointer.type.pointee
    if not isinstance(kind, ir.Aggregate):
        word = builder.load(pointer)
        word.set_metadata("invariant.load", builder.module.add_metadata([]))
        return word
    whole = kind(ir.Undefined)
    for k in range(len(kind.elements)):
        part = _load(builder, cgutils.gep_inbounds(builder, pointer, 0, k))
        whole = builder.insert_value(whole, part, k)
    return whole


def _field(context: Any, builder: Any, address: _Address, pointer: Any, name: str) -> Any:
    k = address.content.fields.index(name)
    value = _load(builder, cgutils.gep_inbounds(builder, pointer, 0, k))
    return impl_ret_borrowed(context, builder, address.content[k], value)


extending.register_model(_Address)(_model)
extending.unbox(_Address)(_unbox)
infer_getattr(_Fields)
lower_getattr_generic(_Address)(_field)
