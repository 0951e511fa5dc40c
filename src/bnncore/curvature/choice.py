"""From the argument ``structure=`` to the structure of each block."""

from collections.abc import Sequence
from typing import Literal, TypeAlias

from bnncore.backend.choices import choose
from bnncore.curvature.base import Structure
from bnncore.curvature.diagonal import Diagonal
from bnncore.curvature.ekfac import CorrectedKronecker
from bnncore.curvature.full import Full
from bnncore.curvature.kronecker import Kronecker
from bnncore.curvature.lowrank import LowRank
from bnncore.curvature.qr import QR
from bnncore.errors import InvalidValueError

StructureLike: TypeAlias = (
    Literal["kron", "ekfac", "diag", "full", "qr", "lowrank"] | str | Structure
)
"""A built-in name, a name that a plugin offers, or an object."""

_BUILT_IN: dict[str, Structure] = {
    own.name: own
    for own in (Kronecker(), CorrectedKronecker(), Diagonal(), Full(), QR(), LowRank())
}


def find_structure(given: StructureLike) -> Structure:
    """The structure of that name, or that object."""
    return choose("structure", given, Structure, _BUILT_IN, "bnncore_structures")  # type: ignore[type-abstract]


def block_structures(structure: Structure, factored: Sequence[bool]) -> tuple[Structure, ...]:
    """The structure of each block, for layers that have Kronecker factors or not."""
    if structure.couples_layers:
        return (structure,)
    return tuple(structure if own else structure.for_dense() for own in factored)


def require_additive(structures: Sequence[Structure]) -> None:
    """Refuse to add to curvature whose later passes were built on the rows of its first."""
    for structure in structures:
        if structure.passes > 1:
            raise InvalidValueError(
                f'"{structure.name}" curvature does not add over batches, since it reads the data '
                f"{structure.passes} times. Fit it once on all the data, or use "
                'structure="kron", "diag" or "full".'
            )
