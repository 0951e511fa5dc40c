"""Curvature as a linear operator: what the posterior asks of a structured matrix."""

import functools
from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import Any, ClassVar, cast, final

from bnncore.backend import backend_of
from bnncore.backend.inputs import Call, accept, broadcastable
from bnncore.backend.memory import CHUNK, chunks, reserve
from bnncore.backend.records import record
from bnncore.factors.base import Factor, Spectrum
from bnncore.factors.spectral import Rotation
from bnncore.factors.triangular import TriangularFactor
from bnncore.maths import linalg
from bnncore.maths.decompositions import is_graded, precise_eigh, precise_eigvalsh
from bnncore.maths.laplace import precision_factor
from bnncore.maths.linalg import concat, identity, semidefinite
from bnncore.typing import Array, ArrayLike

USE_DIAGONAL = 'Fit with structure="diag" (on arrays, by Summary.of and from_summary)'
_USE_QR = (
    ' Or fit by QR, which keeps twice the digits: solver="qr" if the fit takes a solver, and '
    'otherwise structure="qr".'
)


class Operator(ABC):
    """A symmetric positive-semidefinite ``(d, d)`` matrix in a structured form.

    A subclass needs only ``@`` and `diagonal`. The other methods then go through the dense matrix,
    so override those that the structure makes cheaper.

    Attributes
    ----------
    squares_condition
        Whether it holds products such as ``J'J``, which have half the digits of ``J``.
    is_truncated
        Whether it keeps only the leading eigenvalues of the true curvature.
    """

    squares_condition: ClassVar[bool] = True
    is_truncated: ClassVar[bool] = False

    @abstractmethod
    def __matmul__(self, vectors: Array) -> Array:
        """Return the matrix times `vectors` ``(d, k)``, as ``(d, k)``."""

    @abstractmethod
    def diagonal(self) -> Array:
        """Return the matrix's diagonal, ``(d,)``."""

    @property
    def size(self) -> int:
        """The number of parameters, ``d``."""
        return int(self.diagonal().shape[0])

    def probe(self) -> Array:
        """Return a small array of the matrix's dtype and device, which is finite if it is."""
        return self.diagonal()

    def matrix(self) -> Array:
        """Return the dense matrix, ``(d, d)``."""
        like = self.probe()
        self.reserve_matrix(like)
        return self @ identity(self.size, like)

    def reserve_matrix(self, like: Array) -> None:
        """Refuse a dense matrix, with the dtype of `like`, that would pass the memory limit."""
        reserve(f"The matrix over {self.size:,} parameters", (self.size, self.size), like, "")

    @final
    def factor(self, shift: ArrayLike[Array], *, check: bool = True) -> Factor:
        """Factor the matrix plus a diagonal. To change how, override `factorize`.

        Parameters
        ----------
        shift
            What to add to the diagonal: one number, or ``(d,)``.
        check
            False skips the checks that read values, and a failure then comes out as NaN.

        Returns
        -------
        A `Factor`, with ``solve``, ``log_det`` and ``whiten``.
        """
        call, (prior, one) = accept(shift=shift, one=1.0, like=self.probe(), check=check)
        prior = broadcastable(call.xp, "shift", prior, "the matrix", (self.size,))
        prior = prior[0] if tuple(prior.shape) == (1,) else prior
        return self.factorize(call, call.non_negative("shift", prior), one, None)

    def factorize(self, call: Call, prior: Array, noise: Array, previous: Factor | None) -> Factor:
        """Factor ``matrix / noise + diag(prior)``, for arguments that have been checked.

        Parameters
        ----------
        call
            The backend, and whether values may be read.
        prior, noise
            ``()`` or ``(d,)``, and ``()``.
        previous
            What this method gave for another prior, if anything. Its work may be reused.

        Returns
        -------
        The factor. A singular matrix raises a `NotPositiveDefiniteError`.
        """
        return TriangularFactor(precision_factor(call, self.matrix(), prior, noise), noise)

    def _relative(self, prior: Array) -> Array:
        if prior.ndim == 0:
            return self.matrix() / prior
        root = backend_of(prior).xp.sqrt(prior)
        return self.matrix() / root / root[:, None]

    def spectrum(self, prior: Array, factor: Factor) -> Spectrum:
        """Return a basis in which any multiple of `prior` can be added. `factor` is its own."""
        relative = self._relative(prior)
        eigh = precise_eigh if is_graded(linalg.diagonal(relative)) else backend_of(prior).eigh
        values, vectors = eigh(relative)
        return Spectrum(Rotation(semidefinite(values), vectors, prior), 1.0)

    def _sweep(
        self, prior: Array, factor: Factor, noise: Array
    ) -> tuple[Array, Callable[[Any, Array], Array]]:
        """The eigenvalues of ``matrix / noise`` relative to `prior`, and a function.

        That gives a Jacobian's variances ``(n, c, k)`` under ``k`` multiples of the prior.
        """
        speculate = backend_of(noise).speculate
        spectrum, values, relative = speculate(_swept, self, prior, factor, noise)
        return relative, functools.partial(speculate, _under_multiples, spectrum, values)

    def eigenvalues(self, prior: Array, factor: Factor) -> Array:
        """Return the eigenvalues relative to `prior`. Zeros may be left out."""
        relative = self._relative(prior)
        graded = is_graded(linalg.diagonal(relative))
        return semidefinite((precise_eigvalsh if graded else backend_of(prior).eigvalsh)(relative))

    def _smooth_pair(self, prior: Array, factor: Factor) -> tuple[Factor, Factor] | None:
        """Two factors whose mean covariance has the derivatives that `factor` lacks, if any."""
        return None

    def is_refined(self, before: Factor, after: Factor) -> bool:
        """Say whether the factor for a new prior needed better eigenvalues than the old one had."""
        return False

    def is_singular(self) -> bool:
        """Say whether it is known to be exactly singular, so that no more digits would help."""
        squares = self.diagonal()
        return bool(backend_of(squares).xp.any(squares == 0))

    def root(self) -> Array | None:
        """Return rows ``(n, d)`` whose Gram matrix is the whole curvature, if those are held."""
        return None

    def missing(self) -> Array | None:
        """Return the largest eigenvalue that may have been dropped as rounding, if any may."""
        return None


@record(array="d d")
class DenseOperator(Operator):
    """A matrix that is held whole.

    Parameters
    ----------
    array
        ``(d, d)``, symmetric.
    """

    array: Array

    def __matmul__(self, vectors: Array) -> Array:
        return backend_of(vectors).matmul(self.array, vectors)

    @property
    def size(self) -> int:
        return int(self.array.shape[0])

    def diagonal(self) -> Array:
        return backend_of(self.array).diagonal(self.array)

    def matrix(self) -> Array:
        return self.array


def _swept(
    operator: Operator, prior: Array, factor: Factor, noise: Array
) -> tuple[Spectrum, Array, Array]:
    spectrum = operator.spectrum(prior, factor)
    values = spectrum.basis.eigenvalues() / noise
    return spectrum, values, values / spectrum.prior


def _under_multiples(spectrum: Spectrum, values: Array, jacobian: Any, multiples: Array) -> Array:
    runs, (basis, prior) = chunks(multiples.shape[0], values.shape[0], 8 * CHUNK), spectrum
    parts = [jacobian.weigh_in(basis, 1 / (values + multiples[k, None] * prior)) for k in runs]
    return cast("Array", concat(parts, axis=-1))


def remedies(call: Call, operator: Operator, prior: Array) -> str:
    """What can make a precision with this curvature sound."""
    improper = bool(call.xp.any(prior == 0))
    if improper and operator.is_singular():
        return "The data say nothing about that direction. Use a prior_precision above 0."
    needed = "a wider dtype than float64" if prior.dtype == call.xp.float64 else "float64"
    advice = f"It needs either {needed} or a larger prior_precision."
    if operator.squares_condition:
        advice += _USE_QR
    if improper:
        advice += " If the Jacobian's columns are exactly dependent, only a prior above 0 helps."
    return advice
