"""A root of the curvature in a model's outputs, and the weights of the rows."""

from collections.abc import Callable
from dataclasses import dataclass, fields, replace
from typing import Self

from bnncore.backend import backend_of
from bnncore.maths.axes import sum_first
from bnncore.maths.linalg import identity, transpose
from bnncore.typing import Array


@dataclass(frozen=True, kw_only=True, eq=False)
class Root:
    """For each row, a matrix ``R`` ``(c, k)`` whose ``R R'`` is the curvature in its outputs.

    This class is the identity. Its subclasses hold arrays with the rows on their first axis. A
    structure hands the root to the Jacobian's methods, which apply the two attributes for it.

    Attributes
    ----------
    weight
        ``(n,)``: what each row's curvature is multiplied by. None stands for 1.
    continued
        Whether these are further outputs of the rows that came just before.
    """

    weight: Array | None = None
    continued: bool = False

    @property
    def is_identity(self) -> bool:
        """Whether applying it changes nothing."""
        return type(self) is Root and self.weight is None

    def fits(self, shape: tuple[int, ...]) -> bool:
        """Say whether it is a root for outputs of this `shape`."""
        return True

    def flattened(self) -> Self | None:
        """Return the root for outputs whose axes after the first are merged, if there is one."""
        return None

    def rank(self, outputs: int) -> int:
        """Return ``k``, for this number of `outputs` on the last axis."""
        return outputs

    def directions(self, z: Array) -> Array:
        """Return ``R z`` without the weights, ``(n, m, ..., c)``, for `z` ``(n, m, ..., k)``."""
        return z

    def curvature_times(self, x: Array) -> Array:
        """Return ``R R' x`` without the weights, for `x` ``(m, n, ..., c)``."""
        if type(self) is Root:
            return x
        ops, rank = backend_of(x), self.rank(x.shape[-1])
        xp = ops.xp
        units = xp.reshape(identity(rank, x), (rank, *[1] * (x.ndim - 3), rank))
        columns = self.directions(xp.broadcast_to(units, (x.shape[1], rank, *x.shape[2:-1], rank)))
        columns = xp.permute_dims(columns, (0, *range(2, x.ndim), 1))  # R, (n, ..., c, k)
        x = xp.permute_dims(x, (*range(1, x.ndim), 0))
        product = ops.matmul(columns, ops.matmul(transpose(columns), x))
        return xp.permute_dims(product, (x.ndim - 1, *range(x.ndim - 1)))

    def _transpose_times(self, x: Array) -> Array:
        """``R'x`` for `x` ``(n, c, m)``. Any other root of the same curvature serves as well."""
        return x

    def _squares(self, shape: tuple[int, int], like: Array) -> Array:
        """The diagonal of ``R R'``, ``(n, c)``."""
        ops = backend_of(like)
        return ops.xp.ones(shape, dtype=like.dtype, device=ops.device(like))

    def map(self, function: Callable[[Array], Array]) -> Self:
        """Return the root with a `function` applied to each of its arrays."""
        values = {field.name: getattr(self, field.name) for field in fields(self)}
        arrays = {name: function(x) for name, x in values.items() if hasattr(x, "shape")}
        return replace(self, **arrays)  # type: ignore[arg-type]

    def rows(self, rows: slice) -> Self:
        """Return the root of a slice of the `rows`."""
        return self if self.is_identity else self.map(lambda x: x[rows, ...])

    def weighted(self, x: Array) -> Array:
        """Return each row of `x` ``(n, ...)`` times the square root of its weight."""
        if self.weight is None:
            return x
        xp = backend_of(x).xp
        return x * xp.reshape(xp.sqrt(self.weight), (x.shape[0], *[1] * (x.ndim - 1)))

    def apply(self, x: Array) -> Array:
        """Return the weighted ``R'x``, ``(n, k, m)``, for `x` ``(n, c, m)``."""
        return self.weighted(self._transpose_times(x))

    def diagonal(self, shape: tuple[int, int], like: Array) -> Array:
        """Return the diagonal of each row's weighted ``R R'``, of `shape` ``(n, c)``."""
        squares = self._squares(shape, like)
        return squares if self.weight is None else squares * self.weight[:, None]

    def _squares_along(self, columns: Array, shape: tuple[int, int]) -> Array:
        """``|R'v|^2`` for each row and each of the `columns` ``v``, ``(n, m)``."""
        return backend_of(columns).matmul(self._squares(shape, columns), columns * columns)

    def diagonal_along(self, columns: Array, shape: tuple[int, int]) -> Array:
        """Return each row's weighted curvature ``(n, m)`` along the `columns` ``(c, m)``."""
        squares = self._squares_along(columns, shape)
        return squares if self.weight is None else squares * self.weight[:, None]

    def total(self, shape: tuple[int, int], like: Array) -> Array:
        """Return the sum of the rows' weighted ``R R'``, ``(c, c)``, for outputs of `shape`."""
        return identity(shape[1], like) * sum_first(self.diagonal(shape, like))
