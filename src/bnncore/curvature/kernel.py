"""Curvature inside the span of some rows' gradients, at a cost that the weights do not set.

The first pass picks a basis ``B``. If that holds every row, the curvature is ``B'B``. Otherwise the
second pass sums ``Phi'Phi`` for ``Phi = K(rows, B) K(B, B)^(-1/2)``, which is the exact curvature
of the rows' projections on that span (Williams and Seeger, 2001).
"""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any, ClassVar, cast

from bnncore.backend import backend_of
from bnncore.backend.inputs import Call, accept, check_integer, copy
from bnncore.backend.memory import reserve
from bnncore.backend.records import record
from bnncore.backend.transfer import map_arrays, move_like
from bnncore.curvature.base import Curvature, Structure
from bnncore.curvature.diagonal import DiagonalOperator
from bnncore.curvature.kernel_factor import (
    KernelFactor,
    by_layer,
    column_squares,
    in_float64,
    outside,
)
from bnncore.curvature.operator import Operator
from bnncore.errors import InvalidValueError
from bnncore.factors.base import Factor, require_pivots
from bnncore.factors.sides import side_matrix, side_transpose
from bnncore.jacobians.base import Jacobian
from bnncore.jacobians.kernel import (
    Layers,
    OuterProducts,
    combine,
    in_runs,
    kernel,
    kernel_diagonal,
    stacked,
    times,
)
from bnncore.jacobians.root import Root
from bnncore.maths import cholesky
from bnncore.maths.decompositions import gram_eigh
from bnncore.maths.kfac import turn
from bnncore.maths.laplace import singular
from bnncore.maths.layout import spans_of
from bnncore.maths.linalg import (
    as_matrix,
    concat,
    diagonal,
    epsilon,
    project,
    semidefinite,
    transpose,
)
from bnncore.maths.sequences import golden_sequence
from bnncore.maths.special import safe_sqrt
from bnncore.typing import Array

_ROUNDING = 0.05  # the share of the noise that rounding may add to a variance


def _inverse(x: Array, floor: Array | float = 0.0) -> Array:
    """``1 / x``, and 0 where `x` is not above the `floor`."""
    xp = backend_of(x).xp
    return xp.astype(x > floor, x.dtype) / xp.where(x > floor, x, xp.ones_like(x))


def whitening(gram: Array, level: float) -> Array:
    """``W`` for which ``W' gram W`` is 1, but 0 along eigenvalues below this relative `level`."""
    xp = backend_of(gram).xp
    units = safe_sqrt(_inverse(diagonal(gram)))  # a short row spans as much as a long one
    values, vectors = gram_eigh(gram * units * units[:, None])
    return units[:, None] * vectors * safe_sqrt(_inverse(values, level * xp.max(values)))


@record(mixing="m m?")
class KernelCurvature(Operator, Curvature):
    """The Gram matrix of the rows ``mixing' B``. A vector of ones stands for the identity."""

    structure: ClassVar[str] = "kernel"
    squares_condition: ClassVar[bool] = False  # QR is no remedy at these sizes
    basis: tuple[OuterProducts, ...]
    mixing: Array

    def __add__(self, other: Curvature) -> Curvature:
        raise InvalidValueError(
            "Kernel curvature does not add, since each fit has its own basis. Fit it once on all "
            'the data, or use structure="kron", "diag" or "full".'
        )

    def scaled(self, factor: Array) -> Curvature:
        root = backend_of(factor).xp.sqrt(factor)
        basis = (replace(own, gradients=own.gradients * root) for own in self.basis)
        return KernelCurvature(tuple(basis), self.mixing)

    @property
    def size(self) -> int:
        return sum(own.size for own in self.basis)

    def __matmul__(self, vectors: Array) -> Array:
        along = turn(times(self.basis, transpose(vectors)), self.mixing)
        return transpose(combine(self.basis, turn(along, side_transpose(self.mixing))))

    def diagonal(self) -> Array:
        if self.mixing.ndim == 1:
            return concat([own.jacobian.squares(Root()) for own in self.basis], axis=0)
        return column_squares(self.basis, transpose(self.mixing))

    def probe(self) -> Array:
        return kernel_diagonal(self.basis, [1.0] * len(self.basis))[:, 0]

    def is_singular(self) -> bool:
        return bool(self.mixing.shape[0] < self.size)

    def _suits(self, call: Call, prior: Array) -> Array:
        """Whether a `prior` is above 0, and is one number within each layer."""
        spans = spans_of(own.size for own in self.basis) if prior.ndim else []
        even = [call.xp.all(prior[span] == prior[span.start]) for span in spans]
        xp = backend_of(prior).xp
        return xp.all(xp.stack([xp.all(prior > 0), *even]))

    def _among_rows(self, call: Call, variances: Sequence[Array]) -> Array:
        """``R V R'``, in float64."""
        basis, mixing, wide = in_float64(call, (self.basis, self.mixing, tuple(variances)))
        return turn(transpose(turn(kernel(basis, basis, wide)[:, 0, :], mixing)), mixing)

    def factorize(self, call: Call, prior: Array, noise: Array, previous: Factor | None) -> Factor:
        xp, suits = call.xp, self._suits(call, prior)
        if call.reads(suits) and not bool(suits):
            return super().factorize(call, prior, noise, None)
        variances = by_layer(self.basis, prior if prior.ndim else xp.ones_like(prior))
        gram, ridge = self._among_rows(call, variances), noise if prior.ndim else noise * prior
        wide, (shift,) = accept(ridge=move_like(ridge, gram), check=call.check)
        lower = move_like(cholesky.factor(wide, gram, singular, shift), prior)
        # A variance is a difference, and is known only to the rounding of the prior's variance.
        rounding = epsilon(prior) * kernel_diagonal(self.basis, variances)[:, 0]
        lower = require_pivots(call, xp.logical_and(rounding <= _ROUNDING * ridge, suits), lower)
        return KernelFactor(self.mixing, lower, prior, noise, self.basis)

    def eigenvalues(self, prior: Array, factor: Factor) -> Array:
        if not isinstance(factor, KernelFactor):
            return super().eigenvalues(prior, factor)
        gram = self._among_rows(accept(like=prior)[0], by_layer(self.basis, prior))
        return move_like(semidefinite(backend_of(gram).eigvalsh(gram)), prior)

    def _sweep(
        self, prior: Array, factor: Factor, noise: Array
    ) -> tuple[Array, Callable[[Any, Array], Array]]:
        if not isinstance(factor, KernelFactor):
            return super()._sweep(prior, factor, noise)
        variances = by_layer(self.basis, prior)
        wide, vectors = gram_eigh(self._among_rows(accept(like=prior)[0], variances))
        values = move_like(wide, prior)
        mixing = project(side_matrix(self.mixing), move_like(vectors, prior))

        def under(jacobian: Jacobian, multiples: Array) -> Array:
            shares, found = 1 / (values[:, None] + noise * multiples), []
            for _, rows in in_runs(jacobian, values.shape[0]):
                explained = project(
                    project(kernel(rows, self.basis, variances), mixing) ** 2, shares
                )
                whole = kernel_diagonal(rows, variances)[..., None] + 0 * explained
                found.append(outside(whole, explained) / multiples)
            return concat(found, axis=0)

        return values / noise, under


@record()
class Candidates(Curvature):
    """The rows with the least `keys`, up to a `limit`. The next row's key follows the `phase`."""

    _is_selection: ClassVar[bool] = True
    basis: tuple[OuterProducts, ...]
    keys: Array
    phase: Array
    limit: int
    complete: bool = True

    def operator(self) -> Operator:
        return KernelCurvature(self.basis, backend_of(self.keys).xp.ones_like(self.keys))

    def __add__(self, other: Curvature) -> "Candidates":
        assert isinstance(other, Candidates)
        keys = backend_of(self.keys).xp.concat([self.keys, other.keys])
        basis, complete = stacked([self.basis, other.basis]), self.complete and other.complete
        return Candidates(basis, keys, other.phase, self.limit, complete).cut()

    def cut(self) -> "Candidates":
        if self.keys.shape[0] <= self.limit:
            return self
        xp = backend_of(self.keys).xp
        least = xp.argsort(self.keys)[: self.limit]

        def take(x: Array) -> Array:
            return xp.take(x, least, axis=0)

        basis, keys = map_arrays(take, (self.basis, self.keys))
        return replace(self, basis=basis, keys=keys, complete=False)


@record()
class Span(Curvature):
    """A `basis`, each layer's weight in the kernel, and ``K(B, B)^(-1/2)``."""

    basis: tuple[OuterProducts, ...]
    metric: tuple[Array, ...]
    whitening: Array

    @classmethod
    def of(cls, basis: tuple[OuterProducts, ...]) -> "Span":
        """Every layer weighs the same, so that the span's projection has no units."""
        like = basis[0].inputs
        metric = tuple(_inverse(backend_of(like).xp.mean(own.squares())) for own in basis)
        wide, weights = in_float64(accept(like=like)[0], (basis, metric))
        level = max(epsilon(like) ** 1.3, 8 * epsilon(weights[0]))
        return cls(
            basis, metric, move_like(whitening(kernel(wide, wide, weights)[:, 0, :], level), like)
        )

    def operator(self) -> Operator:
        return KernelCurvature(self.basis, self.whitening)


@record()
class Projected(Curvature):
    """``Phi'Phi``. It is empty if the basis holds every row."""

    gram: Array
    parameters: int

    def operator(self) -> Operator:
        """It stands for no matrix until `Kernel.finish` has given it its basis."""
        xp = backend_of(self.gram).xp
        return DiagonalOperator(xp.broadcast_to(0 * xp.sum(self.gram), (self.parameters,)))


@record()
class Kernel(Structure):
    """Linearised Laplace by the tangent kernel, which ``structure="kernel"`` stands for.

    It holds its basis rows' layer inputs, as a Gaussian process holds its training rows.

    Parameters
    ----------
    basis
        The most gradients to hold. It is exact while rows times outputs are no more than this.
    """

    name: ClassVar[str] = "kernel"
    passes: ClassVar[int] = 2
    couples_layers: ClassVar[bool] = True
    _is_projection: ClassVar[bool] = True
    basis: int = 1500

    def __post_init__(self) -> None:
        check_integer("basis", self.basis)

    def gather(self, jacobian: Jacobian, root: Root, earlier: Curvature | None) -> Curvature:
        return self.accumulate(None, jacobian, root, earlier)

    def accumulate(
        self, total: Curvature | None, jacobian: Jacobian, root: Root, earlier: Curvature | None
    ) -> Curvature:
        ops, like, size = backend_of(jacobian.like), jacobian.like, jacobian.shape[2]
        if isinstance(earlier, KernelCurvature):
            return Projected(ops.xp.zeros((0, 0), dtype=like.dtype, device=ops.device(like)), size)
        for _, rows in in_runs(jacobian.scaled(root), self.basis):
            if isinstance(earlier, Span):
                phi = project(kernel(rows, earlier.basis, earlier.metric), earlier.whitening)
                before = total.gram if isinstance(total, Projected) else None
                total = Projected(ops.gram(as_matrix(phi), before), size)
            else:
                own = self._candidates(rows, cast("Candidates | None", total))
                total = own.cut() if total is None else total + own
        assert total is not None
        return total

    def _candidates(self, rows: Layers, before: Candidates | None) -> Candidates:
        """Keys spread the basis evenly over rows in any order. Gradients of 0 come last."""
        basis = tuple(OuterProducts(copy(x.inputs), copy(x.gradients)).by_output() for x in rows)
        like, held = basis[0].inputs, before.keys.shape[0] if before else 0
        ops, count = backend_of(like), like.shape[0]
        shape = min(self.basis, held + count), max(own.gradients.shape[2] for own in basis)
        advice = 'Choose fewer layers that run at several positions, or use structure="kron"'
        reserve("The basis rows' gradients in one layer", shape, like, advice, 0)
        steps = ops.from_host(golden_sequence(0, count + 1), like.dtype, ops.device(like))
        steps = steps + before.phase if before else steps
        steps = steps - ops.xp.floor(steps)
        idle = ops.xp.astype(kernel_diagonal(basis, [1.0] * len(basis))[:, 0] == 0, like.dtype)
        return Candidates(basis, steps[:-1] + idle, steps[-1], self.basis)

    def finish(self, total: Curvature, earlier: Curvature | None, index: int) -> Curvature:
        if isinstance(total, Candidates):
            call, (keys,) = accept(keys=total.keys)
            call.finite("The kernel", kernel_diagonal(total.basis, [1.0] * len(total.basis)))
            exact = KernelCurvature(total.basis, call.xp.ones_like(keys))
            return exact if total.complete else Span.of(total.basis)
        if not isinstance(earlier, Span):
            assert earlier is not None
            return earlier
        call, (gram,) = accept(gram=cast(Projected, total).gram)
        wide, white = in_float64(call, (call.finite("The kernel", gram), earlier.whitening))
        values, vectors = gram_eigh(wide)
        mixing = project(white, vectors * safe_sqrt(values))
        return KernelCurvature(earlier.basis, move_like(mixing, gram))
