"""The check of a structure: that it adds consistently, and that its operator solves rightly."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import TypeAlias

import numpy as np

import bnncore
from bnn_conformance.extensions.common import Host, beside, host, reloaded, require, require_close
from bnncore import LaplaceApproximation, LayerJacobian, Summary
from bnncore.extend import Array, FactoredJacobian, Operator, Root, Structure
from bnncore.maths.linalg import epsilon

Rows: TypeAlias = slice | list[int]
_ROWS, _CLASSES, _INPUTS, _UNITS = 14, 3, 4, 2
_ALL = slice(None)


@dataclass(frozen=True)
class _Layer:
    """A random layer in a classifier: `a` is ``(n, t, in)``, and `g` ``(n, c, t, out)`` or None."""

    description: str
    a: Host
    g: Host | None
    logits: Host
    like: Array

    def jacobian(self, rows: Rows) -> LayerJacobian:
        if self.g is None:
            return LayerJacobian(beside(self.a[rows, 0], self.like))
        return LayerJacobian(beside(self.a[rows], self.like), beside(self.g[rows], self.like))

    def dense(self) -> Host:
        g = np.tile(np.eye(_CLASSES)[:, None], (_ROWS, 1, 1, 1)) if self.g is None else self.g
        return np.asarray(np.einsum("ncto,nti->ncoi", g, self.a).reshape(_ROWS, _CLASSES, -1))

    def batch(self, rows: Rows = _ALL) -> tuple[LayerJacobian, Array, Array]:
        labels = self.logits[rows].argmin(axis=1).astype(np.float64)
        return self.jacobian(rows), beside(self.logits[rows], self.like), beside(labels, self.like)

    def summary(
        self, structure: Structure, rows: Rows = _ALL, weight: Host | None = None
    ) -> Summary:
        return Summary.of(
            *self.batch(rows),
            likelihood="classification",
            structure=structure,
            sample_weight=None if weight is None else beside(weight, self.like),
        )


def _layers(like: Array) -> Iterator[_Layer]:
    rng = np.random.default_rng(0)
    forms = {"a hidden layer": 1, "a layer with three positions": 3, "a last layer": 0}
    for description, positions in forms.items():
        a = rng.standard_normal((_ROWS, positions or 1, _INPUTS))
        g = rng.standard_normal((_ROWS, _CLASSES, positions, _UNITS)) if positions else None
        yield _Layer(description, a, g, rng.standard_normal((_ROWS, _CLASSES)), like)


def _check_sums(structure: Structure, layer: _Layer, tolerance: float) -> None:
    label = f'For {layer.description}, "{structure.name}"'

    def matrix(summary: Summary) -> Array:
        return summary.curvature[0].matrix()

    if structure.passes == 1:
        whole, first = matrix(layer.summary(structure)), layer.summary(structure, slice(0, 1))
        sums = {
            "+": first + layer.summary(structure, slice(1, None)),
            "add": first.add(*layer.batch(slice(1, 9))).add(*layer.batch(slice(9, None))),
        }
        for how, total in sums.items():
            message = f"{label} gives other curvature for batches joined by {how} than for one."
            require_close(matrix(total), whole, tolerance, f"{message} Gather sums, not means.")
    require_close(
        matrix(layer.summary(structure, weight=np.array([2.0, 0.0, *[1.0] * (_ROWS - 2)]))),
        matrix(layer.summary(structure, [0, 0, *range(2, _ROWS)])),
        tolerance,
        f"{label} does not count a row of weight 2 twice, and one of weight 0 not at all. Hand the "
        "root to the Jacobian's methods.",
    )
    if layer.g is None:
        return
    # A network with many outputs hands them over a few at a time.
    a, g, results = beside(layer.a, layer.like), beside(layer.g, layer.like), []
    for parts in ([g], [g[:, :1, ...], g[:, 1:, ...]]):
        result = structure.start(_UNITS * _INPUTS, a, 0)
        for index in range(structure.passes):
            gathered = None
            for k, part in enumerate(parts):
                root = Root(continued=k > 0)
                gathered = structure.accumulate(gathered, FactoredJacobian(a, part), root, result)
            assert gathered is not None
            result = structure.finish(gathered, result, index)
        assert result is not None
        results.append(result.matrix())
    require_close(
        results[1],
        results[0],
        tolerance,
        f"{label} gives other curvature when a row's outputs come in two parts. Count what depends "
        "only on the inputs once, as input_gram does where root.continued is true.",
    )


def _check_operator(operator: Operator, like: Array, tolerance: float) -> Host:
    name, size, rng = type(operator).__name__, operator.size, np.random.default_rng(1)
    matrix, vectors = host(operator @ beside(np.eye(size), like)), rng.standard_normal((size, 2))

    def same(found: Array, wanted: Host, what: str) -> None:
        require_close(found, wanted, tolerance, f"{name}: {what} disagrees with the product @.")

    same(operator @ beside(vectors, like), matrix @ vectors, "the product with other vectors")
    same(operator.matrix(), matrix, "matrix()")
    same(operator.diagonal(), np.diag(matrix), "diagonal()")
    require_close(matrix.T, matrix, tolerance, f"{name} is not symmetric.")
    values = np.linalg.eigvalsh(matrix)
    require(values[0] >= -tolerance * values[-1], f"{name} has the eigenvalue {values[0]:.2g} < 0.")
    for shift in (np.asarray(0.7), rng.uniform(0.5, 2, size)):
        try:
            factor = operator.factor(beside(shift, like))
        except bnncore.ShapeError:  # it may refuse a shift that differs by parameter
            if not shift.ndim:
                raise
            continue
        precision = matrix + shift * np.eye(size)
        inverse, log_det = np.linalg.inv(precision), np.asarray(np.linalg.slogdet(precision)[1])
        same(factor.log_det(), log_det, "its factor's log_det()")
        scale, parts = factor.whiten(beside(vectors.T, like))
        whitened = host(scale) * sum(host(part) @ host(part).T for part in parts)
        same(whitened, vectors.T @ inverse @ vectors, "its factor's whiten()")
        colored = host(factor.color(beside(np.eye(factor.draw_size), like)))
        same(colored.T @ colored, inverse, "its factor's color()")
        same(factor.solve(beside(vectors, like)), inverse @ vectors, "its factor's solve()")
        same(factor.marginals(), np.diag(inverse), "its factor's marginals()")
        roots = np.sqrt(shift) * np.ones(size)
        relative = np.linalg.eigvalsh(matrix / np.outer(roots, roots))
        found = np.sort(host(operator.eigenvalues(beside(shift, like), factor)))
        same(np.concatenate([np.zeros(size), found])[-size:], relative, "eigenvalues()")
        basis, prior = operator.spectrum(beside(shift, like), factor)
        rotated = host(basis.rotate(beside(np.eye(size), like)))
        variances = 1 / host(basis.eigenvalues() + 3 * prior)
        wanted = np.linalg.inv(matrix + 3 * shift * np.eye(size))
        same((rotated * variances) @ rotated.T, wanted, "spectrum()")
    return matrix


def _check_layer(structure: Structure, layer: _Layer, saves: bool) -> None:
    summary, jacobian, tolerance = (
        layer.summary(structure),
        layer.dense(),
        epsilon(layer.like) ** 0.5,
    )
    matrix = _check_operator(summary.curvature[0].operator(), layer.like, tolerance)
    _check_sums(structure, layer, tolerance)
    posterior = LaplaceApproximation.from_summary(beside(np.ones(len(matrix)), layer.like), summary)
    inverse = np.linalg.inv(matrix + np.eye(len(matrix)))
    for own in (posterior, reloaded(posterior)) if saves else (posterior,):
        after = "" if own is posterior else " after saving and loading"
        require_close(
            own.predict(*layer.batch()[:2]).variance,
            np.einsum("nci,ij,ncj->nc", jacobian, inverse, jacobian),
            tolerance,
            f"For {layer.description}, predictions{after} are not those of the operator.",
        )


def check_structure(structure: Structure, *, like: Array | None = None, saves: bool = True) -> None:
    """Check that a structure adds consistently, and that its operator solves as dense algebra does.

    It does not say how near the structure comes to the true curvature, which is the author's
    choice.

    Parameters
    ----------
    structure
        The structure.
    like
        An array of the backend, device and dtype to check on. The default is NumPy's float64.
    saves
        Whether its posteriors must also save and load, which needs `bnncore.extend.record`.

    Raises
    ------
    AssertionError
        With the fault, and how to mend it.

    Examples
    --------
    >>> from bnncore.extend import Kronecker
    >>> check_structure(Kronecker())
    """
    structure = structure.with_rank(50)
    for layer in _layers(np.zeros(()) if like is None else like):
        try:
            _check_layer(structure, layer, saves)
        except bnncore.BnnError as error:
            message = f'For {layer.description}, "{structure.name}" fails: {error}'
            raise AssertionError(message) from error
