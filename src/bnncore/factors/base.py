"""The factorisation of a posterior precision ``H = curvature / noise + diag(prior)``."""

from abc import ABC, abstractmethod
from typing import Any, ClassVar, NamedTuple

from bnncore.backend import backend_of
from bnncore.backend.inputs import Call, first_false
from bnncore.backend.memory import CHUNK
from bnncore.errors import NotPositiveDefiniteError
from bnncore.maths.laplace import singular
from bnncore.maths.linalg import add_up, identity, nan_unless, transpose
from bnncore.typing import Array


class Basis(ABC):
    """A linear map from a block's ``d`` parameters to ``m`` independent coordinates."""

    is_identity: ClassVar[bool] = False

    @property
    @abstractmethod
    def size(self) -> int:
        """The number of parameters."""

    @abstractmethod
    def eigenvalues(self) -> Array:
        """Return the curvature along each coordinate, ``(m,)``."""

    @abstractmethod
    def rotate(self, gradients: Array) -> Array:
        """Turn `gradients` ``(..., d)`` in the parameters into gradients ``(..., m)``."""

    @abstractmethod
    def unrotate(self, coordinates: Array) -> Array:
        """Turn `coordinates` ``(count, m)`` into parameters ``(count, d)``."""

    @abstractmethod
    def marginals(self, variances: Array) -> Array:
        """Turn the coordinates' `variances` ``(m,)`` into those of the parameters, ``(d,)``."""

    def log_det(self) -> Array | float:
        """Return what the map's own scaling adds to ``log det H``."""
        return 0.0

    def kronecker_vectors(self) -> tuple[Array, Array] | None:
        """Return the bases of a layer's inputs and outputs, if this is their Kronecker product.

        Each has its vectors in columns, or is a vector of ones, which stands for the identity.
        """
        return None


class Spectrum(NamedTuple):
    """A basis, and the prior precision along its coordinates."""

    basis: Basis
    prior: Array | float


class Factor(ABC):
    """A positive-definite matrix ``H``, factored as ``H^-1 = W'W``.

    ``W`` is ``(draw_size, size)``. A subclass applies it in `whiten` and its transpose in `color`,
    and everything else follows from those. Declare the subclass with `record` so that it saves.
    """

    @property
    @abstractmethod
    def size(self) -> int:
        """The number of parameters, ``d``."""

    @property
    def draw_size(self) -> int:
        """The number of standard normals that one draw takes."""
        return self.size

    @abstractmethod
    def log_det(self) -> Array:
        """Return ``log det H``, of shape ``()``."""

    @abstractmethod
    def whiten(self, rows: Array) -> tuple[Array, list[Array]]:
        """Multiply by ``W'`` from the right.

        Parameters
        ----------
        rows
            ``(n, d)``.

        Returns
        -------
        ``(scale, parts)``, such that the parts side by side, times ``sqrt(scale)``, are
        ``rows W'``. So ``rows H^-1 rows'`` is ``scale`` times the sum of ``part part'``.
        """

    @abstractmethod
    def color(self, draws: Array) -> Array:
        """Multiply by ``W`` from the right.

        Parameters
        ----------
        draws
            Standard normals, ``(count, draw_size)``.

        Returns
        -------
        Draws from ``N(0, H^-1)``, ``(count, d)``.
        """

    @abstractmethod
    def marginals(self) -> Array:
        """Return the diagonal of ``H^-1``, ``(d,)``."""

    def solve(self, b: Array) -> Array:
        """Solve ``H x = b``.

        Parameters
        ----------
        b
            ``(d,)`` or ``(d, k)``.

        Returns
        -------
        ``x``, in the shape of `b`.
        """
        xp = backend_of(b).xp
        scale, parts = self.whiten(b[None, :] if b.ndim == 1 else transpose(b))
        rows = xp.sqrt(scale) * self.color(xp.concat(parts, axis=1))
        return rows[0, :] if b.ndim == 1 else transpose(rows)

    def covariance(self, like: Array) -> Array:
        """Return ``H^-1``, ``(d, d)``, with the dtype and device of the array `like`."""
        scale, parts = self.whiten(identity(self.size, like))
        return scale * add_up(backend_of(like).gram(transpose(part)) for part in parts)

    # What follows lets predictions take shortcuts. The defaults offer none.

    def diagonal_form(self) -> tuple[Basis, Array] | None:
        """Return a basis in which ``H`` is diagonal, with the variances, if those are held."""
        return None

    def _variances(self, jacobian: Any, centre: Any) -> Array | None:
        """``Jacobian.variances``, if the factor has a way of its own."""
        return None

    def _root(self, jacobian: Any, joint: bool) -> Array | None:
        """The only one of ``Jacobian.roots``, if the factor has a way of its own."""
        return None

    def root_columns(self, width: int) -> list[Array] | None:
        """Return ``W`` in runs of `width` columns without their leading zero rows, if cheap."""
        return None

    def updated(self, call: Call, rows: Array) -> "Factor | None":
        """Return the factor with ``rows' rows`` added to the curvature, if it can be updated."""
        return None

    def updates_cheaply(self, count: int) -> bool:
        """Say whether `updated` with `count` rows costs less than factoring afresh."""
        return True

    def piece_entries(self) -> int:
        """Return the number of entries that `whiten` should be given at a time."""
        return CHUNK


def require_pivots(call: Call, sound: Array, x: Array) -> Array:
    """Raise at the first pivot that is not sound; under a tracer, make all of `x` NaN."""
    if not call.reads(sound):
        return nan_unless(call.xp.all(sound), x)
    if not call.ops.all_true(sound):
        (index,) = first_false(call.ops, sound)
        raise NotPositiveDefiniteError(singular(f"pivot {index}"), index)
    return x
