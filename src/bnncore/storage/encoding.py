"""Records as a JSON tree beside a table of arrays. The tree names types, but holds no code."""

import dataclasses
import typing
from collections.abc import Mapping
from typing import Any, TypeAlias

from bnncore.backend.hooks import EXTENSION_HOOKS
from bnncore.backend.records import BUILT_IN, RECORDS, TAGS, Setting
from bnncore.backend.registry import offers
from bnncore.errors import FormatError, InvalidValueError
from bnncore.typing import Array

Tree: TypeAlias = "str | list[Tree] | dict[str, Any] | None"
"""The name of an array, a tuple, a record or dict, or None, in a form that JSON can hold."""


def encode(obj: object) -> tuple[Tree, dict[str, Array]]:
    """Split an object into a tree and the arrays that it names. A shared array is stored once."""
    found: dict[int, tuple[str, Array]] = {}
    return _tree(obj, "root", found), dict(found.values())


def _tree(value: Any, path: str, found: dict[int, tuple[str, Array]]) -> Tree:
    """The tree of a `value`. Its arrays are added to `found`, with their names, by their ids."""
    if value is None:
        return None
    if type(value) in RECORDS:
        tag, field_names, static, _ = RECORDS[type(value)]
        fields = [(name, getattr(value, name)) for name in field_names]
        return {
            "type": tag,
            "settings": {k: v for k, v in fields if k in static},
            "fields": {k: _tree(v, f"{path}.{k}", found) for k, v in fields if k not in static},
        }
    if isinstance(value, Setting):
        raise InvalidValueError(
            f"{type(value).__name__} is a plain class, so it cannot be saved or sent to "
            "another rank. Declare it with @bnncore.extend.record."
        )
    if isinstance(value, tuple):
        return [_tree(item, f"{path}.{index}", found) for index, item in enumerate(value)]
    if isinstance(value, dict):
        items = enumerate(value.items())
        return {"items": [[key, _tree(x, f"{path}.{index}", found)] for index, (key, x) in items]}
    return found.setdefault(id(value), (path, value))[0]


def _frozen(value: object) -> object:
    """A setting with its lists turned back into tuples, so that it is hashable."""
    return tuple(_frozen(item) for item in value) if isinstance(value, list | tuple) else value


def _class_with_tag(tag: str) -> type:
    """The record with this tag. A file never decides what is imported; only plugins do."""
    tag = tag if "." in tag else BUILT_IN + tag  # version 1 has the bare names
    if tag not in TAGS:
        for hook in EXTENSION_HOOKS:  # a plugin may declare its records only when it is asked
            offers(hook)
    if tag not in TAGS:
        raise FormatError(
            f"it holds a record of the type {tag!r}, which no imported package declares. Install "
            "and import the package that wrote it."
        )
    return TAGS[tag]


def decode(tree: Tree, arrays: Mapping[str, Array]) -> Any:
    """Undo `encode`. A tree that does not fit its types or arrays raises a built-in error."""
    if tree is None:
        return None
    if isinstance(tree, str):
        return arrays[tree]
    if isinstance(tree, list):
        return tuple(decode(item, arrays) for item in tree)
    if "items" in tree:
        return {key: decode(item, arrays) for key, item in tree["items"]}
    cls = _class_with_tag(tree["type"])
    fields = {name: decode(item, arrays) for name, item in tree["fields"].items()}
    obj = cls(**fields, **{name: _frozen(value) for name, value in tree["settings"].items()})
    _check_fields(obj)
    return obj


def _required_class(annotation: object) -> type | None:
    """The class that a field's value must have, or None if its annotation names no single one."""
    origin = typing.get_origin(annotation)
    if isinstance(origin, type) and typing.Generic in origin.__mro__:  # such as Scaling[A]
        annotation = origin
    if (
        not isinstance(annotation, type)
        or annotation is Any
        or typing.Protocol in annotation.__bases__
    ):
        return None
    return annotation


def _check_fields(obj: object) -> None:
    """Check a record against the types and the shapes that its class declares."""
    cls, sizes = type(obj), dict[str, int]()
    for field in dataclasses.fields(cls):  # type: ignore[arg-type]
        value, kind = getattr(obj, field.name), field.type
        items = (value,)
        if typing.get_origin(kind) is tuple:
            kind, items = typing.get_args(kind)[0], value
        if required := _required_class(kind):
            for item in items:
                if not isinstance(item, required):
                    raise TypeError(f"{cls.__name__}.{field.name} holds a {type(item).__name__}")
    for name, pattern in RECORDS[cls].axes.items():
        shape, labels = tuple(getattr(obj, name).shape), pattern.split()
        if pattern.endswith("?"):
            labels = pattern[:-1].split()[: max(len(shape), len(labels) - 1)]
        if labels[:1] == ["..."]:
            labels = labels[1:]
            shape = shape[len(shape) - len(labels) :]
        wanted = tuple(
            int(label) if label.isdigit() else sizes.setdefault(label, size)
            for label, size in zip(labels, shape, strict=False)
        )
        if len(labels) != len(shape) or wanted != shape:
            raise ValueError(f"{cls.__name__}.{name} has shape {shape}, which is not ({pattern})")
    if hasattr(obj, "check_consistent"):
        obj.check_consistent()
