"""Factored posterior precisions ``H = curvature / noise + diag(prior)``, by Cholesky or QR."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator

from bnncore.arrays.memory import CHUNK
from bnncore.backend import backend_of
from bnncore.backend.records import record
from bnncore.jacobians.base import DenseJacobian, DirectJacobian, Jacobian
from bnncore.jacobians.centre import Centre
from bnncore.maths.linalg import (
    concat,
    identity,
    inverse_from_factor,
    log_det_from_factor,
    solve_from_factor,
    transpose,
)
from bnncore.typing import Array


class Factor(ABC):
    """One block of a posterior. All that it gives follows from a root of ``H^-1 = W'W``."""

    @property
    @abstractmethod
    def size(self) -> int:
        """The number of parameters."""

    @property
    def draw_size(self) -> int:
        """The number of standard normals that one draw takes."""
        return self.size

    @abstractmethod
    def log_det(self) -> Array:
        """``log det H``."""

    @abstractmethod
    def whiten(self, rows: Array) -> tuple[Array, list[Array]]:
        """``(scale, parts)`` with ``rows H^-1 rows' = scale * sum(part part')``."""

    @abstractmethod
    def color(self, draws: Array) -> Array:
        """Turn standard normals ``(count, draw_size)`` into draws from ``N(0, H^-1)``."""

    @abstractmethod
    def marginals(self) -> Array:
        """The diagonal of ``H^-1``."""

    def solve(self, b: Array) -> Array:
        """``H^-1 b`` for a vector: whitening and colouring are each other's transposes."""
        xp = backend_of(b).xp
        scale, parts = self.whiten(b[None, :])
        return xp.sqrt(scale) * self.color(xp.concat(parts, axis=1))[0, :]

    def _piece_entries(self) -> int:
        return CHUNK

    def variances_of(self, jacobian: Jacobian, centre: Centre | None = None) -> Array:
        """``diag(J H^-1 J')`` as ``(n, c, 1)``: a sum of squares, so never negative.

        With a `centre`, the last axis also has that of the centred logits.
        """
        ops, results = backend_of(jacobian.like), []
        for rows, piece in jacobian.pieces(self._piece_entries()):
            if centre:
                roots = list(self.roots(piece, joint=False))
                forms = roots, [centre.rows(rows).subtract(root) for root in roots]
                squares = ops.xp.stack([sum(map(ops.sum_squares, form)) for form in forms], axis=-1)
            else:
                squares = ops.fused(_whitened_squares, self, piece.matrix())
            results.append(ops.xp.reshape(squares, (*piece.shape[:2], 2 if centre else 1)))
        return concat(results, axis=0)

    def sampler(self, jacobian: Jacobian) -> Callable[[Array], Array] | None:
        """A map from normals ``(count, n, c)`` to each row's outputs, if there is a cheap one."""
        return None

    def roots(self, jacobian: Jacobian, joint: bool) -> Iterator[Array]:
        """As `Jacobian.roots`, for ``J H^-1 J'``."""
        xp = backend_of(jacobian.like).xp
        scale, parts = self.whiten(jacobian.matrix())
        for part in parts:
            yield xp.sqrt(scale) * xp.reshape(part, (*jacobian.shape[:2], part.shape[1]))

    def covariance(self, like: Array) -> Array:
        """``H^-1``."""
        ops, eye = backend_of(like), DenseJacobian(identity(self.size, like)[None, ...])
        return sum(ops.gram(transpose(root[0, ...])) for root in self.roots(eye, joint=True))


def _whitened_squares(factor: Factor, rows: Array) -> Array:
    scale, parts = factor.whiten(rows)
    return scale * sum(backend_of(rows).sum_squares(part) for part in parts)


@record(lower="d d", noise="")
class TriangularFactor(Factor):
    """``H = L L' / noise``."""

    lower: Array
    noise: Array

    @property
    def size(self) -> int:
        return int(self.lower.shape[0])

    def log_det(self) -> Array:
        xp = backend_of(self.lower).xp
        return log_det_from_factor(self.lower) - self.size * xp.log(self.noise)

    def whiten(self, rows: Array) -> tuple[Array, list[Array]]:
        return self.noise, [
            transpose(backend_of(rows).solve_triangular(self.lower, transpose(rows)))
        ]

    def color(self, draws: Array) -> Array:
        ops = backend_of(draws)
        return ops.xp.sqrt(self.noise) * transpose(
            ops.solve_triangular(self.lower, transpose(draws), True)
        )

    def covariance(self, like: Array) -> Array:
        return self.noise * inverse_from_factor(self.lower)

    def marginals(self) -> Array:
        """The diagonal of ``H^-1``."""
        ops = backend_of(self.lower)
        return self.noise * ops.sum_squares(transpose(ops.invert_triangular(self.lower)))

    def _piece_entries(self) -> int:
        # A few hundred rows keep BLAS at full speed, and their temporaries well below the factor.
        return min(CHUNK, max(CHUNK // 8, 256 * self.size))

    def variances_of(self, jacobian: Jacobian, centre: Centre | None = None) -> Array:
        n, c, d = jacobian.shape
        if not isinstance(jacobian, DirectJacobian) or n * c < d or c == 1:
            return super().variances_of(jacobian, centre)
        # An output depends on its own row of the weight alone: c times less work than a solve.
        ops, width = backend_of(self.lower), d // c
        xp, units, starts = ops.xp, identity(d, self.lower)[:, :width], range(0, d, width)
        blocks = [ops.solve_triangular(self.lower[k:, k:], units[: d - k, :]) for k in starts]

        def filled(block: Array) -> Array:
            return xp.concat([xp.zeros_like(units[: d - block.shape[0], :]), block], axis=0)

        def variance(block: Array) -> Array:
            return ops.sum_squares(
                ops.matmul(jacobian.a[:, 0, :], transpose(ops.qr_triangle(block)))
            )

        forms = [[variance(block) for block in blocks]]
        if centre:
            mean = sum(map(filled, blocks)) / c
            forms.append([variance(filled(block) - mean) for block in blocks])
        return self.noise * xp.stack([xp.stack(form, axis=1) for form in forms], axis=-1)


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
        return int(sum(self.rows.shape))

    @property
    def _ridge(self) -> Array:
        return self.noise if self.prior.ndim else self.noise * self.prior

    def log_det(self) -> Array:
        xp = backend_of(self.lower).xp
        kernel = log_det_from_factor(self.lower) - self.rows.shape[0] * xp.log(self._ridge)
        return kernel + self.size * xp.mean(xp.log(self.prior))

    def whiten(self, rows: Array) -> tuple[Array, list[Array]]:
        # Woodbury's |u|^2 - |L^-1 B u|^2 cancels where the data are strong. The same number is
        # the minimum of |u - B'w|^2 + s |w|^2, which an error in w moves only to second order.
        ops = backend_of(rows)
        u = rows / ops.xp.sqrt(self.prior) if self.prior.ndim else rows
        w = transpose(solve_from_factor(self.lower, transpose(ops.matmul(u, transpose(self.rows)))))
        parts = [u - ops.matmul(w, self.rows), ops.xp.sqrt(self._ridge) * w]
        return self.noise / self._ridge, parts

    def color(self, draws: Array) -> Array:
        ops = backend_of(draws)
        prior, noise = draws[:, : self.size], draws[:, self.size :]
        misfit = ops.xp.sqrt(self._ridge) * noise - ops.matmul(prior, transpose(self.rows))
        correction = ops.matmul(
            transpose(solve_from_factor(self.lower, transpose(misfit))), self.rows
        )
        return (prior + correction) / ops.xp.sqrt(self.prior)

    def marginals(self) -> Array:
        """The diagonal of ``H^-1``, with an error relative to the prior variance."""
        ops = backend_of(self.lower)
        return (
            1 - ops.sum_squares(transpose(ops.solve_triangular(self.lower, self.rows)))
        ) / self.prior
