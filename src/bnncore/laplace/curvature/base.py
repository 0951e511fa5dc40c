"""What every structure of curvature can do."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import ClassVar

from bnncore.backend import Array
from bnncore.errors import NotPositiveDefiniteError, ShapeError
from bnncore.inputs import Call, first_false
from bnncore.laplace.factors import Factor
from bnncore.laplace.spectral import Spectrum
from bnncore.linalg import nan_unless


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

    @abstractmethod
    def witness(self) -> Array:
        """A small array that is finite if the curvature is."""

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


def singular(advice: str) -> Callable[[str], str]:
    """The message for a failed pivot of a posterior precision."""
    return lambda place: (
        f"The posterior precision is singular to working precision at {place}: in some direction, "
        f"curvature and prior together are lost in rounding. Use {advice}float64 or a larger "
        "prior_precision."
    )


def require_pivots(call: Call, sound: Array, x: Array, advice: str = "") -> Array:
    """Raise at the first pivot that is not sound; under a tracer, make all of `x` NaN."""
    if not call.reads(sound):
        return nan_unless(call.xp.all(sound), x)
    if not bool(call.xp.all(sound)):
        (index,) = first_false(call.ops, sound)
        raise NotPositiveDefiniteError(singular(advice)(f"pivot {index}"), index)
    return x
