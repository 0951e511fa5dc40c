"""Immutable result types, described once for tracers, storage and all-reduce."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass, field, fields
from typing import NamedTuple, TypeAlias, TypeVar, dataclass_transform, overload

from bnncore.backend.pickles import stored, tag_of
from bnncore.errors import InvalidValueError

T = TypeVar("T")
Context: TypeAlias = tuple[type, tuple[str, ...], tuple[tuple[str, object], ...]]

BUILT_IN = "bnncore."
_SCALARS = {spelling for kind in (int, float, str, bool) for spelling in (kind, kind.__name__)}


class Declaration(NamedTuple):
    """A record's name in files, its fields, those of them that are settings, and their shapes."""

    tag: str
    fields: tuple[str, ...]
    static: tuple[str, ...]
    axes: dict[str, str]


@stored
class Setting:
    """A choice that a record may hold, such as a likelihood.

    It need not be a record itself. Tracers then treat it as a constant, and it cannot be saved.
    """


RECORDS: dict[type, Declaration] = {}
TAGS: dict[str, type] = {}
WATCHERS: list[Callable[[type], None]] = []
"""Functions that are called with each record class when it is declared."""


def _path(cls: type) -> str:
    return f"{cls.__module__}.{cls.__qualname__}"


def _claim_tags(cls: type, tags: tuple[str, ...]) -> None:
    for tag in tags:
        foreign = not cls.__module__.startswith(BUILT_IN)
        if not isinstance(tag, str) or "." not in tag or (foreign and tag.startswith(BUILT_IN)):
            raise InvalidValueError(
                f"The record {_path(cls)} cannot have the tag {tag!r}. Start a tag with the name "
                f'of your own package, as in "my_package.{cls.__name__}".'
            )
        # A class that is declared again, as in a notebook, replaces the earlier one.
        if _path(TAGS.get(tag, cls)) != _path(cls):
            raise InvalidValueError(
                f"The record {_path(cls)} cannot have the tag {tag!r}, which {_path(TAGS[tag])} "
                "has already."
            )
    TAGS.update(dict.fromkeys(tags, cls))


@overload
def record(static: type[T], /) -> type[T]: ...
@overload
def record(
    static: tuple[str, ...] = (),
    *,
    tag: str | None = None,
    aliases: tuple[str, ...] = (),
    **axes: str,
) -> Callable[[type[T]], type[T]]: ...
@dataclass_transform(frozen_default=True, eq_default=False, field_specifiers=(field,))
def record(
    static: tuple[str, ...] | type[T] = (),
    *,
    tag: str | None = None,
    aliases: tuple[str, ...] = (),
    **axes: str,
) -> type[T] | Callable[[type[T]], type[T]]:
    """Make a class a frozen dataclass that can be saved, moved between backends and traced.

    A field may hold an array, None, another record, or a tuple or dict of these. Fields that are
    annotated ``int``, ``float``, ``str`` or ``bool`` are settings, and are stored as JSON.

    Parameters
    ----------
    static
        The names of further fields that are settings.
    tag
        The class's name in saved files. The default is its module and name, so give a tag if the
        class may move. It must be unique, and start with the name of your package.
    aliases
        Earlier tags, whose files should still open.
    axes
        The shapes of array fields, such as ``lower="d d"``, which `bnncore.load` checks. A last
        axis that is written ``d?`` may be absent.

    Returns
    -------
    A class decorator. With no arguments, ``@record`` and ``@record()`` are the same.

    Examples
    --------
    >>> @record(tag="example.Moments", mean="d", covariance="d d")
    ... class Moments:
    ...     mean: "Array"
    ...     covariance: "Array"
    ...     count: int = 1
    """
    if isinstance(static, type):
        return record()(static)
    named = static

    def decorate(cls: type[T]) -> type[T]:
        declared = fields(dataclass(frozen=True, eq=False)(cls))  # type: ignore[arg-type]
        kinds = {own.name: own.type for own in declared}
        if unknown := {*named, *axes} - set(kinds):
            raise InvalidValueError(f"The record {_path(cls)} has no fields {sorted(unknown)}.")
        parent = next((RECORDS[base] for base in cls.__mro__ if base in RECORDS), None)
        settings = {*named, *(parent.static if parent else ())}
        own = BUILT_IN + cls.__name__ if cls.__module__.startswith(BUILT_IN) else _path(cls)
        _claim_tags(cls, (tag or own, *aliases))
        RECORDS[cls] = Declaration(
            tag or own,
            tuple(kinds),
            tuple(name for name, kind in kinds.items() if name in settings or kind in _SCALARS),
            (parent.axes if parent else {}) | axes,
        )
        for watcher in WATCHERS:
            watcher(cls)
        return stored(cls) if tag_of(cls) else cls

    return decorate


def is_constant(value: object) -> bool:
    """Whether a value in a record is one that holds no arrays: None, or a plain `Setting`."""
    return value is None or (isinstance(value, Setting) and type(value) not in RECORDS)


def flatten(obj: object) -> tuple[list[object], Context]:
    """Split a record into the fields that hold arrays, and a hashable context with the others."""
    declared = RECORDS[type(obj)]
    values = {name: getattr(obj, name) for name in declared.fields}
    traced = tuple(k for k, v in values.items() if k not in declared.static and not is_constant(v))
    rest = tuple((k, v) for k, v in values.items() if k not in traced)
    return [values[k] for k in traced], (type(obj), traced, rest)


def field_names(context: Context) -> tuple[str, ...]:
    """Name the children of a flattened record, for a tracer whose paths can show names.

    Parameters
    ----------
    context
        The second result of the ``flatten`` that ``bnncore_register_record`` is given.

    Returns
    -------
    The field that each child came from, in order.
    """
    return context[1]


def unflatten(context: Context, children: Iterable[object]) -> object:
    """Undo `flatten`."""
    cls, traced, rest = context
    return cls(**dict(zip(traced, children, strict=True)), **dict(rest))
