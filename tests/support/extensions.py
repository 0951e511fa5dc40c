"""Likelihoods and structures as an outside author would write them, right and wrong."""

import math

import array_api_compat

from bnncore.curvature.full import FullCurvature
from bnncore.extend import (
    Array,
    Curvature,
    DiagonalCurvature,
    DiagonalOperator,
    Likelihood,
    Operator,
    Structure,
    record,
)


def namespace(x):
    return array_api_compat.array_namespace(x)


def as_diagonal(x):
    return x[..., None] * namespace(x).eye(x.shape[-1], dtype=x.dtype)


class Counts(Likelihood):
    """Poisson counts, with only the two methods and without the term in the targets alone."""

    def log_prob(self, outputs, targets):
        xp = namespace(outputs)
        return xp.sum(targets * outputs - xp.exp(outputs), axis=-1)

    def fisher_root(self, outputs, targets):
        return as_diagonal(namespace(outputs).exp(outputs / 2))


class Spread(Likelihood):
    """A mean and a log deviation, for targets that have no last axis."""

    def log_prob(self, outputs, targets):
        mean, log_deviation = outputs[..., 0], outputs[..., 1]
        z = (targets - mean) * namespace(outputs).exp(-log_deviation)
        return -0.5 * z * z - log_deviation - 0.5 * math.log(math.tau)

    def fisher_root(self, outputs, targets):
        xp, log_deviation = namespace(outputs), outputs[..., 1]
        both = [xp.exp(-log_deviation), xp.full_like(log_deviation, math.sqrt(2))]
        return as_diagonal(xp.stack(both, axis=-1))


@record
class Mixed(Likelihood):
    """Unit Gaussian noise on ``outputs @ mixing``: the root is no square, and never changes."""

    mixing: Array

    def log_prob(self, outputs, targets):
        return -0.5 * namespace(outputs).sum((targets - outputs @ self.mixing) ** 2, axis=-1)

    def fisher_root(self, outputs, targets):
        return self.mixing


def variant(base, *arguments, **methods):
    return type(f"Broken{base.__name__}", (base,), methods)(*arguments)


@record
class Shrunk(Structure):
    """The full matrix of each layer, with the entries off the diagonal times `keep`."""

    keep: float = 0.5

    def gather(self, jacobian, root, earlier):
        gram = sum(rows.mT @ rows for rows in jacobian.scaled_rows(root))
        return ShrunkSums(gram, self.keep)


@record
class ShrunkSums(Curvature):
    gram: Array
    keep: float

    def operator(self):
        return ShrunkOperator(self.gram, self.keep)


class ShrunkOperator(Operator):
    """An operator with only the two methods that it must have."""

    def __init__(self, gram, keep):
        self.gram, self.keep = gram, keep

    def __matmul__(self, vectors):
        return (
            self.keep * self.gram @ vectors + (1 - self.keep) * self.diagonal()[:, None] * vectors
        )

    def diagonal(self):
        return namespace(self.gram).linalg.diagonal(self.gram)


@record
class Strongest(Structure):
    """Two passes: the first finds the larger half of the diagonal, and the second couples it."""

    passes = 2

    def gather(self, jacobian, root, earlier):
        squares = jacobian.squares(root)
        if earlier is None:
            return DiagonalCurvature(squares)
        xp = namespace(squares)
        large = xp.astype(earlier.values > xp.mean(earlier.values), squares.dtype)
        rows = jacobian.scaled(root).matrix() * large
        return FullCurvature(rows.mT @ rows + as_diagonal(squares * (1 - large)))


def diagonal_structure(gather):
    """A structure whose diagonal comes from ``gather(jacobian, root)``."""
    return variant(Structure, gather=lambda self, j, root, _: DiagonalCurvature(gather(j, root)))


def operator_structure(**methods):
    """A diagonal structure whose operator has these methods in place of its own."""
    broken = type("BrokenOperator", (DiagonalOperator,), methods)

    class Sums(DiagonalCurvature):
        def operator(self):
            return broken(self.values)

    sums = record(Sums)
    return variant(Structure, gather=lambda self, j, root, _: sums(j.squares(root)))
