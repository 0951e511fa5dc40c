"""The posterior of a curvature ``R'R`` whose rows ``R = mixing' B`` are never formed.

By Woodbury's identity, a row ``j`` has the variance ``j V j' - |L^-1 R V j'|^2``, for the prior's
variances ``V`` and ``L L' = R V R' + noise``. Every product in that is a kernel.
"""

from typing import Any, TypeVar

from bnncore.backend import backend_of
from bnncore.backend.inputs import Call
from bnncore.backend.memory import chunks
from bnncore.backend.records import record
from bnncore.backend.transfer import float64_beside, map_arrays
from bnncore.errors import ShapeError
from bnncore.factors.sides import side_matrix, side_transpose
from bnncore.factors.triangular import RowFactor
from bnncore.jacobians.base import Jacobian
from bnncore.jacobians.centre import Centre
from bnncore.jacobians.kernel import (
    Layers,
    OuterProducts,
    combine,
    in_runs,
    kernel,
    kernel_diagonal,
    outer_products,
    times,
)
from bnncore.maths.decompositions import covariance_root, widened
from bnncore.maths.kfac import turn
from bnncore.maths.layout import spans_of
from bnncore.maths.linalg import (
    add_up,
    as_matrix,
    concat,
    transpose,
)
from bnncore.typing import Array

T = TypeVar("T")


def in_float64(call: Call[Any], arrays: T) -> T:
    """A record or tuple in float64: on its device, or else on the host if it can be read."""

    def wide(x: Array) -> Array:
        if (dtype := float64_beside(x)) is not None:
            return backend_of(x).xp.astype(x, dtype)
        return widened(x) if call.reads(x) else x

    return map_arrays(wide, arrays)


def by_layer(basis: Layers, prior: Array) -> list[Array]:
    """Each layer's prior variance, for a `prior` that is one number within each layer."""
    spans = spans_of(own.size for own in basis)
    return [1 / (prior[span.start] if prior.ndim else prior) for span in spans]


def outside(whole: Array, inside: Array) -> Array:
    """A squared length less that of a projection, which only rounding can make negative."""
    xp = backend_of(whole).xp
    return xp.where(whole < inside, xp.zeros_like(whole), whole - inside)


def column_squares(basis: Layers, coefficients: Array) -> Array:
    """The squared length of each column of ``coefficients B``, ``(d,)``."""
    ops, runs = backend_of(coefficients), chunks(coefficients.shape[0], sum(b.size for b in basis))
    return add_up(ops.sum_squares(transpose(combine(basis, coefficients[k, :]))) for k in runs)


@record(rows="n n?")
class KernelFactor(RowFactor):
    """A `RowFactor` whose `rows` are only the mixing of a `basis`."""

    basis: tuple[OuterProducts, ...]

    @property
    def size(self) -> int:
        return sum(own.size for own in self.basis)

    def check_consistent(self) -> None:
        """Raise if the parts disagree in size, as those from a damaged file may."""
        if {own.gradients.shape[:2] for own in self.basis} != {(self.lower.shape[0], 1)}:
            raise ShapeError("The kernel's basis does not fit its factor.")

    def _relative(self, x: Array) -> Array:
        return x / backend_of(x).xp.sqrt(self.prior) if self.prior.ndim else x

    def _along_rows(self, x: Array) -> Array:
        return turn(times(self.basis, self._relative(x)), self.rows)

    def _from_rows(self, w: Array) -> Array:
        return self._relative(combine(self.basis, turn(w, side_transpose(self.rows))))

    def updated(self, call: Call, rows: Array) -> None:
        return None

    def marginals(self) -> Array:
        ops = backend_of(self.lower)
        whitened = ops.solve_triangular(self.lower, transpose(side_matrix(self.rows)))
        squares = column_squares(self.basis, whitened)
        squares = squares / self.prior if self.prior.ndim else squares
        return outside(ops.xp.ones_like(squares), squares) / self.prior

    def _explained(self, rows: Layers) -> Array:
        """``(n, c, m)``, whose outer products are what the data take from the prior covariance."""
        ops, variances = backend_of(self.lower), by_layer(self.basis, self.prior)
        cross = turn(kernel(rows, self.basis, variances), self.rows)
        solved = transpose(ops.solve_triangular(self.lower, transpose(as_matrix(cross))))
        solved = solved if self.prior.ndim else solved * ops.xp.sqrt(self.prior)
        return ops.xp.reshape(solved, cross.shape)

    def _variances(self, jacobian: Jacobian, centre: Centre | None) -> Array:
        ops, variances, found = backend_of(self.lower), by_layer(self.basis, self.prior), []
        for some, rows in in_runs(jacobian, self.lower.shape[0]):
            forms = [(rows, self._explained(rows))]
            if centre:
                less = centre.rows(some).subtract
                centred = [OuterProducts(own.inputs, less(own.gradients)) for own in rows]
                forms.append((centred, less(forms[0][1])))
            parts = [outside(kernel_diagonal(x, variances), ops.sum_squares(y)) for x, y in forms]
            found.append(ops.xp.stack(parts, axis=-1))
        return concat(found, axis=0)

    def _root(self, jacobian: Jacobian, joint: bool) -> Array:
        ops, variances = backend_of(self.lower), by_layer(self.basis, self.prior)
        rows, (n, c, _) = outer_products(jacobian), jacobian.shape
        explained = self._explained(rows)
        if joint:
            prior = as_matrix(kernel(rows, [own.by_output() for own in rows], variances))
            explained = as_matrix(explained)
        else:
            prior = add_up(x.within_rows() * own for x, own in zip(rows, variances, strict=True))
        root = covariance_root(prior - ops.matmul(explained, transpose(explained)))
        return ops.xp.reshape(root, (n, c, root.shape[-1]))
