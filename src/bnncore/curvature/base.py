"""The interface of a structure, and of the sums that it gathers."""

import operator
from abc import ABC, abstractmethod
from typing import ClassVar, Self, cast

from bnncore.backend.choices import Choice
from bnncore.backend.memory import short_runs
from bnncore.backend.records import RECORDS, flatten, unflatten
from bnncore.backend.transfer import map_arrays
from bnncore.curvature.operator import Operator
from bnncore.errors import InvalidValueError, ShapeError
from bnncore.jacobians.base import Jacobian
from bnncore.jacobians.root import Root
from bnncore.typing import Array, Rng


class Curvature:
    """What a structure has gathered from some rows, for one block of parameters.

    A subclass is a `record` of arrays that is also an `Operator`, or has the method `operator`. Two
    of them add with ``+``, array by array, which is all that streaming and fitting on many machines
    need. Override ``__add__`` if the arrays combine in another way.

    Attributes
    ----------
    structure
        The name of the built-in structure that gathers it, if there is one.
    reduced
        Whether a factor of it was too large, so that only that factor's diagonal was kept.
    """

    structure: ClassVar[str] = ""
    reduced: bool = False
    _is_selection: ClassVar[bool] = False  # of rows, which "+" merges by sorting

    def operator(self) -> Operator:
        """Return the matrix that the sums stand for. This is called often, so keep it cheap."""
        if not isinstance(self, Operator):
            raise InvalidValueError(f"{type(self).__name__} needs a method operator.")
        return self

    @property
    def size(self) -> int:
        """The number of parameters."""
        return self.operator().size

    def matrix(self) -> Array:
        """Return the dense matrix that it stands for, ``(d, d)``."""
        return self.operator().matrix()

    def plain_sum(self) -> "Curvature | None":
        """Return the same curvature in a form that adds array by array, if it has one."""
        return self if type(self).__add__ is Curvature.__add__ else None

    def scaled(self, factor: Array) -> "Curvature":
        """Return the curvature of the same rows with their weights times `factor` ``()``."""
        if self.plain_sum() is not self or type(self) not in RECORDS:
            raise InvalidValueError(
                f"{type(self).__name__} needs a method scaled to be multiplied."
            )

        def scale(x: Array) -> Array:
            return x * factor

        return map_arrays(scale, self)

    def stacked(self, other: "Curvature") -> "Curvature":
        """Return the sum with the curvature of an`other` posterior, which is to be the prior."""
        return self + other

    def fixed_shape(self) -> "Curvature":
        """Return the same curvature in arrays that keep their shapes when rows are added."""
        return self

    def refuse_adding(self, other: "Curvature") -> ShapeError:
        """Return the error for adding curvature of an`other` structure or size."""
        own, theirs = (x.structure or type(x).__name__ for x in (self, other))
        return ShapeError(
            f"Cannot add {theirs} curvature of {other.size} parameters to {own} curvature of "
            f"{self.size}: their structures or shapes differ."
        )

    def __add__(self, other: "Curvature") -> "Curvature":
        if type(self) not in RECORDS:
            raise InvalidValueError(
                f"{type(self).__name__} cannot be added up. Declare it with "
                "@bnncore.extend.record, or give it an __add__."
            )
        if type(other) is type(self):
            (own, context), (theirs, other_context) = flatten(self), flatten(other)
            shapes = [[getattr(x, "shape", None) for x in arrays] for arrays in (own, theirs)]
            if None in shapes[0]:
                raise InvalidValueError(
                    f"{type(self).__name__} has fields that are no arrays, so it needs an __add__."
                )
            if context == other_context and shapes[0] == shapes[1]:
                return cast("Curvature", unflatten(context, map(operator.add, own, theirs)))
            if shapes[0] == shapes[1]:
                raise InvalidValueError(
                    f"Two {type(self).__name__} differ in the settings {dict(context[2])}, which "
                    "do not add. Hold a count as an array."
                )
        raise self.refuse_adding(other)


class Structure(Choice, ABC):
    """A way to approximate the Gauss-Newton matrix ``sum J' R R' J``.

    A subclass needs `gather`. Declare it with `record` so that its posteriors can be saved.

    Attributes
    ----------
    name
        What messages call it. The default is the name of the class.
    passes
        How often it reads the data. With more than one, its summaries do not add.
    couples_layers
        Whether all layers are gathered into one block. Otherwise each has a block of its own.

    Examples
    --------
    >>> from bnncore import Summary
    >>> from bnncore.extend import DiagonalCurvature
    >>> class Isotropic(Structure):  # one number for each layer
    ...     def gather(self, jacobian, root, earlier):
    ...         squares = jacobian.squares(root)
    ...         return DiagonalCurvature(0 * squares + squares.mean())
    >>> summary = Summary.of([[1.0, 3.0]], [0.0], [0.0], structure=Isotropic())
    >>> summary.curvature[0].matrix().tolist()
    [[5.0, 0.0], [0.0, 5.0]]
    """

    passes: ClassVar[int] = 1
    couples_layers: ClassVar[bool] = False
    _is_projection: ClassVar[bool] = False  # of the exact matrix, on nearly all that rows span

    @abstractmethod
    def gather(self, jacobian: Jacobian, root: Root, earlier: Curvature | None) -> Curvature:
        """Gather the curvature of some rows.

        Parameters
        ----------
        jacobian
            The block's Jacobian, of shape ``(n, c, d)``. It is factored where it can be.
        root
            The likelihood's root and the rows' weights. Hand it to the Jacobian's methods, such as
            ``scaled_rows`` and ``squares``.
        earlier
            The result of the pass before. In the first pass it is what `start` gave.

        Returns
        -------
        A `Curvature`, which is added to that of the other rows.
        """

    def accumulate(
        self, total: Curvature | None, jacobian: Jacobian, root: Root, earlier: Curvature | None
    ) -> Curvature:
        """Return `total` plus `gather`. Override it where one step is cheaper than the two."""
        batch = self.gather(jacobian, root, earlier)
        if not isinstance(batch, Curvature):
            raise InvalidValueError(
                f"{self.name}.gather must return a Curvature, not {type(batch).__name__}."
            )
        return batch if total is None else total + batch

    def _added(
        self, total: Curvature | None, jacobian: Jacobian, root: Root, earlier: Curvature | None
    ) -> Curvature:
        """`accumulate`, in runs of rows that are short enough to keep a sum's digits."""
        if len(runs := short_runs(jacobian.shape[0], jacobian.like)) == 1:
            return self.accumulate(total, jacobian, root, earlier)
        for rows in runs:
            run = self.accumulate(None, jacobian.rows(rows), root.rows(rows), earlier)
            total = run if total is None else total + run
        return cast("Curvature", total)

    def start(self, size: int, like: Array, rng: Rng) -> Curvature | None:
        """Return `earlier` for the first pass over a block of `size` parameters."""
        return None

    def finish(self, total: Curvature, earlier: Curvature | None, index: int) -> Curvature:
        """Return the result of pass `index`, counted from 0, from its `total` and `earlier`."""
        return total

    def _mismatch(self, message: str) -> ShapeError:
        return ShapeError(message)

    def with_rank(self, rank: int) -> Self:
        """Return the structure to fit with, given the caller's `rank`."""
        return self

    def for_dense(self) -> "Structure":
        """Return the structure for a layer whose Jacobian is no `WeightJacobian`."""
        return self

    def require_room(self, size: int, like: Array) -> None:
        """Refuse, before a network's fit, a block of `size` parameters that would not fit."""
        return

    def is_exact(self, direct: bool) -> bool:
        """Say whether it is exact for a regression; `direct` means a last layer alone."""
        return False
