"""Precisions that are factored by Cholesky or QR, in the space of the parameters or of the rows."""

from bnncore.backend import backend_of
from bnncore.backend.inputs import Call
from bnncore.backend.memory import CHUNK
from bnncore.backend.records import record
from bnncore.factors.base import Factor, require_pivots
from bnncore.maths.cholesky import inverse_from_factor, log_det_from_factor, solve_from_factor
from bnncore.maths.laplace import log_det_precision, whitened
from bnncore.maths.linalg import diagonal, epsilon, identity, rounding_level, transpose
from bnncore.typing import Array


def _with_rows(lower: Array, rows: Array) -> Array:
    return backend_of(lower).cholesky_update(lower, rows)


@record(lower="d d", noise="")
class TriangularFactor(Factor):
    """``H = L L' / noise``."""

    lower: Array
    noise: Array

    @property
    def size(self) -> int:
        return int(self.lower.shape[0])

    def log_det(self) -> Array:
        return log_det_precision(self.lower, self.noise)

    def whiten(self, rows: Array) -> tuple[Array, list[Array]]:
        return self.noise, [whitened(self.lower, rows)]

    def color(self, draws: Array) -> Array:
        ops = backend_of(draws)
        columns = ops.solve_triangular(self.lower, transpose(draws), True)
        return ops.xp.sqrt(self.noise) * transpose(columns)

    def covariance(self, like: Array) -> Array:
        return self.noise * inverse_from_factor(self.lower)

    def marginals(self) -> Array:
        ops = backend_of(self.lower)
        return self.noise * ops.sum_squares(transpose(ops.invert_triangular(self.lower)))

    def root_columns(self, width: int) -> list[Array]:
        ops, size = backend_of(self.lower), self.size
        units = ops.xp.sqrt(self.noise) * identity(size, self.lower)[:, :width]
        return [
            ops.solve_triangular(self.lower[start:, start:], units[: size - start, :])
            for start in range(0, size, width)
        ]

    def updated(self, call: Call, rows: Array) -> "TriangularFactor":
        lower = call.ops.fused(_with_rows, self.lower, rows)
        # As in a QR factorisation, a pivot is known to the rounding of its column's length.
        lengths = call.xp.sqrt(call.ops.sum_squares(lower))
        sound = diagonal(lower) > rounding_level(lower) * lengths
        return TriangularFactor(require_pivots(call, sound, lower), self.noise)

    def updates_cheaply(self, count: int) -> bool:
        return count <= max(2, self.size // 400)

    def piece_entries(self) -> int:
        # A few hundred rows keep BLAS at full speed, and their temporaries well below the factor.
        return min(CHUNK, max(CHUNK // 8, 256 * self.size))


@record(rows="n d", lower="n n", prior="...", noise="")
class RowFactor(Factor):
    """The posterior in the space of ``n < d`` rows ``R``: ``L L' = B B' + s I``.

    For one prior, `rows` is ``B = R`` and ``s = noise prior``. For a prior ``P`` by parameter,
    ``B = R P^(-1/2)`` and ``s = noise``.
    """

    rows: Array
    lower: Array
    prior: Array
    noise: Array

    @property
    def size(self) -> int:
        return int(self.rows.shape[1])

    @property
    def draw_size(self) -> int:
        return int(self.rows.shape[0] + self.size)

    @property
    def _ridge(self) -> Array:
        return self.noise if self.prior.ndim else self.noise * self.prior

    def _along_rows(self, x: Array) -> Array:
        """``x B'``."""
        return backend_of(x).matmul(x, transpose(self.rows))

    def _from_rows(self, w: Array) -> Array:
        """``w B``."""
        return backend_of(w).matmul(w, self.rows)

    def are_resolved(self, squares: Array) -> Array:
        """Say for each row whether its pivot is accurate, given the rows' squared lengths."""
        # The part of a row outside the others' span is found only to rounding, and is divided by
        # the ridge. This estimates the relative error that it leaves.
        largest, growth = backend_of(squares).xp.max(squares), squares / diagonal(self.lower) ** 2
        sound: Array = (epsilon(squares) ** 2 * largest / self._ridge) * growth < 1e-3
        return sound

    def updated(self, call: Call, rows: Array) -> "RowFactor | None":
        ops, xp, count = call.ops, call.xp, self.rows.shape[0]
        if count + rows.shape[0] >= self.size or not rows.shape[0] or not call.reads(rows):
            return None
        rows = rows / xp.sqrt(self.prior) if self.prior.ndim else rows
        left = transpose(ops.solve_triangular(self.lower, ops.matmul(self.rows, transpose(rows))))
        corner = ops.cholesky(ops.gram(transpose(rows)) - ops.gram(transpose(left)), self._ridge)
        bands = [self.lower, xp.zeros_like(transpose(left))], [left, corner]
        lower = xp.concat([xp.concat(band, axis=1) for band in bands], axis=0)
        grown = RowFactor(xp.concat([self.rows, rows], axis=0), lower, self.prior, self.noise)
        squares = ops.sum_squares(grown.rows)
        above_rounding = diagonal(lower) ** 2 > rounding_level(lower) * (squares + self._ridge)
        sound = bool(xp.all(above_rounding)) and bool(xp.all(grown.are_resolved(squares)))
        return grown if sound else None

    def log_det(self) -> Array:
        xp = backend_of(self.lower).xp
        kernel = log_det_from_factor(self.lower) - self.rows.shape[0] * xp.log(self._ridge)
        return kernel + self.size * xp.mean(xp.log(self.prior))

    def whiten(self, rows: Array) -> tuple[Array, list[Array]]:
        # Woodbury's |u|^2 - |L^-1 B u|^2 cancels where the data are strong. The same number is
        # the minimum of |u - B'w|^2 + s |w|^2, which an error in w moves only to second order.
        ops = backend_of(rows)
        u = rows / ops.xp.sqrt(self.prior) if self.prior.ndim else rows
        w = transpose(solve_from_factor(self.lower, transpose(self._along_rows(u))))
        parts = [u - self._from_rows(w), ops.xp.sqrt(self._ridge) * w]
        return self.noise / self._ridge, parts

    def color(self, draws: Array) -> Array:
        ops = backend_of(draws)
        prior, noise = draws[:, : self.size], draws[:, self.size :]
        misfit = ops.xp.sqrt(self._ridge) * noise - self._along_rows(prior)
        correction = self._from_rows(transpose(solve_from_factor(self.lower, transpose(misfit))))
        return (prior + correction) / ops.xp.sqrt(self.prior)

    def marginals(self) -> Array:
        """The diagonal of ``H^-1``, with an error relative to the prior variance."""
        ops = backend_of(self.lower)
        return (
            1 - ops.sum_squares(transpose(ops.solve_triangular(self.lower, self.rows)))
        ) / self.prior
