"""Choices that a caller gives by name or as an object, such as a likelihood."""

import numbers
from collections.abc import Mapping
from typing import ClassVar, TypeVar, cast

from bnncore.backend.records import Setting
from bnncore.backend.registry import backend_of, offers
from bnncore.errors import BackendError, BnnError, InvalidValueError


class Choice(Setting):
    """A setting with a `name` for messages, which is that of its class unless it gives one."""

    name: ClassVar[str]

    def __init_subclass__(cls, **options: object) -> None:
        super().__init_subclass__(**options)
        for base in cls.__bases__:
            if getattr(base, "__final__", False):
                raise InvalidValueError(
                    f"{cls.__name__} cannot be a subclass of {base.__name__}, whose closed forms "
                    "would ignore its methods. Subclass the interface in bnncore.extend."
                )
        if "name" not in vars(cls):
            cls.name = cls.__name__

    def _require_same(self, other: "Choice") -> None:
        """Refuse to add the summary of an`other` choice, or of this one with other settings."""
        if type(self) is not type(other):
            raise self._mismatch(f'Cannot add summaries of "{self.name}" and "{other.name}".')
        for key, own in vars(self).items():
            theirs = vars(other).get(key)
            if hasattr(own, "shape"):
                ops = backend_of(own)
                same = own.shape == getattr(theirs, "shape", None) and (
                    not ops.readable(own == theirs) or bool(ops.xp.all(own == theirs))
                )
            else:  # other objects, such as functions, may be copies that compare unequal
                same = not isinstance(own, numbers.Number | str | tuple | list) or own == theirs
            if not same:
                raise self._mismatch(
                    f'Cannot add summaries whose "{self.name}" differs in {key}: {own!r} and '
                    f"{theirs!r}."
                )

    def _mismatch(self, message: str) -> BnnError:
        return InvalidValueError(message)


C = TypeVar("C", bound=Choice)
# No plugin can take these. Other built-in names yield, so that adding one changes no program.
_RESERVED = frozenset(
    ["regression", "classification", "binary", "poisson", "student_t", "heteroscedastic"]
) | {"full", "qr", "diag", "kron", "ekfac", "lowrank"}


def _offered(argument: str, name: object, known: list[str], hook: str) -> tuple[str, object]:
    """The one plugin that offers this name, and its offer."""
    answers, faults = offers(hook)
    found = {}
    for plugin, answer in answers.items():
        if not isinstance(answer, Mapping):
            faults.append(f"Plugin {plugin!r} must return a mapping of names from {hook}.")
            continue
        known += answer
        if isinstance(name, str) and name in answer:
            found[plugin] = answer[name]
    if len(found) > 1:
        raise BackendError(
            f"The plugins {list(found)} all offer the {argument} {name!r}. Pass the object itself."
        )
    if not found:
        raise InvalidValueError(
            f"{argument} must be one of {tuple(dict.fromkeys(known))} or a "
            f"bnncore.extend.{argument.capitalize()}, not {name!r}. {' '.join(faults)}".strip()
        )
    return found.popitem()


def _is_taken(name: str, hook: str) -> bool:
    return any(isinstance(own, Mapping) and name in own for own in offers(hook)[0].values())


_is_taken._dynamo_marked_constant = True  # type: ignore[attr-defined]  # see `_name_for`


def choose(argument: str, given: object, kind: type[C], built_in: Mapping[str, C], hook: str) -> C:
    """The object that a name stands for, or the object itself."""
    if isinstance(given, kind):
        return given
    is_built_in = isinstance(given, str) and given in built_in
    if is_built_in and (given in _RESERVED or not _is_taken(cast("str", given), hook)):
        return built_in[cast("str", given)]
    if isinstance(given, type) and issubclass(given, kind):
        raise InvalidValueError(f"{argument} is a class. Pass an instance: {given.__name__}(...).")
    plugin, offer = _offered(argument, given, list(built_in), hook)
    if isinstance(offer, type) and issubclass(offer, kind):
        try:
            return offer()
        except TypeError as error:
            raise InvalidValueError(
                f"The {argument} {given!r} of plugin {plugin!r} cannot be made from its name "
                f"alone: {error}. Pass an instance of {offer.__name__}."
            ) from error
    if not isinstance(offer, kind):
        raise BackendError(
            f"Plugin {plugin!r} offers {offer!r} as the {argument} {given!r}, but that is no "
            f"{kind.__name__}."
        )
    return offer
