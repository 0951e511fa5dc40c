"""Immutable result types, described once for tracers, storage and all-reduce."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass, fields
from typing import Any, NamedTuple, TypeVar, dataclass_transform

T = TypeVar("T")


class Layout(NamedTuple):
    """A record's fields that hold no arrays, and the named axes of its array fields."""

    static: tuple[str, ...]
    axes: dict[str, str]


RECORDS: dict[type, Layout] = {}


@dataclass_transform(frozen_default=True, eq_default=False)
def record(static: tuple[str, ...] = (), **axes: str) -> Callable[[type[T]], type[T]]:
    """Make a frozen dataclass. ``lower="d d"`` declares a field's shape, which `load` checks."""

    def decorate(cls: type[T]) -> type[T]:
        RECORDS[cls] = Layout(static, axes)
        return dataclass(frozen=True, eq=False)(cls)

    return decorate


def flatten(obj: Any) -> tuple[list[Any], Any]:
    """Split a record into the fields that hold arrays and a hashable rest."""
    static = RECORDS[type(obj)].static
    values = {field.name: getattr(obj, field.name) for field in fields(obj)}
    traced = tuple(k for k, v in values.items() if k not in static and v is not None)
    rest = tuple((k, v) for k, v in values.items() if k not in traced)
    return [values[k] for k in traced], (type(obj), traced, rest)


def unflatten(context: Any, children: Iterable[Any]) -> Any:
    """Undo `flatten`."""
    cls, traced, rest = context
    return cls(**dict(zip(traced, children, strict=True)), **dict(rest))
