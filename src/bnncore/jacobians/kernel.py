"""The tangent kernel ``J J'`` between two sets of rows, from Jacobians that stay factored.

For a layer that is used once in a row, with inputs ``A`` and output gradients ``G``, it is
``(A A') * (G G')``, entry by entry. Any other layer's gradient is held whole, with an input of 1.
"""

from collections.abc import Iterator, Sequence

from bnncore.backend import backend_of
from bnncore.backend.memory import chunks
from bnncore.backend.records import record
from bnncore.jacobians.base import Jacobian
from bnncore.jacobians.factored import DirectJacobian, FactoredJacobian
from bnncore.jacobians.joined import JoinedJacobian
from bnncore.maths.layout import spans_of
from bnncore.maths.linalg import add_up, as_matrix, concat, project, transpose
from bnncore.typing import Array


@record(inputs="n i", gradients="n c o")
class OuterProducts:
    """A layer's Jacobian ``(n, c, o i)``, as the products of `gradients` and `inputs`."""

    inputs: Array
    gradients: Array

    @classmethod
    def of(cls, jacobian: Jacobian) -> "OuterProducts":
        if isinstance(jacobian, DirectJacobian):
            jacobian = jacobian._factored()
        if isinstance(jacobian, FactoredJacobian) and jacobian.a.shape[1] == 1:
            return cls(jacobian.a[:, 0, :], jacobian.g[:, :, 0, :])
        dense = jacobian.dense()
        return cls(backend_of(dense).xp.ones_like(dense[:, 0, :1]), dense)

    @property
    def size(self) -> int:
        return int(self.inputs.shape[1] * self.gradients.shape[2])

    @property
    def jacobian(self) -> FactoredJacobian:
        return FactoredJacobian(self.inputs[:, None, :], self.gradients[:, :, None, :])

    def like(self, other: "OuterProducts") -> "OuterProducts":
        """The same rows in the form of the `other`, if that is the whole gradient."""
        if self.inputs.shape[1] <= other.inputs.shape[1]:
            return self
        xp = backend_of(self.inputs).xp
        return OuterProducts(xp.ones_like(self.inputs[:, :1]), self.jacobian.dense())

    def by_output(self) -> "OuterProducts":
        """The same with each output as a row of its own."""
        xp, (n, c, _) = backend_of(self.inputs).xp, self.gradients.shape
        inputs = xp.broadcast_to(self.inputs[:, None, :], (n, c, self.inputs.shape[1]))
        return OuterProducts(as_matrix(inputs), as_matrix(self.gradients)[:, None, :])

    def squares(self) -> Array:
        """The kernel's diagonal, ``(n, c)``."""
        ops = backend_of(self.inputs)
        return ops.sum_squares(self.gradients) * ops.sum_squares(self.inputs)[:, None]

    def within_rows(self) -> Array:
        """The kernel between the outputs of each row, ``(n, c, c)``."""
        ops, g = backend_of(self.inputs), self.gradients
        return ops.matmul(g, transpose(g)) * ops.sum_squares(self.inputs)[:, None, None]


Layers = Sequence[OuterProducts]


def _by_layer(jacobian: Jacobian) -> Sequence[Jacobian]:
    return jacobian.parts if isinstance(jacobian, JoinedJacobian) else [jacobian]


def outer_products(jacobian: Jacobian) -> tuple[OuterProducts, ...]:
    """Each layer of a block's Jacobian."""
    return tuple(map(OuterProducts.of, _by_layer(jacobian)))


def in_runs(jacobian: Jacobian, columns: int) -> Iterator[tuple[slice, Layers]]:
    """`outer_products` for runs of rows, which leave room for so many `columns` of the kernel."""
    n, c, _ = jacobian.shape
    first = outer_products(jacobian.rows(slice(0, min(n, 1))))
    for rows in chunks(n, c * (columns + sum(own.gradients.shape[2] for own in first))):
        yield rows, outer_products(jacobian.rows(rows))


def stacked(sets: Sequence[Layers]) -> tuple[OuterProducts, ...]:
    """The rows of all these `sets`, one after another."""

    def joined(parts: Sequence[OuterProducts]) -> OuterProducts:
        plainest = min(parts, key=lambda own: own.inputs.shape[1])
        parts = [own.like(plainest) for own in parts]
        inputs, gradients = zip(*((own.inputs, own.gradients) for own in parts), strict=True)
        return OuterProducts(concat(inputs, 0), concat(gradients, 0))

    return tuple(map(joined, zip(*sets, strict=True)))


def kernel(rows: Layers, basis: Layers, variances: Sequence[Array | float]) -> Array:
    """``J V B'``, ``(n, c, m)``, for a `basis` of one output, and a variance for each layer."""

    def term(x: OuterProducts, b: OuterProducts, variance: Array | float) -> Array:
        x, b = x.like(b), b.like(x)
        inputs = project(x.inputs * variance, transpose(b.inputs))
        return inputs[:, None, :] * project(x.gradients, transpose(b.gradients[:, 0, :]))

    return add_up(term(*own) for own in zip(rows, basis, variances, strict=True))


def kernel_diagonal(rows: Layers, variances: Sequence[Array | float]) -> Array:
    """``diag(J V J')``, ``(n, c)``."""
    return add_up(x.squares() * own for x, own in zip(rows, variances, strict=True))


def times(basis: Layers, vectors: Array) -> Array:
    """``vectors B'``, ``(k, m)``, for `vectors` ``(k, d)``."""
    m, width = basis[0].inputs.shape[0], max(own.gradients.shape[2] for own in basis)
    pairs = list(zip(basis, spans_of(own.size for own in basis), strict=True))

    def product(b: OuterProducts, some: Array) -> Array:
        if b.inputs.shape[1] == 1:
            return project(some, transpose(b.gradients[:, 0, :] * b.inputs))
        return transpose(b.jacobian.times(transpose(some))[:, 0, :])

    runs = chunks(vectors.shape[0], m * width)
    return concat([add_up(product(b, vectors[k, span]) for b, span in pairs) for k in runs], 0)


def combine(basis: Layers, coefficients: Array) -> Array:
    """``coefficients B``, ``(k, d)``, for `coefficients` ``(k, m)``."""
    m, width = basis[0].inputs.shape[0], max(own.gradients.shape[2] for own in basis)

    def product(b: OuterProducts, some: Array) -> Array:
        if b.inputs.shape[1] == 1:
            return project(some, b.gradients[:, 0, :] * b.inputs)
        return transpose(b.jacobian.transpose_times(transpose(some)[:, None, :]))

    runs = chunks(coefficients.shape[0], m * width)
    return concat([concat([product(b, coefficients[k, :]) for b in basis], 1) for k in runs], 0)
