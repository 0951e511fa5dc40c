"""The Jacobian in one layer's weight, held as the layer's inputs and output gradients.

The layer's parameters are its weight ``(out, in)`` row by row, with any bias as the last column.
"""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial

from bnncore.backend import backend_of
from bnncore.backend.memory import CHUNK, chunks, reserve
from bnncore.backend.registry import is_symbolic
from bnncore.factors.base import Basis, Factor
from bnncore.jacobians.base import Jacobian
from bnncore.jacobians.centre import Centre, with_centred
from bnncore.jacobians.padding import kept_positions
from bnncore.jacobians.root import Root
from bnncore.jacobians.weight import BandedJacobian, WeightJacobian
from bnncore.maths.axes import sum_first
from bnncore.maths.kfac import layer_variances, outer_sum, predictive_variances, turn
from bnncore.maths.linalg import add_up, as_matrix, concat, identity, project, transpose
from bnncore.maths.special import safe_sqrt
from bnncore.typing import Array


@dataclass(frozen=True)
class FactoredJacobian(BandedJacobian):
    """The Jacobian ``sum_t g_t a_t'`` of a weight that is used at ``t`` positions in each row.

    Parameters
    ----------
    a
        The layer's inputs, ``(n, t, in)``.
    g
        The gradients of the ``c`` outputs at the layer's output, ``(n, c, t, out)``.
    positions
        If shorter rows have been filled up with zeros, each row's own length, ``(n,)``.
    """

    a: Array
    g: Array
    positions: Array | None = None

    @property
    def shape(self) -> tuple[int, int, int]:
        return self.g.shape[0], self.g.shape[1], self.g.shape[3] * self.a.shape[2]

    def rows(self, rows: slice) -> "FactoredJacobian":
        positions = None if self.positions is None else self.positions[rows]
        return FactoredJacobian(self.a[rows, ...], self.g[rows, ...], positions)

    def band(self, outputs: slice, inputs: slice) -> "FactoredJacobian":
        return replace(self, a=self.a[..., inputs], g=self.g[..., outputs])

    def without_padding(self, masks: Sequence[Array], probe: Jacobian) -> Jacobian:
        kept = kept_positions(probe.g, masks) if isinstance(probe, FactoredJacobian) else None
        if kept is None:
            return self
        ops = backend_of(kept)
        if self.positions is not None:
            index = ops.xp.arange(kept.shape[1], dtype=kept.dtype, device=ops.device(kept))
            kept = kept * ops.xp.astype(index < self.positions[:, None], kept.dtype)
        return replace(self, a=self.a * kept[..., None], positions=ops.xp.sum(kept, axis=1))

    def centred(self, centre: Centre) -> "FactoredJacobian":
        return replace(self, g=centre.subtract(self.g))

    def dense(self) -> Array:
        ops, (n, c, t, out) = backend_of(self.a), self.g.shape
        reserve("A layer's Jacobian", self.shape, self.a, "Use fewer rows at a time")
        if t == 1:
            return ops.xp.reshape(transpose(self.g) * self.a[:, None, ...], self.shape)
        product = ops.matmul(ops.xp.reshape(transpose(self.g), (n, c * out, t)), self.a)
        return ops.xp.reshape(product, self.shape)

    def scaled(self, root: Root) -> "FactoredJacobian":
        return self if root.is_identity else replace(self, g=scaled_gradients(self.g, root))

    def _row_positions(self) -> Array | None:
        return self.positions

    def _turned(self, inputs: Array, outputs: Array) -> "FactoredJacobian":
        return replace(self, a=turn(self.a, inputs), g=turn(self.g, outputs))

    def _cached_runs(self) -> Iterable[tuple[slice, "FactoredJacobian"]]:
        (n, c, t, out), width = self.g.shape, self.a.shape[2]
        # Each run reads the eigenvectors anew, so it needs enough rows to pay for that.
        entries = max(8 * backend_of(self.a)._block(self.a), out * out + width * width)
        runs = list(chunks(n, t * (width + c * out), entries))
        return ((rows, self.rows(rows) if runs[1:] else self) for rows in runs)

    def output_gram(self, root: Root) -> Array:
        return outer_sum(self.scaled(root).g)

    def output_squares(self, root: Root) -> Array:
        ops = backend_of(self.a)
        return ops.sum_squares(transpose(ops.pool_rows(self.scaled(root).g)))

    def squares(self, root: Root) -> Array:
        if self.a.shape[1] != 1:  # sum over the positions first, then square
            return super().squares(root)
        ops, g = backend_of(self.a), self.scaled(root).g[:, :, 0, :]
        return _outer_squares(self.a, ops.xp.sum(g * g, axis=1))

    def weigh(self, variances: Array, centre: Centre | None = None) -> Array:
        if self.a.shape[1] != 1:
            return super().weigh(variances, centre)
        return self._weigh_along(None, None, variances, centre)

    def weigh_in(self, basis: Basis, variances: Array, centre: Centre | None = None) -> Array:
        if self.a.shape[1] != 1 or not (vectors := self._vectors_of(basis)):
            return super().weigh_in(basis, variances, centre)
        runs = ((run, centre and centre.rows(rows)) for rows, run in self._cached_runs())
        return concat([run._weigh_along(*vectors, variances, own) for run, own in runs], 0)

    def _weigh_along(
        self, qa: Array | None, qg: Array | None, v: Array, centre: Centre | None
    ) -> Array:
        forms = partial(with_centred, centre=centre)
        return predictive_variances(self.a, self.g[:, :, 0, :], qa, qg, v, forms)

    def diagonal_roots(self, variances: Array, joint: bool) -> Iterator[Array]:
        if self.a.shape[1] != 1 or joint:
            return super().diagonal_roots(variances, joint)
        return iter([self.g[:, :, 0, :] * safe_sqrt(layer_variances(self.a, variances[None, :]))])

    def times(self, vectors: Array) -> Array:
        ops, (n, c, t, out) = backend_of(self.a), self.g.shape
        xp, width, r = ops.xp, self.a.shape[2], vectors.shape[1]
        by_input = xp.permute_dims(xp.reshape(vectors, (out, width, r)), (1, 0, 2))
        change = project(self.a, xp.reshape(by_input, (width, out * r)))
        return ops.matmul(xp.reshape(self.g, (n, c, t * out)), xp.reshape(change, (n, t * out, r)))

    def transpose_times(self, z: Array) -> Array:
        ops, (n, c, t, out) = backend_of(self.a), self.g.shape
        xp, width, r = ops.xp, self.a.shape[2], z.shape[2]
        back = ops.matmul(transpose(xp.reshape(self.g, (n, c, t * out))), z)
        by_input = ops.matmul(transpose(as_matrix(self.a)), xp.reshape(back, (n * t, out * r)))
        by_output = xp.permute_dims(xp.reshape(by_input, (width, out, r)), (1, 0, 2))
        return xp.reshape(by_output, (out * width, r))


@dataclass(frozen=True)
class DirectJacobian(WeightJacobian):
    """The Jacobian of a layer with inputs `a` ``(n, 1, in)``, whose ``c`` outputs are the model's.

    It needs no gradients but, after a rotation, the `mixing` ``(c, c)`` that all rows share. If it
    `is_centred`, the outputs' plain mean is subtracted from them.
    """

    a: Array
    outputs: int
    mixing: Array | None = None
    is_centred: bool = False

    @property
    def shape(self) -> tuple[int, int, int]:
        return self.a.shape[0], self.outputs, self.outputs * self.a.shape[2]

    def _factored(self) -> FactoredJacobian:
        what, advice = "The gradients of a layer's own outputs", 'Use structure="kron" or "diag"'
        reserve(what, (self.outputs, self.outputs), self.a, advice, 0)
        g = identity(self.outputs, self.a) if self.mixing is None else self.mixing
        g = g - backend_of(g).xp.mean(g, axis=0) if self.is_centred else g
        shape = (self.a.shape[0], self.outputs, 1, self.outputs)
        return FactoredJacobian(self.a, backend_of(g).xp.broadcast_to(g[None, :, None, :], shape))

    def rows(self, rows: slice) -> "DirectJacobian":
        return replace(self, a=self.a[rows, ...])

    def centred(self, centre: Centre) -> "DirectJacobian":
        return replace(self, is_centred=True)

    def dense(self) -> Array:
        return self._factored().dense()

    def scaled(self, root: Root) -> FactoredJacobian:
        return self._factored().scaled(root)

    def _turned(self, inputs: Array, outputs: Array) -> "DirectJacobian":
        if outputs.ndim == 1:
            return replace(self, a=turn(self.a, inputs))
        mixing = outputs if self.mixing is None else project(self.mixing, outputs)
        return replace(self, a=turn(self.a, inputs), mixing=mixing)

    @property
    def _is_plain(self) -> bool:
        return self.mixing is None and not self.is_centred

    def output_gram(self, root: Root) -> Array:
        if not self._is_plain:
            return self._factored().output_gram(root)
        return root.total(self.shape[:2], self.a)

    def output_squares(self, root: Root) -> Array:
        if not self._is_plain:
            return self._factored().output_squares(root)
        return sum_first(root.diagonal(self.shape[:2], self.a))

    def squares(self, root: Root) -> Array:
        if self.is_centred:
            return self._factored().squares(root)
        if self.mixing is not None:
            return _outer_squares(self.a, root.diagonal_along(self.mixing, self.shape[:2]))
        return _outer_squares(self.a, root.diagonal(self.shape[:2], self.a))

    def weigh(self, variances: Array, centre: Centre | None = None) -> Array:
        spread = layer_variances(self.a, variances)
        forms = [self, self.centred(centre)] if centre else [self]
        return concat([form._mixed(spread) for form in forms], axis=-1)

    def _mixed(self, spread: Array) -> Array:
        """The outputs' variances ``(n, c, k)``, from those before the mixing ``(n, k, c)``."""
        xp, c = backend_of(spread).xp, self.outputs
        if self.mixing is None and self.is_centred:
            return transpose(spread * (1 - 2 / c) + xp.sum(spread, axis=-1, keepdims=True) / c**2)
        if self.mixing is None:
            return transpose(spread)
        centre = xp.mean(self.mixing, axis=0) if self.is_centred else 0.0
        parts = [
            project(spread, transpose((self.mixing[part, :] - centre) ** 2))
            for part in chunks(c, c, CHUNK // 4)
        ]
        return transpose(xp.concat(parts, axis=-1))

    def times(self, vectors: Array) -> Array:
        if not self._is_plain:
            return super().times(vectors)
        xp, (n, c, _), r = backend_of(self.a).xp, self.shape, vectors.shape[1]
        weights = xp.reshape(transpose(vectors), (r * c, self.a.shape[2]))
        return transpose(xp.reshape(project(self.a, transpose(weights)), (n, r, c)))

    def transpose_times(self, z: Array) -> Array:
        if not self._is_plain:
            return super().transpose_times(z)
        ops, (n, c, d), r = backend_of(z), self.shape, z.shape[2]
        product = ops.matmul(transpose(ops.xp.reshape(z, (n, c * r))), self.a[:, 0, :])
        return ops.xp.reshape(transpose(ops.xp.reshape(product, (c, r, d // c))), (d, r))

    def curvature_times(self, root: Root, vectors: Array) -> Array:
        if not self._is_plain:
            return super().curvature_times(root, vectors)
        xp = backend_of(vectors).xp
        bent = root.curvature_times(xp.permute_dims(self.times(vectors), (2, 0, 1)))
        bent = bent if root.weight is None else bent * root.weight[:, None]
        return self.transpose_times(xp.permute_dims(bent, (1, 2, 0)))

    def variances(self, factor: Factor, centre: Centre | None = None) -> Array:
        n, c, d = self.shape
        has_many_rows = not is_symbolic(n) and n * c >= d
        blocks = factor.root_columns(d // c) if has_many_rows and c > 1 and self._is_plain else None
        if blocks is None:
            return super().variances(factor, centre)
        # An output depends on its own row of the weight alone: c times less work than a solve.
        ops = backend_of(self.a)
        xp, zeros = ops.xp, ops.xp.zeros_like(blocks[0])

        def filled(block: Array) -> Array:
            return xp.concat([zeros[: zeros.shape[0] - block.shape[0], :], block], axis=0)

        def variance(block: Array) -> Array:
            return ops.sum_squares(ops.matmul(self.a[:, 0, :], transpose(ops.qr_triangle(block))))

        forms = [[variance(block) for block in blocks]]
        if centre:
            mean = add_up(map(filled, blocks)) / c
            forms.append([variance(filled(block) - mean) for block in blocks])
        return xp.stack([xp.stack(form, axis=1) for form in forms], axis=-1)

    def sampler(self, factor: Factor) -> Callable[[Array], Array] | None:
        form = factor.diagonal_form()
        if form is None or not (form[0].is_identity or form[0].kronecker_vectors()):
            return None
        rotated = self.rotated(form[0])
        assert isinstance(rotated, DirectJacobian)
        return partial(rotated._draw, form[1])

    def _draw(self, variances: Array, noise: Array) -> Array:
        """Each row's outputs for weights of these `variances`, from normals ``(count, n, c)``."""
        own = noise * safe_sqrt(layer_variances(self.a, variances[None, :])[:, 0, :])
        return own if self.mixing is None else project(own, transpose(self.mixing))

    def diagonal_roots(self, variances: Array, joint: bool) -> Iterator[Array]:
        return self._factored().diagonal_roots(variances, joint)


def scaled_gradients(g: Array, root: Root) -> Array:
    """The gradients ``(n, k, t, out)`` along a `root`, from the outputs' own ``(n, c, t, out)``."""
    xp, (n, c, t, out) = backend_of(g).xp, g.shape
    scaled = root.apply(xp.reshape(g, (n, c, t * out)))
    return xp.reshape(scaled, (n, scaled.shape[1], t, out))


def _outer_squares(a: Array, g_squared: Array) -> Array:
    ops = backend_of(a)
    return ops.xp.reshape(ops.matmul(transpose(g_squared), a[:, 0, :] ** 2), (-1,))
