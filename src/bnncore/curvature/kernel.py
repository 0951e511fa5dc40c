"""Curvature inside the span of some rows' gradients, at a cost that the weights do not set.

The first pass picks a basis ``B``. If that holds every row, the curvature is ``B'B``. Otherwise the
second pass sums ``Phi'Phi`` for ``Phi = K(rows, B) K(B, B)^(-1/2)``, which is the exact curvature
of the rows' projections on that span (Williams and Seeger, 2001).
"""

from dataclasses import replace
from typing import ClassVar, cast

from bnncore.arrays.inputs import accept, check_integer, copy
from bnncore.arrays.memory import reserve
from bnncore.arrays.transfer import map_arrays, move_like
from bnncore.backend import backend_of
from bnncore.backend.records import record
from bnncore.curvature.base import Curvature, Structure
from bnncore.curvature.kernel_operator import KernelOperator, in_float64
from bnncore.errors import InvalidValueError
from bnncore.jacobians.base import Jacobian
from bnncore.jacobians.kernel import (
    Layers,
    OuterProducts,
    in_runs,
    kernel,
    kernel_diagonal,
    stacked,
)
from bnncore.jacobians.root import Root
from bnncore.maths.decompositions import gram_eigh
from bnncore.maths.linalg import as_matrix, epsilon, project
from bnncore.maths.sequences import golden_sequence
from bnncore.maths.special import safe_sqrt
from bnncore.operators.base import Operator
from bnncore.operators.diagonal import DiagonalOperator
from bnncore.typing import Array


def _inverse(x: Array, floor: Array | float = 0.0) -> Array:
    """``1 / x``, and 0 where `x` is not above the `floor`."""
    xp = backend_of(x).xp
    return xp.astype(x > floor, x.dtype) / xp.where(x > floor, x, xp.ones_like(x))


def whitening(gram: Array, level: float) -> Array:
    """``W`` for which ``W' gram W`` is 1, but 0 along eigenvalues below this relative `level`."""
    xp = backend_of(gram).xp
    units = safe_sqrt(_inverse(xp.linalg.diagonal(gram)))  # a short row spans as much as a long one
    values, vectors = gram_eigh(gram * units * units[:, None])
    return units[:, None] * vectors * safe_sqrt(_inverse(values, level * xp.max(values)))


@record(mixing="m m?")
class KernelCurvature(Curvature):
    """The Gram matrix of the rows ``mixing' B``. A vector of ones stands for the identity."""

    structure: ClassVar[str] = "kernel"
    basis: tuple[OuterProducts, ...]
    mixing: Array

    def operator(self) -> KernelOperator:
        return KernelOperator(self.basis, self.mixing)

    def __add__(self, other: Curvature) -> Curvature:
        raise InvalidValueError(
            "Kernel curvature does not add, since each fit has its own basis. Fit it once on all "
            'the data, or use structure="kron", "diag" or "full".'
        )

    def scaled(self, factor: Array) -> Curvature:
        root = backend_of(factor).xp.sqrt(factor)
        basis = (replace(own, gradients=own.gradients * root) for own in self.basis)
        return KernelCurvature(tuple(basis), self.mixing)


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
        return KernelOperator(self.basis, backend_of(self.keys).xp.ones_like(self.keys))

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
        return KernelOperator(self.basis, self.whitening)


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
