"""Batches that cannot be cut into rows, such as graphs.

Such a batch goes through the model whole. Its rows are those of the outputs, one for each graph or
node, and taking some of them only picks outputs. So they are independent by construction.
"""

import contextlib
import math
from abc import abstractmethod
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from typing import Any

from bnncore.backend import backend_of
from bnncore.backend.memory import CHUNK, chunks, reserve
from bnncore.backend.registry import numpy
from bnncore.errors import ShapeError, warn
from bnncore.jacobians.base import DenseJacobian, Jacobian
from bnncore.maths.axes import move_axis
from bnncore.maths.layout import spans_of
from bnncore.maths.linalg import concat, transpose
from bnncore.networks.tap import Linearization, Tap, unit_directions
from bnncore.typing import Array, HostArray

_VECTORS, _MANY_PASSES = 16, 10_000
_QUICKER = "Choose fewer weights or, to predict, add weight_samples=8"


@dataclass(frozen=True, eq=False)
class Whole:
    """A batch's inputs as the model takes them, and some `rows` of its outputs, or None for all.

    Those are a run of so many `wanted` rows. All runs of one batch have the same `key`.
    """

    value: Any
    rows: HostArray | None = None
    wanted: int = 0
    key: object = field(default_factory=object)


@dataclass
class WholePass:
    """A model's `outputs` ``(N, ...)``, with the products of `Tap.times` and `Tap.transpose_times`.

    `times` gives None if the model has no forward mode. The `jacobian` is ``(N, c, d)``.
    """

    outputs: Array
    epsilon: float
    times: Callable[[Any], Any]
    transpose_times: Callable[[Any], Any]
    jacobian: Array | None = None


class WholeBatches(Tap):
    """Turns a framework's tap into one for whole batches, whose parameters have no factors."""

    _last: tuple[tuple[object, ...], WholePass] | None = None  # which all runs of a batch share

    @abstractmethod
    def _run(self, inputs: Whole, differentiable: bool) -> WholePass: ...

    @property
    def _size(self) -> int:
        return sum(part.size for part in self.parts)

    def _pass(self, inputs: Whole, differentiable: bool = False) -> WholePass:
        key, last = (inputs.key, differentiable, self.parts), self._last
        if last is None or last[0] != key:
            self._last = last = key, self._run(inputs, differentiable)
            if last[1].outputs.ndim == 0:
                raise ShapeError("The model gave one number. Keep an axis for its graphs or nodes.")
        return last[1]

    @contextlib.contextmanager
    def evaluating(self) -> Iterator[None]:
        try:
            with super().evaluating():
                yield
        finally:
            self._last = None

    def convert(self, value: object, name: str) -> Any:
        if isinstance(value, Whole):
            return value
        own = super().convert(value, name)
        return Whole(own) if name in ("x", "inputs") else own

    def _rows(self, inputs: Any) -> HostArray:
        if inputs.rows is not None:
            return inputs.rows
        last = self._last  # any pass of this batch shows the count
        run = last[1] if last and last[0][0] is inputs.key else self._pass(inputs)
        return numpy().arange(run.outputs.shape[0])

    def count_rows(self, inputs: object) -> int:
        return len(self._rows(inputs))

    def take(self, inputs: Any, rows: slice | list[int]) -> Any:
        wanted = inputs.wanted or self.count_rows(inputs) if isinstance(rows, slice) else len(rows)
        return replace(inputs, rows=self._rows(inputs)[rows], wanted=wanted)

    def leaves(self, inputs: Any) -> Mapping[str, Any]:
        return {}

    def copy(self, value: Any) -> object:
        return value if isinstance(value, Whole) else super().copy(value)

    def _few_of(self, inputs: Any) -> Any:
        return inputs

    def _over_all(self) -> Any:
        return None

    def _goes_by_row(self) -> bool:
        return True

    def _takes_labels(self) -> bool:
        return False

    def outputs(self, inputs: Any) -> Any:
        return self.linearize(replace(inputs, key=object()), False).outputs

    def linearize(self, inputs: Any, differentiable: bool) -> Linearization:
        run = self._pass(inputs, differentiable)
        ops, rows = backend_of(run.outputs), self._rows(inputs)
        index = ops.xp.asarray(rows, device=ops.device(run.outputs))
        # One backward pass for each wanted output, or one forward pass for each weight.
        passes = (inputs.wanted or len(rows)) * math.prod(run.outputs.shape[1:])

        def pullback(directions: Array) -> dict[str, Jacobian]:
            if (count := min(passes, self._size)) > _MANY_PASSES:
                warn(f"This batch's Jacobian takes {count:,} passes through it. {_QUICKER}.")
            if run.jacobian is None and self._size < passes:
                run.jacobian = self._forwards(run, directions)
            if run.jacobian is None:
                found = self._backwards(run, index, directions)
            else:
                flat = ops.xp.reshape(directions, (*directions.shape[:2], -1))
                found = ops.matmul(flat, ops.xp.take(run.jacobian, index, axis=0))
            pairs = zip(self.parts, spans_of(part.size for part in self.parts), strict=True)
            return {part.name: DenseJacobian(found[..., span]) for part, span in pairs}

        outputs = ops.xp.take(run.outputs, index, axis=0)
        return Linearization(outputs, pullback, epsilon=run.epsilon, saved=(run, index))

    def _forwards(self, run: WholePass, like: Array) -> Array | None:
        xp, count, columns = backend_of(like).xp, run.outputs.shape[0], []
        reserve("The batch's Jacobian", (*run.outputs.shape, self._size), like, _QUICKER, 0)
        for some in chunks(self._size, 1, _VECTORS):
            units = unit_directions((self._size,), some, like)[0, ...]
            if (changes := run.times(units)) is None:
                return None
            columns.append(xp.reshape(changes, (changes.shape[0], -1)))
        return xp.reshape(transpose(concat(columns, axis=0)), (count, -1, self._size))

    def _backwards(self, run: WholePass, index: Array, directions: Array) -> Array:
        ops, (n, k), shape = backend_of(directions), directions.shape[:2], run.outputs.shape
        xp, found = ops.xp, []
        every, flat = (
            xp.arange(shape[0], device=ops.device(index)),
            xp.reshape(directions, (n, k, 1, -1)),
        )
        for some in chunks(n, k * math.prod(shape), CHUNK):
            picks = xp.astype(index[some, None, None, None] == every[:, None], flat.dtype)
            found.append(run.transpose_times(xp.reshape(picks * flat[some, ...], (-1, *shape))))
        return xp.reshape(concat(found, axis=0), (n, k, -1))

    def times(self, linear: Linearization, vectors: Array) -> Array:
        run, index = linear.saved
        if (changes := run.times(vectors)) is None:
            return Tap.times(self, linear, vectors)
        return backend_of(vectors).xp.take(changes, index, axis=1)

    def transpose_times(self, linear: Linearization, directions: Array) -> Array:
        (run, index), ops, (k, n) = linear.saved, backend_of(directions), directions.shape[:2]
        by_row = ops.xp.reshape(move_axis(directions, 0, 1), (n, -1))
        every = ops.sum_by_index(by_row, index, run.outputs.shape[0])
        every = ops.xp.reshape(every, (-1, k, *directions.shape[2:]))
        found: Array = run.transpose_times(move_axis(every, 1, 0))
        return found
