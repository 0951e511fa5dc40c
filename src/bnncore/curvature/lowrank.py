"""Low-rank curvature, by a randomised range finder with two passes."""

from collections.abc import Callable
from dataclasses import replace
from typing import ClassVar, Self

from bnncore.backend import backend_of
from bnncore.backend.inputs import Call, accept, check_integer, same_shape
from bnncore.backend.records import record
from bnncore.curvature.base import Curvature, Structure
from bnncore.curvature.full import RowOperator
from bnncore.errors import InvalidValueError
from bnncore.factors.base import Factor, require_pivots
from bnncore.factors.triangular import RowFactor, TriangularFactor
from bnncore.jacobians.base import Jacobian
from bnncore.jacobians.root import Root
from bnncore.maths.decompositions import orthonormal_basis
from bnncore.maths.nystrom import first_test_vectors, nystrom
from bnncore.typing import A, Array, ArrayLike, Rng


@record(test="d k")
class Sketch(Curvature):
    """Orthonormal `test` vectors, and their `image` under the curvature of the rows so far."""

    test: Array
    image: Array | None = None

    def operator(self) -> "LowRankCurvature":
        assert self.image is not None
        return LowRankCurvature(*nystrom(self.test, self.image, self.test.shape[1]))

    def __add__(self, other: Curvature) -> Curvature:
        assert isinstance(other, Sketch)
        assert self.image is not None
        return Sketch(self.test, self.image + other.image)


@record(static=("rank",))
class LowRank(Structure):
    """The leading eigenpairs over all layers, which ``structure="lowrank"`` stands for.

    Parameters
    ----------
    rank
        How many to keep. None takes the ``rank=`` of the call that fits.
    """

    name: ClassVar[str] = "lowrank"
    passes: ClassVar[int] = 2
    couples_layers: ClassVar[bool] = True
    rank: int | None = None

    def with_rank(self, rank: int) -> Self:
        return replace(self, rank=check_integer("rank", rank if self.rank is None else self.rank))

    def start(self, size: int, like: Array, rng: Rng) -> Sketch:
        return Sketch(first_test_vectors(size, check_integer("rank", self.rank), like, rng))

    def gather(self, jacobian: Jacobian, root: Root, earlier: Curvature | None) -> Sketch:
        assert isinstance(earlier, Sketch)
        return Sketch(earlier.test, jacobian.curvature_times(root, earlier.test))

    def finish(self, total: Curvature, earlier: Curvature | None, index: int) -> Curvature:
        assert isinstance(total, Sketch)
        call, (image,) = accept(image=total.image)
        call.finite("The curvature's product with the sketch", image)
        if index + 1 < self.passes:
            return Sketch(orthonormal_basis(image))
        return LowRankCurvature(*nystrom(total.test, image, check_integer("rank", self.rank)))


@record(aliases=("bnncore.LowRankOperator",))
class LowRankCurvature(RowOperator, Curvature):
    """The leading eigenpairs of the curvature. It does not add.

    Parameters
    ----------
    rows
        The eigenvectors, each times the root of its eigenvalue, ``(rank, d)``.
    rounding
        Eigenvalues up to this size may be missing from them. None means that it is not known.
    """

    structure: ClassVar[str] = "lowrank"
    is_truncated: ClassVar[bool] = True
    rounding: Array | None = None

    @classmethod
    def from_products(
        cls,
        product: Callable[[A], ArrayLike[A]],
        like: ArrayLike[A],
        *,
        rank: int,
        passes: int = 2,
        rng: Rng = 0,
    ) -> "LowRankCurvature":
        """Approximate a positive-semidefinite matrix that is known only through products.

        Parameters
        ----------
        product
            Maps vectors ``(d, k)`` to the matrix times them.
        like
            A vector of length ``d`` with the wanted dtype and device, such as the weights.
        rank
            The number of eigenpairs to keep.
        passes
            How often `product` is called. More passes find the leading eigenvectors better.
        rng
            An integer seed, or the backend's generator or key.

        Returns
        -------
        The Nyström approximation on the last test space, cut to `rank`. It is exact if the matrix
        has no higher rank, and otherwise never exceeds it.

        Examples
        --------
        >>> import numpy as np
        >>> matrix = np.diag([9.0, 4.0, 0.0])
        >>> curvature = LowRankCurvature.from_products(lambda v: matrix @ v, np.zeros(3), rank=1)
        >>> curvature.matrix().diagonal().round(9).tolist()
        [9.0, 0.0, 0.0]
        """
        call, (weights,) = accept(weights=like)
        rank, passes = check_integer("rank", rank), check_integer("passes", passes)
        test = first_test_vectors(weights.shape[0], rank, weights, rng)
        for index in range(passes):
            _, (image,) = accept(product=product(test), like=weights)  # type: ignore[arg-type]
            image = same_shape(call.xp, "The product", image, "the vectors", test.shape)
            call.finite("The product", image)
            test = orthonormal_basis(image) if index + 1 < passes else test
        return cls(*nystrom(test, image, rank))

    def __add__(self, other: Curvature) -> Curvature:
        raise InvalidValueError(
            "Low-rank curvature does not add over batches: fit it once on all the data, or use "
            'structure="kron", "diag" or "full".'
        )

    def scaled(self, factor: Array) -> Curvature:
        rows = self.rows * backend_of(factor).xp.sqrt(factor)
        return LowRankCurvature(rows, None if self.rounding is None else self.rounding * factor)

    def stacked(self, other: Curvature) -> Curvature:
        if not isinstance(other, LowRankCurvature) or other.size != self.size:
            raise self.refuse_adding(other)
        rows = backend_of(self.rows).xp.concat([self.rows, other.rows], axis=0)
        known = [own.rounding for own in (self, other) if own.rounding is not None]
        return LowRankCurvature(rows, sum(known[1:], known[0]) if known else None)

    def missing(self) -> Array | None:
        return self.rounding

    def factorize(self, call: Call, prior: Array, noise: Array, previous: Factor | None) -> Factor:
        factor = super().factorize(call, prior, noise, previous)
        if self.rounding is None:
            return factor
        # What may be missing must be small beside the precision. The prior mostly shows that.
        missing = 16 * self.rounding / noise
        covered = call.xp.all(prior >= missing)
        if call.reads(covered) and bool(covered):
            return factor
        assert isinstance(factor, RowFactor | TriangularFactor)
        sound = factor.marginals() * missing <= 1
        return replace(factor, lower=require_pivots(call, sound, factor.lower))
