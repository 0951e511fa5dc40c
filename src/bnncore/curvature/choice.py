"""From the argument ``structure=`` to the structure of each block."""

import itertools
from collections.abc import Collection, Mapping, Sequence
from typing import Literal, TypeAlias

from bnncore.backend.choices import choose
from bnncore.curvature.base import Structure
from bnncore.curvature.diagonal import Diagonal
from bnncore.curvature.ekfac import CorrectedKronecker
from bnncore.curvature.full import Full
from bnncore.curvature.kernel import Kernel
from bnncore.curvature.kronecker import Kronecker
from bnncore.curvature.lowrank import LowRank
from bnncore.curvature.qr import QR
from bnncore.errors import BnnError, InvalidValueError
from bnncore.maths.layout import Layers, Layout

_One: TypeAlias = (
    Literal["kron", "ekfac", "diag", "full", "qr", "lowrank", "kernel"] | str | Structure
)
StructureLike: TypeAlias = _One | Mapping[str, _One]
"""A built-in name, a name that a plugin offers, an object, or a mapping of those by layer."""

REST = "*"
"""The key of the structure for the layers that no other key names."""

_BUILT_IN: dict[str, Structure] = {
    own.name: own
    for own in (Kronecker(), CorrectedKronecker(), Diagonal(), Full(), QR(), LowRank(), Kernel())
}


def find_structure(given: _One) -> Structure:
    """The structure of that name, or that object."""
    return choose("structure", given, Structure, _BUILT_IN, "bnncore_structures")  # type: ignore[type-abstract]


def find_structures(given: StructureLike, default: str) -> dict[str, Structure]:
    """The structure for each key. That of the `REST` is the `default` unless it is given."""
    named = {REST: default, **given} if isinstance(given, Mapping) else {REST: given}
    if odd := [key for key in named if not isinstance(key, str)]:
        raise InvalidValueError(
            f'The keys of structure must be names of layers, or "{REST}" for the rest, not {odd}.'
        )
    return {key: find_structure(own) for key, own in named.items()}


def covers(key: str, name: str) -> bool:
    return name == key or name.startswith((f"{key}.", f"{key}/"))


def _require_known(keys: Collection[str], names: Collection[str]) -> None:
    for key in keys:
        if key != REST and not any(covers(key, name) for name in names):
            import difflib

            close = difflib.get_close_matches(key, names, n=5, cutoff=0.3) or list(names)[:5]
            raise InvalidValueError(
                f"structure has the name {key!r}, which is not among those that are fitted. Give "
                f'names such as {close} or the modules that hold them, and "{REST}" for the rest.'
            )


def _key_of(names: Collection[str], structures: Mapping[str, Structure]) -> str:
    """The closest key that covers one of a layer's `names`."""
    keys = [key for key in structures if key != REST and any(covers(key, x) for x in names)]
    keys = [key for key in keys if not any(covers(key, other) for other in set(keys) - {key})]
    for key in keys[1:]:
        try:
            structures[keys[0]]._require_same(structures[key])
        except BnnError:
            raise InvalidValueError(
                f"structure differs for {keys[0]!r} and {key!r}, but they are one layer, which has "
                "one structure. Name only one of them."
            ) from None
    return keys[0] if keys else REST


def plan_blocks(
    structures: Mapping[str, Structure],
    layers: Layers,
    factored: Sequence[bool],
    names: Sequence[Collection[str]] | None = None,
) -> tuple[Layout, tuple[Structure, ...]]:
    """The blocks and their structures, for layers that have Kronecker factors or not.

    `structures` is what `find_structures` gave, and `names` has all the names of each layer. A
    structure that couples layers makes one block of each run of layers that its key covers.
    """
    names = names or [[name] for name, _ in layers]
    _require_known(structures, dict.fromkeys(name for own in names for name in own))
    keys, chosen = [_key_of(own, structures) for own in names], []
    blocks: list[Layers] = []  # torch.compile cannot trace list[Layers]()
    for key, group in itertools.groupby(range(len(layers)), key=lambda k: keys[k]):
        run, structure = list(group), structures[key]
        if structure.couples_layers:
            blocks.append(tuple(layers[k] for k in run))
            chosen.append(structure)
        else:
            blocks += [(layers[k],) for k in run]
            chosen += [structure if factored[k] else structure.for_dense() for k in run]
    return Layout(tuple(blocks)), tuple(chosen)


def require_additive(structures: Sequence[Structure]) -> None:
    """Refuse to add to curvature whose later passes were built on the rows of its first."""
    for structure in structures:
        if structure.passes > 1:
            raise InvalidValueError(
                f'"{structure.name}" curvature does not add over batches, since it reads the data '
                f"{structure.passes} times. Fit it once on all the data, or use "
                'structure="kron", "diag" or "full".'
            )
