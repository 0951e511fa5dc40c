"""The parameters that make one layer of a posterior, and their order in it."""

import math
from collections.abc import Mapping
from typing import NamedTuple

from bnncore.backend import backend_of
from bnncore.backend.pickles import stored
from bnncore.rules.base import WeightKind, WeightLayout
from bnncore.typing import A, Array


@stored
class Part(NamedTuple):
    """One block of a posterior: a weight with or without its bias, or any single parameter.

    Parameters
    ----------
    name
        The name under which the block gets its own prior precision.
    kind
        ``"matrix"`` for a weight ``(out, ...)`` that can have Kronecker factors, ``"transposed"``
        for one that is stored as ``(..., out)``, and otherwise ``"other"``.
    parameters, shapes
        The names and the shapes of the weight and, if there is one, the bias.
    depth
        Where the parameters hold several layers along their first axis, the index of this layer.
        `shapes` then leaves that axis out.
    split
        Where a matrix has its outputs, if not on its first or last axis alone. See `WeightLayout`.
    starts
        Where it holds only a slice of a parameter's first axis, as for one of three projections
        that are stored together, the slice's first index for each parameter (None for a whole one).
        `shapes` are then those of the slices.

    Examples
    --------
    >>> import numpy as np
    >>> part = Part("head", "matrix", ("w", "b"), ((2, 2), (2,)))
    >>> part.pack({"w": np.array([[1, 2], [3, 4]]), "b": np.array([8, 9])}).tolist()
    [1, 2, 8, 3, 4, 9]
    """

    name: str
    kind: WeightKind
    parameters: tuple[str, ...]
    shapes: tuple[tuple[int, ...], ...]
    depth: int | None = None
    split: tuple[int, ...] | None = None
    starts: tuple[int | None, ...] | None = None

    @classmethod
    def other(cls, name: str, parameter: Array) -> "Part":
        """Make the part of a parameter that has no Kronecker factors.

        Parameters
        ----------
        name, parameter
            The parameter's name and its array.

        Returns
        -------
        A part that holds only this parameter.
        """
        return cls(name, "other", (name,), (tuple(parameter.shape),))

    @property
    def layout(self) -> WeightLayout:
        """How its weight is stored."""
        return WeightLayout(self.shapes[0], self.kind, split=self.split)

    @staticmethod
    def label(name: str, start: int | None, shape: tuple[int, ...]) -> str:
        """Name a parameter, or a slice of its first axis.

        Parameters
        ----------
        name, start, shape
            One of a part's `members`.

        Returns
        -------
        The name, followed by the slice if there is a `start`.
        """
        return name if start is None else f"{name}[{start}:{start + shape[0]}]"

    @property
    def members(self) -> list[tuple[str, int | None, tuple[int, ...]]]:
        """The name, the entry of `starts` and the shape of the weight and of any bias."""
        starts = self.starts or (None,) * len(self.parameters)
        return list(zip(self.parameters, starts, self.shapes, strict=True))

    @property
    def size(self) -> int:
        """The number of entries in its parameters."""
        return sum(math.prod(shape) for shape in self.shapes)

    def pack(self, named: Mapping[str, A]) -> A:
        """Join arrays like this part's parameters, in the order of its Jacobian's columns.

        Parameters
        ----------
        named
            An array ``(..., *shape)`` for the name of each parameter.

        Returns
        -------
        An array ``(..., size)``. A matrix comes as ``(out, in)``, with its bias as a last column.
        """
        arrays = [
            named[name]
            if start is None
            else named[name][(..., slice(start, start + shape[0]), *[slice(None)] * len(shape[1:]))]
            for name, start, shape in self.members
        ]
        if self.depth is not None:
            pairs = zip(arrays, self.shapes, strict=True)
            arrays = [x[(..., self.depth, *[slice(None)] * len(shape))] for x, shape in pairs]
        xp, weight, shape = backend_of(arrays[0]).xp, arrays[0], self.shapes[0]
        leading = tuple(weight.shape[: weight.ndim - len(shape)])
        if self.kind == "transposed" or self.split:
            weight = self.layout.to_matrix(weight)
        if len(arrays) == 2:
            out = math.prod(self.shapes[1])
            weight = xp.reshape(weight, (*leading, out, math.prod(shape) // out))
            weight = xp.concat([weight, xp.reshape(arrays[1], (*leading, out, 1))], axis=-1)
        return xp.reshape(weight, (*leading, self.size))

    def unpack(self, flat: A) -> dict[str, A]:
        """Undo `pack`.

        Parameters
        ----------
        flat
            An array ``(..., size)``.

        Returns
        -------
        An array ``(..., *shape)`` for the name of each parameter.
        """
        xp, leading, shape, bias = backend_of(flat).xp, tuple(flat.shape[:-1]), self.shapes[0], []
        if len(self.shapes) == 2:
            out = math.prod(self.shapes[1])
            joined = xp.reshape(flat, (*leading, out, self.size // out))
            flat = joined[..., :-1]
            bias = [xp.reshape(joined[..., -1], (*leading, *self.shapes[1]))]
        if self.kind == "transposed" or self.split:
            flat = self.layout.from_matrix(xp.reshape(flat, (*leading, *self.layout.matrix_shape)))
        weight = xp.reshape(flat, (*leading, *shape))
        return dict(zip(self.parameters, [weight, *bias], strict=True))
