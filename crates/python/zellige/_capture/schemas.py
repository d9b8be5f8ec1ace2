"""What an op's schema says about how to capture it."""

from dataclasses import dataclass
from functools import cache
from typing import Any

import torch

from .._native import OPS

COMPOSITE = torch._C.DispatchKey.CompositeImplicitAutograd

# These overloads share their name with an op that the recorder knows, and mean something else.
_NAMESAKES = {"aten::view.dtype"}


@dataclass(frozen=True)
class Schema:
    # The name that the recorder and profiles know the op by.
    name: str
    parameters: tuple[str, ...]
    defaults: dict[str, Any]
    # The keyword arguments that results are written to.
    outs: tuple[str, ...]
    is_primitive: bool
    is_composite: bool
    is_view: bool
    writes_self: bool
    # It changes the sizes or strides of `self`, and not the elements.
    reshapes_self: bool

    def by_name(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> dict[str, Any]:
        return self.defaults | dict(zip(self.parameters, args)) | kwargs


@cache
def schema_of(op: Any) -> Schema:
    schema = op._schema
    short = schema.name.partition("::")[2]
    name = short if op.namespace == "aten" else f"{op.namespace}_{short}"
    written = [argument for argument in schema.arguments if argument.alias_info and argument.alias_info.is_write]
    writes_self = name.endswith("_") and any(not argument.kwarg_only for argument in written)
    return Schema(
        name=name,
        parameters=tuple(argument.name for argument in schema.arguments),
        defaults={
            argument.name: argument.default_value for argument in schema.arguments if argument.has_default_value()
        },
        outs=tuple(argument.name for argument in written if argument.kwarg_only),
        is_primitive=name in OPS and op.name() not in _NAMESAKES,
        is_composite=torch._C._dispatch_has_kernel(op.name())
        and torch._C._dispatch_has_kernel_for_dispatch_key(op.name(), COMPOSITE),
        is_view=op.is_view or name == "_unsafe_view",
        writes_self=writes_self,
        reshapes_self=writes_self and torch.Tag.inplace_view in op.tags,
    )


def _inputs(op: Any) -> list[tuple[str, str]]:
    """The arguments that an op shares with its in-place and `out=` forms."""
    arguments = op._schema.arguments
    return [(argument.name, str(argument.type)) for argument in arguments if not argument.kwarg_only]


@cache
def functional(op: Any) -> Any:
    """The op that returns what an in-place or `out=` op writes, if there is one."""
    schema = schema_of(op)
    name = schema.name
    if schema.writes_self:
        name = f"__{name[3:]}" if name.startswith("__i") else name[:-1]
    packet = getattr(torch.ops.aten, name, None)
    overloads = [getattr(packet, overload) for overload in packet.overloads()] if packet else []
    keywords = set(schema.parameters) - set(schema.outs)
    alike = (
        other
        for other in overloads
        if _inputs(other) == _inputs(op) and not schema_of(other).outs and keywords <= set(schema_of(other).parameters)
    )
    return next(alike, packet)
