"""The interface of a layer rule, which gives the Jacobian of one operation's weight in factors.

A rule knows no framework. A tap recognises an operation by its name, hands its arguments to the
rule, and supplies the gradients at its output.
"""

import functools
import itertools
import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar, Literal, TypeAlias

from bnncore.backend import backend_of
from bnncore.backend.pickles import stored
from bnncore.jacobians.base import Jacobian
from bnncore.jacobians.factored import FactoredJacobian
from bnncore.jacobians.grouped import GroupedJacobian
from bnncore.typing import A, Array

WeightKind: TypeAlias = Literal["matrix", "transposed", "other"]
"""How a weight is stored: as ``(out, ...)``, as ``(..., out)``, or as no matrix at all."""


@dataclass(frozen=True)
class LayerCall:
    """One call of an operation in a model.

    Parameters
    ----------
    operation
        The operation's name.
    arguments
        The arguments that the model gave, by name. Those that it left out are missing.
    function
        Runs the operation on a mapping like `arguments`.
    """

    operation: str
    arguments: Mapping[str, Any]
    function: Callable[[Mapping[str, object]], Array]

    def changed(self, **arguments: object) -> "LayerCall":
        """Replace some of the arguments.

        Parameters
        ----------
        arguments
            New values for arguments that the model gave.

        Returns
        -------
        The same call with those values.
        """
        return LayerCall(self.operation, {**self.arguments, **arguments}, self.function)

    def run(self) -> Array:
        """Run the operation in its own framework.

        Returns
        -------
        Its output.
        """
        return self.function(self.arguments)


@dataclass(frozen=True)
class WeightLayout:
    """How an operation's weight is stored, and where its output has the features.

    Parameters
    ----------
    shape
        The weight's shape.
    kind
        ``"matrix"`` if the weight is ``(out, ...)`` and ``"transposed"`` if it is ``(..., out)``,
        where the remaining axes, flattened, multiply the inputs. Both can have Kronecker factors.
        Any other weight is ``"other"``.
    feature_axes
        The axes of the output that hold the features. Each entry along its other axes, taken in
        their order, is a *position*.
    split
        For a ``"matrix"`` whose outputs are not just its first axis, a shape that the weight can
        be given, in which axes of outputs and axes of inputs alternate. A weight
        ``(in, heads, size)`` has ``(1, in, heads * size)``.
    groups
        The number of equal runs of a matrix's outputs that each multiply inputs of their own. The
        rule's `inputs` then gives those of all groups side by side.
    """

    shape: tuple[int, ...]
    kind: WeightKind = "matrix"
    feature_axes: tuple[int, ...] = (-1,)
    split: tuple[int, ...] | None = None
    groups: int = 1

    @classmethod
    def of_product(cls, shape: tuple[int, ...], axes: Sequence[tuple[bool, int]]) -> "WeightLayout":
        """Find how a weight is stored, from what a product does with its axes.

        Parameters
        ----------
        shape
            The weight's shape.
        axes
            For each axis that the product sees in it, in the stored order and leaving out those of
            length 1: whether it runs over outputs and is not summed, and its length.

        Returns
        -------
        The layout, with a `split` only where one is needed.

        Examples
        --------
        >>> WeightLayout.of_product((4, 2, 3), [(False, 4), (True, 2), (True, 3)]).split
        (1, 4, 6)
        """
        runs = itertools.groupby([(True, 1), *axes], key=lambda axis: axis[0])
        split = tuple(math.prod(length for _, length in run) for _, run in runs)
        out, width = math.prod(split[::2]), math.prod(split[1::2])
        if len(shape) > 1 and shape[-1] == out and split in ((1, width, out), (1, width), (out,)):
            return cls(shape, "transposed")
        if len(split) < 3 and math.prod(shape[:1]) == out:
            return cls(shape)
        return cls(shape, split=split if len(split) > 1 else (out, 1))

    @property
    def _sizes(self) -> tuple[int, ...]:
        """The `split` of any kind of weight."""
        if self.kind == "transposed":
            return 1, math.prod(self.shape[:-1]), self.shape[-1]
        return self.split or (math.prod(self.shape[:1]), math.prod(self.shape[1:]))

    @property
    def matrix_shape(self) -> tuple[int, int]:
        """``(out, in)``."""
        return math.prod(self._sizes[::2]), math.prod(self._sizes[1::2])

    def is_transpose_of(self, other: "WeightLayout") -> bool:
        """Compare two uses of one weight.

        Parameters
        ----------
        other
            The layout of the other use.

        Returns
        -------
        Whether one takes the weight for a matrix, and the other for that matrix's transpose.
        """
        return (
            {self.kind, other.kind} == {"matrix", "transposed"}
            and self.split is other.split is None
            and self.groups == other.groups == 1
            and self.matrix_shape == other.matrix_shape[::-1]
        )

    def to_matrix(self, weight: A) -> A:
        """Arrange arrays like the weight as its matrix.

        Parameters
        ----------
        weight
            An array ``(..., *shape)``.

        Returns
        -------
        An array ``(..., out, in)``.

        Examples
        --------
        >>> import numpy as np
        >>> WeightLayout((2, 2, 2), split=(2, 2, 2)).to_matrix(np.arange(8).reshape(2, 2, 2)).T
        array([[0, 1, 4, 5],
               [2, 3, 6, 7]])
        """
        leading, sizes = weight.shape[: weight.ndim - len(self.shape)], self._sizes
        order = (*range(0, len(sizes), 2), *range(1, len(sizes), 2))
        return _rearranged(weight, leading, sizes, order, self.matrix_shape)

    def from_matrix(self, matrix: A) -> A:
        """Undo `to_matrix`.

        Parameters
        ----------
        matrix
            An array ``(..., out, in)``.

        Returns
        -------
        An array ``(..., *shape)``.
        """
        outer, inner = self._sizes[::2], self._sizes[1::2]
        order = tuple(k // 2 + k % 2 * len(outer) for k in range(len(self._sizes)))
        return _rearranged(matrix, matrix.shape[:-2], outer + inner, order, self.shape)

    def by_position(self, x: A, stacked: int = 0) -> A:
        """Arrange an array like the operation's output with one row per position.

        Parameters
        ----------
        x
            An array whose shape is the output's, after `stacked` leading axes.
        stacked
            The number of leading axes, which are kept.

        Returns
        -------
        An array ``(*leading, positions, features)``.

        Examples
        --------
        >>> import numpy as np
        >>> WeightLayout((3, 2, 4), feature_axes=(1,)).by_position(np.zeros((5, 3, 7))).shape
        (35, 3)
        """
        order, shape = _arrangement(tuple(x.shape), tuple(self.feature_axes), stacked)
        xp = backend_of(x).xp
        x = x if order is None else xp.permute_dims(x, order)
        return x if x.shape == shape else xp.reshape(x, shape)


def _rearranged(
    x: A, leading: Sequence[int], sizes: Sequence[int], order: Sequence[int], shape: Sequence[int]
) -> A:
    """`x` as ``(*leading, *shape)``, once its axes of these `sizes` have been put in an `order`."""
    xp, first = backend_of(x).xp, len(leading)
    # Without the axes of length 1, a plain matrix needs no reshaping, which JAX would compile.
    kept = [axis for axis, size in enumerate(sizes) if size != 1]
    if (moved := [kept.index(axis) for axis in order if axis in kept]) != sorted(moved):
        x = xp.reshape(x, (*leading, *(sizes[axis] for axis in kept)))
        x = xp.permute_dims(x, (*range(first), *(first + axis for axis in moved)))
    return xp.reshape(x, (*leading, *shape))


@functools.lru_cache(maxsize=1024)  # every layer of every batch asks
def _arrangement(
    shape: tuple[int, ...], feature_axes: tuple[int, ...], stacked: int
) -> tuple[tuple[int, ...] | None, tuple[int, ...]]:
    """The order of the axes in `WeightLayout.by_position` (None if unchanged), and its shape."""
    features = [stacked + axis % (len(shape) - stacked) for axis in feature_axes]
    positions = [axis for axis in range(stacked, len(shape)) if axis not in features]
    sizes = (math.prod(shape[axis] for axis in axes) for axes in (positions, features))
    order = (*range(stacked), *positions, *features)
    return None if order == tuple(sorted(order)) else order, (*shape[:stacked], *sizes)


@stored
class LayerRule(ABC):
    """How the output of some operations depends on their ``weight`` and ``bias`` arguments.

    A subclass sets `operations` and writes `inputs`. That is enough for an operation that
    multiplies a vector by its weight at each position. A bias must be added to the features at each
    position, and needs no code.

    A tap compares what a rule gives with automatic differentiation. If they differ, the parameters
    take a slower, exact path.

    Attributes
    ----------
    operations
        The name of each operation that the rule covers, with the names of its positional arguments.

    Examples
    --------
    >>> class Quadratic(LayerRule):
    ...     "For quadratic(input, weight), which is input**2 @ weight.T."
    ...
    ...     operations = {"quadratic": ("input", "weight")}
    ...
    ...     def inputs(self, call, layout):
    ...         return call.arguments["input"] ** 2
    """

    operations: ClassVar[Mapping[str, tuple[str, ...]]] = {}

    def layout(self, call: LayerCall) -> WeightLayout | None:
        """Describe a call's weight, or decline the call.

        Parameters
        ----------
        call
            The call. Read only the ``shape``, ``ndim`` and ``dtype`` of its arrays, since a tracing
            framework has no values yet.

        Returns
        -------
        The layout, or None if the rule does not hold for these arguments. The default is a weight
        ``(out, ...)`` with the features on the output's last axis.
        """
        return WeightLayout(tuple(call.arguments["weight"].shape))

    @abstractmethod
    def inputs(self, call: LayerCall, layout: WeightLayout) -> Array:
        """Compute what the weight multiplies at each position.

        Parameters
        ----------
        call
            The call, with its arrays.
        layout
            What `layout` gave for it.

        Returns
        -------
        An array ``(..., width)``, whose leading axes run over the positions in the output's order.
        """

    def jacobian(self, inputs: Array, gradients: Array, layout: WeightLayout) -> Jacobian:
        """Combine the inputs and the output gradients into each row's Jacobian.

        Parameters
        ----------
        inputs
            ``(n, t, width)`` for ``n`` rows with ``t`` positions each. Where a matrix shares a
            block with its bias, they have one more column, which the bias multiplies.
        gradients
            ``(n, k, t, features)``: the gradients of ``k`` model outputs at the operation's output.
        layout
            What `layout` gave.

        Returns
        -------
        A Jacobian ``(n, k, d)``. Its columns follow a matrix as ``(out, width)``, however it is
        stored, and any other weight in its own order. The default is the sum over the positions of
        the outer products ``g a'``, kept in factors.
        """
        if layout.groups > 1:
            return GroupedJacobian.of(inputs, gradients, layout.groups, layout.matrix_shape[1])
        return FactoredJacobian(inputs, gradients)
