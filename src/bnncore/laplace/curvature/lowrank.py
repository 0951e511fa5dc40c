"""Low-rank curvature by a randomised range finder (Halko, Martinsson and Tropp, 2011)."""

from collections.abc import Callable
from typing import Any, ClassVar

from bnncore.backend import Array
from bnncore.backend.records import record
from bnncore.errors import InvalidValueError
from bnncore.inputs import accept, same_shape, whole
from bnncore.laplace.curvature.base import Curvature
from bnncore.laplace.curvature.full import RootCurvature
from bnncore.linalg import epsilon
from bnncore.memory import reserve

_OVERSAMPLING = 10


@record(rows="r d")
class LowRankCurvature(RootCurvature):
    """The leading eigenvectors, each times the root of its eigenvalue. It does not add."""

    structure: ClassVar[str] = "lowrank"
    rows: Array

    @classmethod
    def from_products(
        cls,
        product: Callable[[Array], Array],
        like: Any,
        *,
        rank: int,
        passes: int = 2,
        rng: Any = 0,
    ) -> "LowRankCurvature":
        """Approximate a positive-semidefinite matrix that is known only through products.

        The result is the Nyström approximation on the last test space, cut to `rank`. It is exact
        if the matrix has no higher rank, and otherwise never exceeds it.

        Parameters
        ----------
        product
            Maps ``(d, k)`` vectors to the matrix times them. It is called `passes` times.
        like
            A vector of length ``d`` with the wanted dtype and device, such as the weights.
        """
        call, (like,) = accept(weights=like)
        ops, xp, size = call.ops, call.xp, like.shape[0]
        shape = (size, min(size, whole("rank", rank) + _OVERSAMPLING))
        reserve("The low-rank sketch", shape, like, "Use a smaller rank")
        image = ops.normal(rng, shape, like)
        for _ in range(whole("passes", passes)):
            test = xp.linalg.qr(image)[0]
            _, (image,) = accept(product=product(test), like=like)
            image = same_shape(xp, "The product", image, "the vectors", shape)
            call.finite("The product", image)
        values, vectors = ops.eigh(ops.matmul(test.mT, image))
        # The pseudo-inverse: directions whose eigenvalue is rounding error carry no curvature.
        kept = values > 16 * epsilon(like) * values[-1]
        inverse_root = xp.astype(kept, like.dtype) / xp.sqrt(
            xp.where(kept, values, xp.ones_like(values))
        )
        singular_values, directions = ops.svd(ops.matmul(image, vectors * inverse_root).mT)
        rank = min(rank, size)
        return cls(singular_values[:rank, None] * directions[:rank, :])

    def _merge(self, other: Curvature) -> Curvature:
        raise InvalidValueError(
            "Low-rank curvature does not add over batches: fit it once on all the data, or use "
            'structure="kron", "diag" or "full".'
        )
