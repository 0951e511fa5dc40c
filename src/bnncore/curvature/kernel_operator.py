"""The posterior of a curvature ``R'R`` whose rows ``R = mixing' B`` are never formed.

By Woodbury's identity, a row ``j`` has the variance ``j V j' - |L^-1 R V j'|^2``, for the prior's
variances ``V`` and ``L L' = R V R' + noise``. Every product in that is a kernel.
"""

from collections.abc import Callable, Sequence
from typing import Any, ClassVar, TypeVar

from bnncore.arrays.inputs import Call, accept
from bnncore.arrays.memory import chunks
from bnncore.arrays.transfer import float64_beside, map_arrays, move_like
from bnncore.backend import backend_of
from bnncore.backend.records import record
from bnncore.errors import ShapeError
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
from bnncore.jacobians.root import Root
from bnncore.maths import cholesky
from bnncore.maths.decompositions import covariance_root, gram_eigh, widened
from bnncore.maths.linalg import (
    add_up,
    as_matrix,
    concat,
    epsilon,
    project,
    semidefinite,
    transpose,
)
from bnncore.operators.base import Operator
from bnncore.operators.factor import Factor, require_pivots, singular
from bnncore.operators.layout import spans_of
from bnncore.operators.sides import side_matrix, side_transpose, turn
from bnncore.operators.triangular import RowFactor
from bnncore.typing import Array

T = TypeVar("T")
_ROUNDING = 0.05  # the share of the noise that rounding may add to a variance


def in_float64(call: Call[Any], arrays: T) -> T:
    """A record or tuple in float64: on its device, or else on the host if it can be read."""

    def wide(x: Array) -> Array:
        if (dtype := float64_beside(x)) is not None:
            return backend_of(x).xp.astype(x, dtype)
        return widened(x) if call.reads(x) else x

    return map_arrays(wide, arrays)


def _by_layer(basis: Layers, prior: Array) -> list[Array]:
    """Each layer's prior variance, for a `prior` that is one number within each layer."""
    spans = spans_of(own.size for own in basis)
    return [1 / (prior[span.start] if prior.ndim else prior) for span in spans]


def _outside(whole: Array, inside: Array) -> Array:
    """A squared length less that of a projection, which only rounding can make negative."""
    xp = backend_of(whole).xp
    return xp.where(whole < inside, xp.zeros_like(whole), whole - inside)


def _column_squares(basis: Layers, coefficients: Array) -> Array:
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
        squares = _column_squares(self.basis, whitened)
        squares = squares / self.prior if self.prior.ndim else squares
        return _outside(ops.xp.ones_like(squares), squares) / self.prior

    def _explained(self, rows: Layers) -> Array:
        """``(n, c, m)``, whose outer products are what the data take from the prior covariance."""
        ops, variances = backend_of(self.lower), _by_layer(self.basis, self.prior)
        cross = turn(kernel(rows, self.basis, variances), self.rows)
        solved = transpose(ops.solve_triangular(self.lower, transpose(as_matrix(cross))))
        solved = solved if self.prior.ndim else solved * ops.xp.sqrt(self.prior)
        return ops.xp.reshape(solved, cross.shape)

    def _variances(self, jacobian: Jacobian, centre: Centre | None) -> Array:
        ops, variances, found = backend_of(self.lower), _by_layer(self.basis, self.prior), []
        for some, rows in in_runs(jacobian, self.lower.shape[0]):
            forms = [(rows, self._explained(rows))]
            if centre:
                less = centre.rows(some).subtract
                centred = [OuterProducts(own.inputs, less(own.gradients)) for own in rows]
                forms.append((centred, less(forms[0][1])))
            parts = [_outside(kernel_diagonal(x, variances), ops.sum_squares(y)) for x, y in forms]
            found.append(ops.xp.stack(parts, axis=-1))
        return concat(found, axis=0)

    def _root(self, jacobian: Jacobian, joint: bool) -> Array:
        ops, variances = backend_of(self.lower), _by_layer(self.basis, self.prior)
        rows, (n, c, _) = outer_products(jacobian), jacobian.shape
        explained = self._explained(rows)
        if joint:
            prior = as_matrix(kernel(rows, [own.by_output() for own in rows], variances))
            explained = as_matrix(explained)
        else:
            prior = add_up(x.within_rows() * own for x, own in zip(rows, variances, strict=True))
        root = covariance_root(prior - ops.matmul(explained, transpose(explained)))
        return ops.xp.reshape(root, (n, c, root.shape[-1]))


@record(mixing="m m?")
class KernelOperator(Operator):
    """``R'R`` for the rows ``R = mixing' B``."""

    squares_condition: ClassVar[bool] = False  # QR is no remedy at these sizes
    basis: tuple[OuterProducts, ...]
    mixing: Array

    @property
    def size(self) -> int:
        return sum(own.size for own in self.basis)

    def __matmul__(self, vectors: Array) -> Array:
        along = turn(times(self.basis, transpose(vectors)), self.mixing)
        return transpose(combine(self.basis, turn(along, side_transpose(self.mixing))))

    def diagonal(self) -> Array:
        if self.mixing.ndim == 1:
            return concat([own.jacobian.squares(Root()) for own in self.basis], axis=0)
        return _column_squares(self.basis, transpose(self.mixing))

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
        variances = _by_layer(self.basis, prior if prior.ndim else xp.ones_like(prior))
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
        gram = self._among_rows(accept(like=prior)[0], _by_layer(self.basis, prior))
        return move_like(semidefinite(backend_of(gram).eigvalsh(gram)), prior)

    def _sweep(
        self, prior: Array, factor: Factor, noise: Array
    ) -> tuple[Array, Callable[[Any, Array], Array]]:
        if not isinstance(factor, KernelFactor):
            return super()._sweep(prior, factor, noise)
        variances = _by_layer(self.basis, prior)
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
                found.append(_outside(whole, explained) / multiples)
            return concat(found, axis=0)

        return values / noise, under
