"""The public face of a symmetric matrix that is known through its products."""

from abc import ABC, abstractmethod
from typing import Generic, Self

from bnncore.backend import backend_of
from bnncore.backend.inputs import accept
from bnncore.backend.pickles import stored
from bnncore.backend.registry import numpy
from bnncore.backend.transfer import move_like
from bnncore.curvature.base import Curvature
from bnncore.errors import InvalidValueError, ShapeError
from bnncore.maths.layout import Layers
from bnncore.typing import A, ArrayLike, DType, HostArray

AS_PRIOR = (
    "To use a posterior as the prior, pass prior_precision=posterior.precision and "
    "prior_mean=posterior.mean."
)


@stored
class LinearMap(ABC, Generic[A]):
    """A symmetric ``(d, d)`` matrix that multiplies with ``@`` and is never formed.

    ``scipy.sparse.linalg.aslinearoperator`` takes it, whichever backend it is on.
    """

    __array_ufunc__ = None  # so that NumPy leaves ``vectors @ matrix`` to this class

    @property
    @abstractmethod
    def _like(self) -> A:
        """An array with the matrix's backend, device and dtype."""

    @property
    @abstractmethod
    def shape(self) -> tuple[int, int]:
        """``(d, d)``."""

    @abstractmethod
    def _times(self, columns: A) -> A:
        """The product with checked `columns` ``(d, k)``."""

    def _as_prior(self, layers: Layers, mean: A) -> Self:
        """The matrix, if it can be the prior precision of these weights."""
        raise InvalidValueError(AS_PRIOR)

    def _joined_to(
        self, blocks: tuple[Curvature, ...], noise: A
    ) -> tuple[tuple[Curvature, ...], A | dict[str, A]]:
        """As a fit's prior: the fit's `blocks` with its own, and the diagonal that is left."""
        raise InvalidValueError(AS_PRIOR)

    def _columns(self, given: ArrayLike[A]) -> tuple[A, bool]:
        """Vectors ``(d,)`` or ``(d, k)`` as checked columns, and whether they were one vector."""
        _, (vectors,) = accept(vectors=given, like=self._like)
        size = self.shape[0]
        if vectors is None or vectors.ndim not in (1, 2) or vectors.shape[0] != size:
            found = None if vectors is None else tuple(vectors.shape)
            raise ShapeError(f"The vectors must be ({size},) or ({size}, k), but are {found}.")
        return (vectors[:, None], True) if vectors.ndim == 1 else (vectors, False)

    def __matmul__(self, vectors: ArrayLike[A]) -> A:
        """The matrix times `vectors` ``(d,)`` or ``(d, k)``, in their shape."""
        columns, single = self._columns(vectors)
        product = self._times(columns)
        return product[:, 0] if single else product

    def __rmatmul__(self, vectors: ArrayLike[A]) -> A:
        """`vectors` ``(d,)`` or ``(k, d)`` times the matrix, in their shape."""
        call, (rows,) = accept(vectors=vectors, like=self._like)
        return (
            call.ops.transpose(self @ call.ops.transpose(rows)) if rows.ndim == 2 else self @ rows
        )

    @property
    def dtype(self) -> DType:
        """The NumPy dtype of what `matvec` gives."""
        wide = self._like.dtype == backend_of(self._like).xp.float64
        return numpy().dtype("float64" if wide else "float32")

    def matvec(self, vectors: HostArray) -> HostArray:
        """Multiply a NumPy array ``(d,)`` or ``(d, k)`` and give one back, as SciPy needs."""
        like = self._like
        return numpy().array(backend_of(like).to_host(self @ move_like(vectors, like)))

    rmatvec = matmat = rmatmat = matvec
