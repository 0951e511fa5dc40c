"""The exact Gauss-Newton matrix of a tapped model, which reads the data for each product."""

from collections.abc import Iterable

from bnncore.backend import backend_of
from bnncore.backend.inputs import accept
from bnncore.errors import ShapeError
from bnncore.likelihoods.base import Likelihood
from bnncore.maths.axes import with_axes
from bnncore.maths.linalg import concat, transpose
from bnncore.networks.fitting import EMPTY_LOADER
from bnncore.networks.labelled import Pass, labelled_runs
from bnncore.networks.order import ParameterOrder
from bnncore.networks.passes import OUTPUTS_AT_ONCE
from bnncore.networks.stream import Stream
from bnncore.networks.tap import Tap
from bnncore.posterior.linear_map import LinearMap
from bnncore.posterior.run import Labelled
from bnncore.typing import A, Array


class GaussNewton(LinearMap[A]):
    """``sum_i w_i J_i' R_i R_i' J_i`` over the rows of some batches, in the model's order.

    `like` is a vector ``(d,)``, and `plus` is a matrix that is added to the sum.
    """

    def __init__(
        self,
        tap: Tap,
        batches: Iterable[object],
        likelihood: Likelihood,
        like: A,
        plus: LinearMap[A] | None = None,
    ) -> None:
        tap.require_unchanged()
        self._tap, self._likelihood, self._vector, self._plus = tap, likelihood, like, plus
        self._batches, self._order = Stream(batches), ParameterOrder.of(tap)
        self._first_pass: Pass | None = None
        with tap.evaluating():
            self._batches.keep(tap)

    def __repr__(self) -> str:
        return f"<The exact Gauss-Newton matrix of a model, {self.shape}>"

    @property
    def _like(self) -> A:
        return self._vector

    @property
    def shape(self) -> tuple[int, int]:
        return self._vector.shape[0], self._vector.shape[0]

    def _times(self, columns: A) -> A:
        call, _ = accept(like=columns)
        xp, columns = call.xp, call.finite("The vectors", columns)
        if columns.shape[1] == 0:
            return columns
        self._tap.require_unchanged()
        with self._tap.evaluating():
            # A solver's residuals become tiny, and would underflow in a model of half precision.
            size = call.ops.constant(xp.max(xp.abs(columns), axis=0))
            size = xp.where(size > 0, size, xp.ones_like(size))
            product = self._read(self._order.to_layers(transpose(columns / size)))
        product = transpose(self._order.to_model(product)) * size
        product = call.finite("The Gauss-Newton product", product)
        return product if self._plus is None else product + self._plus @ columns

    def _read(self, vectors: Array) -> Array:
        """One pass: the products ``(k, d)`` with `vectors` ``(k, d)`` in the layers' order."""
        call, likelihood, count = accept(like=vectors)[0], self._likelihood, vectors.shape[0]
        product, totals, rows, epsilon = call.xp.zeros_like(vectors), None, 0, 0.0
        found = labelled_runs(self._tap, self._batches, likelihood, min(count, OUTPUTS_AT_ONCE))
        for run, targets, weight in found:
            root = likelihood.stored_root(call, run.outputs, targets)
            parts = []
            for some in run.vectors_at_once(count):
                directions = root.curvature_times(run.times(vectors[some, :]))
                if weight is not None:
                    directions = directions * with_axes(weight, run.outputs.ndim)
                parts.append(run.transpose_times(directions))
            product = product + concat(parts, axis=0)
            own = likelihood.totals(call, *Labelled(run, targets, weight).flat())
            totals = own if totals is None else totals + own
            rows, epsilon = rows + run.shape[0], run.linear.epsilon
        if totals is None:
            raise ShapeError(EMPTY_LOADER)
        if backend_of(totals).readable(totals):  # data that change would not be of one matrix
            first = self._first_pass = self._first_pass or Pass(rows, totals)
            first._require_same(Pass(rows, totals), epsilon, "Each product reads the loader")
        return product / likelihood.curvature_scale(product)
