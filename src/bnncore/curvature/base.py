"""What every structure of curvature can do."""

from abc import ABC, abstractmethod
from typing import ClassVar

from bnncore.arrays.inputs import Call, first_false
from bnncore.arrays.memory import reserve
from bnncore.backend import backend_of
from bnncore.errors import NotPositiveDefiniteError, ShapeError
from bnncore.maths.linalg import nan_unless
from bnncore.operators.eigenbasis import Spectrum
from bnncore.operators.factor import Factor
from bnncore.typing import Array

USE_QR = 'fit with structure="qr"'
USE_DIAGONAL = 'Fit with structure="diag"'


class Curvature(ABC):
    """The Gauss-Newton matrix of one block, summed over rows. Two of them add with ``+``.

    Each structure has a class method ``gather(onto, jacobian, hessian, again)``, which adds a
    batch to `onto` (or starts from None). `again` marks more outputs of rows that are in already.
    """

    structure: ClassVar[str]

    @property
    @abstractmethod
    def size(self) -> int:
        """The number of parameters."""

    @abstractmethod
    def matrix(self) -> Array:
        """The dense ``(d, d)`` matrix that it stands for."""

    def witness(self) -> Array:
        """A small array that is finite if the curvature is."""
        return self.diagonal()

    @abstractmethod
    def diagonal(self) -> Array:
        """The diagonal of `matrix`, without forming it."""

    def missing(self) -> Array | None:
        """The largest eigenvalue that may have been dropped as rounding, if any may."""
        return None

    def is_singular(self) -> bool:
        """Whether it is known to be exactly singular, so that no number of digits would help."""
        squares = self.diagonal()
        return bool(backend_of(squares).xp.any(squares == 0))

    @abstractmethod
    def factor(self, call: Call, prior: Array, noise: Array, previous: Factor | None) -> Factor:
        """Factor ``curvature / noise + diag(prior)``, reusing `previous` where that is possible."""

    @abstractmethod
    def spectrum(self, prior: Array, factor: Factor) -> Spectrum:
        """A basis in which any multiple of `prior` can be added."""

    def eigenvalues(self, prior: Array, factor: Factor) -> Array:
        """The eigenvalues of the curvature relative to the prior. Zeros may be left out."""
        basis, prior = self.spectrum(prior, factor)
        return basis.eigenvalues() / prior

    def is_refined(self, before: Factor, after: Factor) -> bool:
        """Whether the factor for a new prior needed better `eigenvalues` than the old one had."""
        return False

    def _reserve_matrix(self, like: Array) -> None:
        reserve(f"The matrix over {self.size:,} parameters", (self.size, self.size), like, "")

    @abstractmethod
    def _merge(self, other: "Curvature") -> "Curvature":
        """The sum with a curvature of the same structure and size."""

    def __add__(self, other: "Curvature") -> "Curvature":
        if (self.structure, self.size) != (other.structure, other.size):
            raise ShapeError(
                f"Cannot add {other.structure} curvature of {other.size} parameters to "
                f"{self.structure} curvature of {self.size}."
            )
        return self._merge(other)


def singular(place: str) -> str:
    """The message for a failed pivot of a posterior precision. Its caller adds the advice."""
    return (
        f"The posterior precision is singular to working precision at {place}: in some direction, "
        "curvature and prior together are lost in rounding."
    )


def remedies(call: Call, block: Curvature, prior: Array) -> str:
    """What can make the precision of this block sound."""
    improper = bool(call.xp.any(prior == 0))
    if improper and block.is_singular():
        return "The data say nothing about that direction. Use a prior_precision above 0."
    needed = "a wider dtype than float64" if prior.dtype == call.xp.float64 else "float64"
    advice = f"It needs either {needed} or a larger prior_precision."
    if block.structure not in ("qr", "diag"):
        advice += f" Or {USE_QR}, which keeps twice the digits."
    if improper:
        advice += " If the Jacobian's columns are exactly dependent, only a prior above 0 helps."
    return advice


def require_pivots(call: Call, sound: Array, x: Array) -> Array:
    """Raise at the first pivot that is not sound; under a tracer, make all of `x` NaN."""
    if not call.reads(sound):
        return nan_unless(call.xp.all(sound), x)
    if not bool(call.xp.all(sound)):
        (index,) = first_false(call.ops, sound)
        raise NotPositiveDefiniteError(singular(f"pivot {index}"), index)
    return x
