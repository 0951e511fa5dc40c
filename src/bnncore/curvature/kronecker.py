"""Kronecker-factored curvature (Martens and Grosse, 2015)."""

import math
from dataclasses import field, replace
from typing import ClassVar

from bnncore.arrays.inputs import check_integer
from bnncore.arrays.memory import capacity
from bnncore.backend import backend_of
from bnncore.backend.records import record
from bnncore.curvature.base import Curvature, Structure
from bnncore.curvature.diagonal import Diagonal
from bnncore.errors import InvalidValueError
from bnncore.jacobians.base import Jacobian
from bnncore.jacobians.root import Root
from bnncore.jacobians.tied import TiedJacobian
from bnncore.jacobians.weight import WeightJacobian
from bnncore.operators.kronecker import KroneckerOperator
from bnncore.typing import Array

LARGEST_FACTOR = 10_000
"""The eigenvectors of a matrix of this size take two cores a minute or two."""


def _diagonal(factor: Array) -> Array:
    return factor if factor.ndim == 1 else backend_of(factor).xp.linalg.diagonal(factor)


def _add(first: Array, second: Array) -> Array:
    """The sum of two factors, of which only the diagonal is known unless both are held whole."""
    return first + second if first.ndim == second.ndim else _diagonal(first) + _diagonal(second)


@record(inputs="i i?", outputs="o o?", count="")
class KroneckerCurvature(Curvature):
    """The sums ``A = sum a a'`` and ``G = sum g g'`` over ``N`` weighted rows and positions.

    They stand for ``(A / N) kron G`` over a weight's stacked columns, which is ``G kron (A / N)``
    in the row-by-row order used here.
    """

    structure: ClassVar[str] = "kron"
    inputs: Array  # A, (in, in). A factor that is diagonal may be given as its diagonal
    outputs: Array  # G, (out, out)
    count: Array  # N
    reduced: bool = field(default=False, kw_only=True)  # a factor too large kept only its diagonal
    tied: bool = field(default=False, kw_only=True)  # the traces that a TiedJacobian gives

    def operator(self) -> KroneckerOperator:
        return KroneckerOperator(self.inputs, self.outputs, self.count)

    @property
    def _weight_shape(self) -> tuple[int, int]:
        return self.outputs.shape[0], self.inputs.shape[0]

    def _as_tied(self) -> "KroneckerCurvature":
        """The same matrix, held as its partial traces and its trace."""
        if self.tied:
            return self
        xp = backend_of(self.count).xp
        inputs = self.inputs / xp.where(self.count == 0, xp.ones_like(self.count), self.count)
        a, g = xp.sum(_diagonal(inputs)), xp.sum(_diagonal(self.outputs))
        return replace(self, inputs=inputs * g, outputs=self.outputs * a, count=a * g, tied=True)

    def plain_sum(self) -> Curvature | None:
        return self if type(self).__add__ is KroneckerCurvature.__add__ else None

    def __add__(self, other: Curvature) -> Curvature:
        if type(self) is not KroneckerCurvature:  # it may have more fields
            return super().__add__(other)
        if type(other) is not KroneckerCurvature or self._weight_shape != other._weight_shape:
            raise self.refuse_adding(other)
        if self.tied != other.tied:  # some batches reached only one of the weight's uses
            return self._as_tied() + other._as_tied()
        return KroneckerCurvature(
            _add(self.inputs, other.inputs),
            _add(self.outputs, other.outputs),
            self.count + other.count,
            reduced=self.reduced or other.reduced,
            tied=self.tied,
        )


@record()
class Kronecker(Structure):
    """Two small factors for each layer, which ``structure="kron"`` stands for.

    Parameters
    ----------
    largest_factor
        A factor with more rows than this, or one that would pass the memory limit, keeps only its
        diagonal.

    Examples
    --------
    >>> import numpy as np
    >>> from bnncore import LayerJacobian, Summary
    >>> layer, zeros = LayerJacobian(np.ones((5, 2))), np.zeros((5, 4))
    >>> (block,) = Summary.of(layer, zeros, zeros, structure=Kronecker(largest_factor=3)).curvature
    >>> block.inputs.shape, block.outputs.shape
    ((2, 2), (4,))
    """

    name: ClassVar[str] = "kron"
    largest_factor: int = field(default=LARGEST_FACTOR, kw_only=True)

    def __post_init__(self) -> None:
        largest = check_integer("largest_factor", self.largest_factor)
        object.__setattr__(self, "largest_factor", largest)

    def gather(self, jacobian: Jacobian, root: Root, earlier: Curvature | None) -> Curvature:
        return self._gather(jacobian, root, None)

    def _gather(self, jacobian: Jacobian, root: Root, plus: Array | None) -> KroneckerCurvature:
        """The sums of these rows. `plus` is an earlier whole ``A`` to add to theirs."""
        if not isinstance(jacobian, WeightJacobian):
            raise InvalidValueError(
                "Kronecker curvature needs a layer's activations and gradients: pass a "
                "LayerJacobian."
            )
        largest = min(self.largest_factor, math.isqrt(capacity(jacobian.like)))
        sides = list(zip(jacobian.weight_shape, jacobian.diagonal_sides, strict=True))
        whole_outputs, whole_inputs = (size <= largest and not known for size, known in sides)
        if whole_inputs:
            inputs, count = jacobian.input_gram(root, plus)
        else:
            inputs, count = jacobian.input_squares(root)
            inputs = inputs if plus is None else _add(inputs, plus)
        outputs = jacobian.output_gram(root) if whole_outputs else jacobian.output_squares(root)
        reduced = any(size > largest and not known for size, known in sides)
        tied = isinstance(jacobian, TiedJacobian)
        return KroneckerCurvature(inputs, outputs, count, reduced=reduced, tied=tied)

    def accumulate(
        self, total: Curvature | None, jacobian: Jacobian, root: Root, earlier: Curvature | None
    ) -> Curvature:
        if isinstance(total, KroneckerCurvature) and total.tied:
            jacobian = TiedJacobian.of(jacobian)
        if (
            type(self).gather is not Kronecker.gather
            or not isinstance(total, KroneckerCurvature)
            or total.inputs.ndim == 1
            or total.tied != isinstance(jacobian, TiedJacobian)
            or jacobian.weight_shape != total._weight_shape
        ):
            return super().accumulate(total, jacobian, root, earlier)
        # For a small batch, a second matrix of the inputs' size would cost more than the product.
        own = self._gather(jacobian, root, total.inputs)
        outputs, reduced = _add(total.outputs, own.outputs), total.reduced or own.reduced
        return replace(own, outputs=outputs, count=total.count + own.count, reduced=reduced)

    def for_dense(self) -> Structure:
        return Diagonal()

    def is_exact(self, direct: bool) -> bool:
        return direct
