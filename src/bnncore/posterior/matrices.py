"""A posterior's curvature and precision, as matrices that are never formed."""

from dataclasses import field, replace
from typing import Protocol, Self, TypeAlias, cast

from bnncore.backend import backend_of
from bnncore.backend.inputs import accept, check_axes, refuse_stack
from bnncore.backend.records import record
from bnncore.curvature.base import Curvature
from bnncore.curvature.blocks import BlockOperator
from bnncore.errors import (
    BnnError,
    InvalidValueError,
    ShapeError,
    located,
)
from bnncore.factors.base import Factor
from bnncore.factors.blocks import BlockFactor
from bnncore.maths.layout import Layers, Layout
from bnncore.maths.linalg import average, transpose
from bnncore.posterior import prior as priors
from bnncore.posterior.linear_map import LinearMap
from bnncore.posterior.prior import DiagonalPrior, WeightsLike, factor_precision
from bnncore.typing import A, ArrayLike


class Order(Protocol):
    """Another order of the parameters than that of the layers, along the last axis."""

    def to_model(self, by_layer: A) -> A: ...
    def to_layers(self, flat: A) -> A: ...


@record(static=("layers", "order"), scale="")
class BlockMatrix(LinearMap[A]):
    """Blocks of curvature over a `scale`, plus a diagonal `shift`, in the order of the mean.

    It multiplies with ``@``, for vectors ``(d,)`` or ``(d, k)``.

    Examples
    --------
    >>> from bnncore import LaplaceApproximation
    >>> posterior = LaplaceApproximation.fit([0, 0], [[1, 2]], [0.5], prior_precision=10)
    >>> (posterior.curvature @ [1, 0]).tolist(), posterior.precision.diagonal().tolist()
    ([1.0, 2.0], [11.0, 14.0])
    """

    layers: Layers
    blocks: tuple[Curvature, ...]
    scale: A
    shift: DiagonalPrior[A] | None
    order: Order | None = field(default=None, kw_only=True)

    def check_consistent(self) -> None:
        """Raise if the parts disagree in size, as those from a damaged file may."""
        if self.order is not None:
            raise ShapeError("A network's matrices are saved as a part of its posterior.")
        if self.blocks:
            _ = self._layout

    @property
    def _like(self) -> A:
        refuse_stack(self.scale, 0)
        return self.scale

    @property
    def _layout(self) -> Layout:
        return Layout.of(self.layers, [block.size for block in self.blocks])

    @property
    def _operator(self) -> BlockOperator:
        return BlockOperator(tuple(block.operator() for block in self.blocks))

    @property
    def shape(self) -> tuple[int, int]:
        """``(d, d)``."""
        size = sum(size for _, size in self.layers)
        return size, size

    def _to_layers(self, columns: A) -> A:
        return transpose(self.order.to_layers(transpose(columns))) if self.order else columns

    def _to_model(self, columns: A) -> A:
        return transpose(self.order.to_model(transpose(columns))) if self.order else columns

    def _shift(self) -> A:
        assert self.shift is not None
        shift = priors.joined(self.shift, self.layers)
        return backend_of(shift).xp.broadcast_to(shift, self.shape[:1])

    def _times(self, columns: A) -> A:
        columns = self._to_layers(columns)
        terms = [] if self.shift is None else [self._shift()[:, None] * columns]
        if self.blocks:
            terms.append(cast("A", self._operator @ columns) / self.scale)
        return self._to_model(terms[0] if len(terms) == 1 else terms[0] + terms[1])

    def diagonal(self) -> A:
        """Compute the diagonal.

        Returns
        -------
        ``(d,)``.
        """
        scale = self._like
        own = cast("A", self._operator.diagonal()) / scale if self.blocks else 0 * scale
        own = own if self.shift is None else own + self._shift()
        return self.order.to_model(own) if self.order else own


@record()
class Precision(BlockMatrix[A]):
    """A posterior's precision ``H``, with its factors.

    It can be the ``prior_precision`` of a later fit, and a number times it is a weaker or a
    stronger one.
    """

    factors: tuple[Factor, ...]

    def check_consistent(self) -> None:
        """Raise if the parts disagree in size, as those from a damaged file may."""
        super().check_consistent()
        if self._layout.sizes != [factor.size for factor in self.factors]:
            raise ShapeError("The precision's factors do not fit its blocks.")

    def _as_prior(self, layers: Layers, mean: A) -> Self:
        accept(prior_precision=self.scale, like=mean)
        if self._like.dtype != mean.dtype:
            raise InvalidValueError(
                f"prior_precision is in {self.scale.dtype}, but the fit in {mean.dtype}."
            )
        if self.layers != layers or self.order is not None:
            advice = " Pass laplace.posterior.precision." if self.layers == layers else ""
            raise ShapeError(
                f"prior_precision is over the layers {dict(self.layers)}, but the fit is over "
                f"{dict(layers)}, in their own order.{advice}"
            )
        return self

    def _joined_to(
        self, blocks: tuple[Curvature, ...], noise: A
    ) -> tuple[tuple[Curvature, ...], DiagonalPrior[A]]:
        advice = "Fit with the structure of the posterior that is the prior."
        if len(self.blocks) != len(blocks):
            raise ShapeError(
                f"The prior has {len(self.blocks)} blocks, but the fit {len(blocks)}. {advice}"
            )
        assert self.shift is not None
        try:
            olds = [old.scaled(noise / self.scale) for old in self.blocks]
            return tuple(
                own.stacked(old) for own, old in zip(blocks, olds, strict=True)
            ), self.shift
        except BnnError as error:
            if [type(own) for own in blocks] == [type(own) for own in self.blocks]:
                raise located(error, "the earlier posterior that is the prior") from None
            raise ShapeError(f"{error} {advice}") from None

    def _smooth_factors(self) -> list[tuple[Factor, ...]]:
        """Sets of factors whose mean covariance is ``H^-1``, with the right derivatives."""
        assert self.shift is not None
        shifts = priors.by_block(self.shift, self.layers, self.blocks)
        blocks = zip(self.blocks, shifts, self.factors, strict=True)
        pairs = [own.operator()._smooth_pair(shift, factor) for own, shift, factor in blocks]
        halves = (pair or (own, own) for pair, own in zip(pairs, self.factors, strict=True))
        return list(zip(*halves, strict=True)) if any(pairs) else [self.factors]

    def solve(self, vectors: ArrayLike[A]) -> A:
        """Multiply by the covariance.

        Parameters
        ----------
        vectors
            ``(d,)`` or ``(d, k)``.

        Returns
        -------
        ``H^-1 vectors``, in their shape.
        """
        return self.inverse() @ vectors

    def inverse(self) -> "Covariance[A]":
        """Give the covariance without forming it.

        Returns
        -------
        ``H^-1``, which multiplies with ``@``. SciPy's solvers take it as the preconditioner ``M``.
        """
        return Covariance(self)

    def log_det(self) -> A:
        """Compute the log-determinant.

        Returns
        -------
        ``log det H``, of shape ``()``.
        """
        refuse_stack(self.scale, 0)
        return cast("A", BlockFactor(self.factors).log_det())

    def __mul__(self, factor: ArrayLike[A]) -> Self:
        call, (number,) = accept(factor=factor, like=self._like)
        check_axes("The factor of a precision", number)
        number = call.positive("The factor of a precision", number)
        assert self.shift is not None
        shift = priors.scaled(self.shift, self.layers, [number])
        scale = self.scale / number
        factors = factor_precision(call, self.layers, self.blocks, scale, shift, self.factors)
        return replace(self, scale=scale, shift=shift, factors=factors)

    __rmul__ = __mul__


@record()
class Covariance(LinearMap[A]):
    """The inverse of a `precision`. It multiplies with ``@``."""

    precision: Precision[A]

    @property
    def _like(self) -> A:
        return self.precision._like

    @property
    def shape(self) -> tuple[int, int]:
        """``(d, d)``."""
        return self.precision.shape

    def _times(self, columns: A) -> A:
        own = self.precision
        solutions = [BlockFactor(x).solve(own._to_layers(columns)) for x in own._smooth_factors()]
        return own._to_model(cast("A", average(solutions)))


Prior: TypeAlias = DiagonalPrior[A] | Precision[A]
PriorLike: TypeAlias = WeightsLike[A] | Precision[A]
"""One number, one per parameter, a mapping with one per layer, or a posterior's ``precision``."""
