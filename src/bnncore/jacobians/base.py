"""Jacobians of ``c`` outputs at ``n`` rows in ``d`` parameters."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

from bnncore.backend import backend_of
from bnncore.backend.memory import CHUNK, capacity, chunks, short_runs
from bnncore.factors.base import Basis, Factor
from bnncore.jacobians.centre import Centre, with_centred
from bnncore.jacobians.root import Root
from bnncore.maths.laplace import predictive_variances
from bnncore.maths.linalg import add_up, as_matrix, concat, project, reshape, transpose
from bnncore.maths.special import safe_sqrt
from bnncore.typing import Array


class Jacobian(ABC):
    """The Jacobian ``J`` of ``c`` outputs at ``n`` rows in ``d`` parameters.

    A subclass needs `shape`, `like`, `rows` and `dense`. The other methods then work on the dense
    form of a few rows at a time, and a subclass overrides those that its own form makes cheaper.
    """

    @property
    @abstractmethod
    def shape(self) -> tuple[int, int, int]:
        """``(n, c, d)``."""

    @property
    @abstractmethod
    def like(self) -> Array:
        """An array with its dtype and device."""

    @property
    def weight_shape(self) -> tuple[int, int] | None:
        """``(out, in)`` if it is a `WeightJacobian`, and otherwise None."""
        return None

    @abstractmethod
    def rows(self, rows: slice) -> "Jacobian":
        """Return the Jacobian of a slice of the `rows`."""

    @abstractmethod
    def dense(self) -> Array:
        """Return the array ``(n, c, d)``."""

    def matrix(self) -> Array:
        """Return the array ``(n c, d)``."""
        return as_matrix(self.dense())

    def pieces(self, entries: int = CHUNK) -> Iterator[tuple[slice, "Jacobian"]]:
        """Yield slices of rows, each with its Jacobian, that have about `entries` when dense."""
        n, c, d = self.shape
        for rows in chunks(n, c * d, min(entries, capacity(self.like))):
            yield rows, self if rows == slice(0, n) else self.rows(rows)

    def times(self, vectors: Array) -> Array:
        """Return ``J V``, ``(n, c, r)``, for `vectors` ``(d, r)``."""
        parts = [project(piece.dense(), vectors) for _, piece in self.pieces()]
        return backend_of(vectors).xp.concat(parts, axis=0)

    def transpose_times(self, z: Array) -> Array:
        """Return ``J'Z`` summed over the rows, ``(d, r)``, for `z` ``(n, c, r)``."""
        ops = backend_of(z)
        return add_up(
            ops.matmul(transpose(piece.matrix()), as_matrix(z[rows, ...]))
            for rows, piece in self.pieces()
        )

    # For gathering curvature

    def without_padding(self, masks: Sequence[Array], probe: "Jacobian") -> "Jacobian":
        """Return the same matrix, with Kronecker factors that leave padded positions out.

        `masks` are as for ``kept_positions``. `probe` is the same layer's Jacobian along directions
        that reach every output that counts.
        """
        return self

    def scaled(self, root: Root) -> "Jacobian":
        """Return ``R'J`` for the likelihood's `root`. Its Gram matrix is the curvature."""
        return self if root.is_identity else DenseJacobian(root.apply(self.dense()))

    def scaled_rows(self, root: Root, entries: int = CHUNK) -> Iterator[Array]:
        """Yield the rows of `scaled` as matrices ``(m, d)`` of about `entries` each."""
        for rows, piece in self.pieces(entries):
            yield piece.scaled(root.rows(rows)).matrix()

    def squares(self, root: Root) -> Array:
        """Return the diagonal ``(d,)`` of the curvature under the likelihood's `root`."""
        ops = backend_of(self.like)
        return add_up(ops.sum_squares(transpose(rows)) for rows in self.scaled_rows(root))

    def curvature_times(self, root: Root, vectors: Array) -> Array:
        """Return the curvature under the likelihood's `root` times `vectors` ``(d, r)``."""
        scaled = self.scaled(root)
        return scaled.transpose_times(scaled.times(vectors))

    def squares_in(self, basis: Basis, root: Root) -> Array:
        """Return `squares` along the coordinates of a `basis`."""
        terms = (run.squares(root.rows(rows)) for rows, run in self._rotated_rows(basis))
        return add_up(terms)

    def _rotated_rows(self, basis: Basis) -> Iterator[tuple[slice, "Jacobian"]]:
        stop = 0
        for run in self.rotated_runs(basis):
            start, stop = stop, stop + run.shape[0] if stop else run.shape[0]
            yield slice(start, stop), run

    # For predictions under independent coordinates

    def centred(self, centre: Centre) -> "Jacobian":
        """Return the Jacobian of the logits less their `centre`."""
        return DenseJacobian(centre.subtract(self.dense()))

    def rotated(self, basis: Basis) -> "Jacobian":
        """Return the Jacobian in the coordinates of a `basis`."""
        return self if basis.is_identity else DenseJacobian(basis.rotate(self.dense()))

    def rotated_runs(self, basis: Basis) -> Iterator["Jacobian"]:
        """Yield `rotated` in runs of rows that bound the memory."""
        if basis.is_identity:
            return iter([self])
        return (piece.rotated(basis) for _, piece in self.pieces())

    def weigh(self, variances: Array, centre: Centre | None = None) -> Array:
        """Return ``sum_j J_j^2 v_j``, ``(n, c, k)``, for each row of `variances` ``(k, d)``.

        With a `centre`, ``k`` more follow for the centred outputs.
        """
        parts = []
        for rows, piece in self.pieces():
            forms = with_centred(piece.dense(), centre and centre.rows(rows))
            parts.append(concat([project(x**2, transpose(variances)) for x in forms], axis=-1))
        return concat(parts, axis=0)

    def weigh_in(self, basis: Basis, variances: Array, centre: Centre | None = None) -> Array:
        """Return `weigh` for the `variances` of the coordinates of a `basis`."""
        runs = self._rotated_rows(basis)
        return concat([run.weigh(variances, centre and centre.rows(rows)) for rows, run in runs], 0)

    def diagonal_roots(self, variances: Array, joint: bool) -> Iterator[Array]:
        """Yield `roots` for independent parameters with these `variances` ``(d,)``."""
        yield self.dense() * safe_sqrt(variances)

    # For predictions under any posterior

    def roots(self, factor: Factor, joint: bool) -> Iterator[Array]:
        """Yield arrays ``(n, c, m)`` whose outer products add up to ``J H^-1 J'``.

        `factor` holds ``H``. Unless `joint` is true, the sum is right within each row only.
        """
        if form := factor.diagonal_form():
            yield from self.rotated(form[0]).diagonal_roots(form[1], joint)
            return
        if (own := factor._root(self, joint)) is not None:
            yield own
            return
        xp, (scale, parts) = backend_of(self.like).xp, factor.whiten(self.matrix())
        for part in parts:
            yield xp.sqrt(scale) * reshape(part, (*self.shape[:2], part.shape[1]))

    def _gradient(self, slopes: Array) -> Array:
        """``J' slopes`` for `slopes` ``(n, c)``, as ``(d,)``."""
        if len(runs := short_runs(slopes.shape[0], slopes)) == 1:
            return self._short_gradient(slopes)
        return add_up(self.rows(rows)._short_gradient(slopes[rows, :]) for rows in runs)

    def _short_gradient(self, slopes: Array) -> Array:
        return self.transpose_times(slopes[..., None])[:, 0]

    def variances(self, factor: Factor, centre: Centre | None = None) -> Array:
        """Return ``diag(J H^-1 J')``, ``(n, c, 1)``. It is a sum of squares, so never negative.

        `factor` holds ``H``. With a `centre`, the last axis also has the centred logits' variance.
        """
        if form := factor.diagonal_form():
            return self.weigh_in(form[0], form[1][None, :], centre)
        if (own := factor._variances(self, centre)) is not None:
            return own
        ops, results = backend_of(self.like), []
        for rows, piece in self.pieces(factor.piece_entries()):
            if centre:
                roots = list(piece.roots(factor, joint=False))
                forms = roots, [centre.rows(rows).subtract(root) for root in roots]
                sums = [add_up(map(ops.sum_squares, roots)) for roots in forms]
                squares = ops.xp.stack(sums, axis=-1)
            else:
                squares = ops.fused(_whitened_squares, factor, piece.matrix())
            results.append(reshape(squares, (*piece.shape[:2], 2 if centre else 1)))
        return concat(results, axis=0)

    def sampler(self, factor: Factor) -> Callable[[Array], Array] | None:
        """Return a map from normals ``(count, n, c)`` to each row's outputs, if one is cheap."""
        return None


def _whitened_squares(factor: Factor, rows: Array) -> Array:
    scale, parts = factor.whiten(rows)
    return predictive_variances(scale, *parts)


@dataclass(frozen=True)
class DenseJacobian(Jacobian):
    """A Jacobian that is held whole.

    Parameters
    ----------
    array
        ``(n, c, d)``. For one output it may be ``(n, d)``, since a new axis is a copy in JAX.
    """

    array: Array

    @property
    def shape(self) -> tuple[int, int, int]:
        shape = self.array.shape
        return shape[0], shape[1] if len(shape) == 3 else 1, shape[-1]

    @property
    def like(self) -> Array:
        return self.array

    def rows(self, rows: slice) -> "DenseJacobian":
        return DenseJacobian(self.array[rows, ...])

    def dense(self) -> Array:
        return self.array if self.array.ndim == 3 else self.array[:, None, :]

    def matrix(self) -> Array:
        return as_matrix(self.array)

    def transpose_times(self, z: Array) -> Array:
        # Transposing the small side leaves the Jacobian where it is.
        return transpose(backend_of(z).matmul(transpose(as_matrix(z)), self.matrix()))

    def _short_gradient(self, slopes: Array) -> Array:
        ops = backend_of(slopes)
        return ops.matmul(ops.xp.reshape(slopes, (1, -1)), self.matrix())[0, :]


@dataclass(frozen=True)
class SummedJacobian(DenseJacobian):
    """A sum over ``t`` positions, as for a scale, whose `terms` are ``(n, c, t, d)``."""

    terms: Callable[[], Array | None]
