"""Tests of the guesses that a tap makes about a model.

A Jacobian for each row exists only if the rows do not affect each other. Factored Jacobians also
assume that every use of a weight was seen, and that each position was given to the right row.
"""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Generic, cast

from bnncore.backend import backend_of
from bnncore.backend.registry import numpy
from bnncore.errors import InvalidValueError
from bnncore.jacobians.base import DenseJacobian, Jacobian
from bnncore.jacobians.factored import FactoredJacobian
from bnncore.jacobians.grouped import GroupedJacobian
from bnncore.jacobians.indexed import IndexedJacobian
from bnncore.jacobians.tied import TiedJacobian, add_jacobians
from bnncore.maths.linalg import transpose
from bnncore.networks.tap import Tap
from bnncore.typing import A, Array, HostArray

_COMPARED_OUTPUTS = 4096


def _table(outputs: Array) -> HostArray:
    """Outputs on the host as ``(rows, columns)``, thinned out if there are very many."""
    flat = backend_of(outputs).to_host(outputs).reshape(outputs.shape[0], -1)
    return flat[:, :: 1 + flat.shape[1] // _COMPARED_OUTPUTS].astype(float)


def require_independent(
    tap: Tap, inputs: object, outputs: Array, rows: Sequence[int], apart: Array, epsilon: float
) -> bool:
    """Refuse a model in which a row's outputs depend on the other rows.

    Parameters
    ----------
    tap, inputs, outputs
        The model, a batch of ``n`` rows, and its outputs ``(n, ...)`` for that batch.
    rows
        The indices of ``m`` of the rows.
    apart
        The outputs ``(m, ...)`` of those rows, computed without the others.
    epsilon
        The precision that the model works in.

    Returns
    -------
    Whether the test could have failed, which it cannot if all rows are alike.
    """
    table, host = _table(outputs), numpy()
    if not host.isfinite(table).all():
        tap._confirmed_now()  # a tap that replays a trace finds here that the model has changed
        return False  # the caller reports any other cause
    largest, gaps = host.abs(table).max(axis=0), host.abs(_table(apart) - table[list(rows)])
    rounding = min(32 * epsilon, 0.03) * largest
    if not (gaps <= rounding).all():  # otherwise the medians need not be found
        tap._confirmed_now()
        # Measured against the spread, an offset that all outputs share cannot hide a difference.
        spread = host.ptp(table, axis=0) + host.median(host.abs(table - host.median(table)))
        rounding = rounding + math.sqrt(epsilon) * spread
    if not (gaps <= rounding).all():
        # Another batch size takes other kernels, whose rounding a model can amplify. Batches of
        # the same size tell that from a real dependence.
        if not (host.abs(_table(tap.outputs(inputs)) - table) <= rounding).all():
            raise _chance_error()
        row = rows[int(host.argmax((gaps - rounding).max(axis=1)))]
        among_copies = _table(tap.outputs(tap.take(inputs, [row] * len(table))))[row]
        amplified = 0.02 * spread + math.sqrt(epsilon) * host.maximum(largest, 1)
        if not (host.abs(among_copies - table[row]) <= rounding).all() or (gaps > amplified).any():
            raise InvalidValueError(
                "A row's outputs depend on the other rows in its batch, or on its place among "
                f"them, so it has no Jacobian of its own in {tap.parameter_names}. The usual "
                "causes are BatchNorm on the batch's own statistics, dropout with a fixed key, and "
                "a sequence layer that takes the rows for time. Give the model in its form for "
                "inference."
            )
    return bool((table != table[0]).any())


def require_repeatable(tap: Tap, inputs: object, epsilon: float) -> None:
    """Refuse a model that gives two results for one batch.

    Parameters
    ----------
    tap, inputs
        The model and the batch.
    epsilon
        The precision that the model works in.
    """
    first, second = tap.outputs(inputs), tap.outputs(inputs)
    xp = backend_of(first).xp  # another thread may switch the kernels between the two
    if bool(xp.any(xp.abs(first - second) > epsilon**0.75 * xp.max(xp.abs(second)))):
        raise _chance_error()


def _chance_error() -> InvalidValueError:
    """The refusal of a model that gives two results for one input."""
    return InvalidValueError(
        "The model's outputs depend on chance or on earlier calls, even in eval mode, so it has no "
        "single Jacobian. Switch its randomness off: for example, pass training=self.training to "
        "F.dropout, and call set_sampling(model, False) on Bayesian layers."
    )


def _terms_norm(jacobian: Jacobian) -> float:
    """The size of the terms in a sum over a Jacobian's rows, and so the scale of its rounding."""
    ops = backend_of(jacobian.like)
    if isinstance(jacobian, TiedJacobian):
        return math.hypot(*(_terms_norm(term.jacobian) for term in jacobian.terms))
    if isinstance(jacobian, FactoredJacobian):
        squares = ops.sum_squares(jacobian.g) * ops.sum_squares(jacobian.a)[:, None, :]
    elif isinstance(jacobian, IndexedJacobian):
        squares = ops.sum_squares(jacobian.g)
    else:
        squares = ops.sum_squares(jacobian.dense())
    return math.sqrt(float(ops.xp.sum(squares)))


@dataclass(frozen=True)
class GradientCheck(Generic[A]):
    """A test of Jacobians by one more backward pass, along a random mix of their directions.

    The mix has its own weights for each row. So the framework's gradient along it equals the same
    mix of the Jacobians only if every use of a parameter was seen, and was given to the right row.

    Parameters
    ----------
    weights
        ``(n, k)``: the weight of each of the ``k`` directions in each row. If they are a NumPy
        array, the Jacobians are compared on the host.
    """

    weights: A

    @classmethod
    def of(cls, directions: A, draws: A, smallest: float) -> "GradientCheck[A]":
        """Choose weights under which all directions count about equally.

        Parameters
        ----------
        directions
            ``(n, k, ...)``: the combinations of the outputs that the Jacobians were taken for.
        draws
            ``(n, k)`` standard normal numbers.
        smallest
            A direction whose entries are all below this would underflow, and gets the weight 0.

        Returns
        -------
        The check.
        """
        xp = backend_of(directions).xp
        size = xp.max(xp.abs(xp.reshape(directions, (*draws.shape, -1))), axis=-1)
        size = xp.where(size > smallest, size, xp.full_like(size, math.inf))
        return cls((draws + xp.sign(draws)) / size)

    def mix(self, x: A) -> A:
        """Mix each row's directions, or anything that is linear in them.

        Parameters
        ----------
        x
            An array ``(n, k, ...)``.

        Returns
        -------
        Its weighted sum ``(n, 1, ...)``.
        """
        xp = backend_of(x).xp
        weights = xp.reshape(self.weights, (*self.weights.shape, *[1] * (x.ndim - 2)))
        return xp.sum(weights * x, axis=1, keepdims=True)

    def explains_rows(self, gradients: A, mixed: A, epsilon: float) -> bool:
        """Test whether the gradients at a layer were given to the right rows.

        Parameters
        ----------
        gradients, mixed
            The gradients ``(n, k, ...)`` along the directions, and ``(n, 1, ...)`` along their mix.
        epsilon
            The precision that the model works in.

        Returns
        -------
        Whether the two agree to rounding, with each row judged on its own scale.
        """
        xp = backend_of(mixed).xp
        gaps, sizes = (
            xp.max(xp.abs(xp.reshape(x, (x.shape[0], -1))), axis=1)
            for x in (self.mix(gradients) - mixed, mixed)
        )
        return not bool(xp.any(gaps > math.sqrt(epsilon) * sizes + 4 * epsilon * xp.max(sizes)))

    def unexplained(
        self, jacobians: Mapping[str, Jacobian], gradients: Mapping[str, A], tolerance: float
    ) -> list[str]:
        """Compare Jacobians with the framework's own gradients along the mix.

        A gradient that is 0 but for rounding, like that of a bias before a normalisation, is judged
        on the scale of the others.

        Parameters
        ----------
        jacobians, gradients
            By name, a Jacobian whose first rows are ``(n, k, d)``, and the gradient ``(d,)``
            summed over those rows.
        tolerance
            The relative difference that rounding can cause.

        Returns
        -------
        The names for which the two differ.
        """
        mixed = {name: self._mixed(jacobian) for name, jacobian in jacobians.items()}
        sizes = {name: _terms_norm(jacobian) for name, jacobian in mixed.items()}
        floor, failed = tolerance**2 * max(filter(math.isfinite, sizes.values()), default=0.0), []
        for name, jacobian in mixed.items():
            gradient = gradients[name][None, :]
            ones = backend_of(gradient).xp.ones_like(self.weights[:, :1, None])
            gap = _terms_norm(DenseJacobian(transpose(jacobian.transpose_times(ones)) - gradient))
            size = _terms_norm(DenseJacobian(gradient))
            # If the model's own gradient is not finite, the caller reports that with its cause.
            broken = math.isfinite(size) and not math.isfinite(gap)
            if broken or gap > tolerance * (sizes[name] + size) + floor:
                failed.append(name)
        return failed

    def _mixed(self, jacobian: Jacobian) -> Jacobian:
        """The Jacobian ``(n, 1, d)`` of the mix, for the first ``n`` rows, like the weights."""
        rows, ops, dtype = (
            slice(self.weights.shape[0]),
            backend_of(self.weights),
            self.weights.dtype,
        )

        def moved(x: Array) -> A:
            source = backend_of(x)
            return cast(A, x if source is ops else source.to_host(x))[rows, ...]

        def beside(x: Array) -> A:
            own = moved(x)
            return own if own.dtype == dtype else ops.xp.astype(own, dtype)

        if isinstance(jacobian, FactoredJacobian):
            return FactoredJacobian(beside(jacobian.a), self.mix(beside(jacobian.g)))
        if isinstance(jacobian, GroupedJacobian):
            mean = cast(FactoredJacobian, self._mixed(jacobian.mean))
            return GroupedJacobian(beside(jacobian.inputs), mean)
        if isinstance(jacobian, IndexedJacobian):
            g, used = self.mix(beside(jacobian.g)), beside(jacobian.used)
            return IndexedJacobian(moved(jacobian.indices), g, jacobian.entries, used)
        if isinstance(jacobian, TiedJacobian):
            uses = [(self._mixed(own), transposed) for own, transposed in jacobian.terms]
            return add_jacobians(uses, jacobian.weight_shape)
        return DenseJacobian(self.mix(beside(jacobian.dense())))
