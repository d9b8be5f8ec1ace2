"""Refusals."""

from functools import cache

from ._native import Error


class Mismatch(Error):
    """`check` found a difference between the tiles and eager torch."""


@cache
def _also(kind: type[Exception]) -> type[Error]:
    return type("Error", (Error, kind), {"__module__": "zellige"})


def refusal(cause: Exception, message: str) -> Error:
    """An `Error` that is also of the kind that torch raised, so that a model's own handlers still catch it."""
    kind = next(kind for kind in type(cause).__mro__ if kind.__module__ == "builtins")
    return Error(message) if issubclass(Error, kind) else _also(kind)(message)
