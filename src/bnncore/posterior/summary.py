"""All that a posterior needs from the data, as a statistic that adds over batches."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any

from bnncore.arrays.inputs import accept, check_option
from bnncore.backend.records import record
from bnncore.curvature.base import Curvature
from bnncore.curvature.diagonal import DiagonalCurvature
from bnncore.curvature.full import FullCurvature
from bnncore.curvature.kronecker import KroneckerCurvature
from bnncore.curvature.lowrank import LowRankCurvature
from bnncore.curvature.qr import QRCurvature
from bnncore.errors import InvalidValueError, ShapeError
from bnncore.jacobians.base import DenseJacobian, Jacobian, join
from bnncore.jacobians.root import OutputHessian
from bnncore.likelihoods.base import Categorical, Gaussian, Likelihood, make_likelihood
from bnncore.maths.linalg import epsilon
from bnncore.posterior.batch import Batch, Layers, read_batch
from bnncore.typing import Array

_GATHER: dict[str, Callable[..., Curvature]] = {
    cls.structure: cls.gather
    for cls in (FullCurvature, QRCurvature, DiagonalCurvature, KroneckerCurvature)
}
COUPLED = ("full", "qr", "lowrank")
"""The structures that put all layers in one block."""


def by_block(jacobians: Mapping[str, Jacobian], blocks: int) -> list[Jacobian]:
    """The layers' Jacobians, one a block."""
    parts = list(jacobians.values())
    return parts if blocks == len(parts) else [join(parts)]


def gather(
    structures: Sequence[str],
    onto: Sequence[Curvature] | None,
    jacobians: Mapping[str, Jacobian],
    hessian: OutputHessian,
    again: bool = False,
) -> tuple[Curvature, ...]:
    """Add a batch to each block."""
    if "lowrank" in structures:
        raise InvalidValueError("Low-rank curvature does not add over batches: fit it afresh.")
    parts = by_block(jacobians, len(structures))
    return tuple(
        _GATHER[structure](None if onto is None else onto[index], parts[index], hessian, again)
        for index, structure in enumerate(structures)
    )


@record(static=("layers",), totals="3")
class Summary:
    """Curvature and likelihood sums of some rows. Summaries of one model add with ``+``.

    Streaming, continuing a fit and fitting on many machines are all this sum.

    Attributes
    ----------
    layers
        The name and number of parameters of each layer.
    curvature
        One block a layer, or one for all of them, without the noise's common scale.
    """

    layers: Layers
    curvature: tuple[Curvature, ...]
    likelihood: Likelihood
    totals: Array

    @classmethod
    def of(
        cls,
        jacobian: Any,
        outputs: Any,
        targets: Any,
        *,
        likelihood: str | Likelihood = "regression",
        structure: str = "full",
        noise_variance: Any = 1.0,
        sample_weight: Any = None,
        rank: int = 50,
        check: bool = True,
    ) -> "Summary":
        """Summarise one batch.

        Parameters
        ----------
        jacobian
            An array ``(n, d)`` or ``(n, c, d)``, a `LayerJacobian`, or a mapping from layer
            names to either.
        outputs, targets
            The model's outputs (logits, for classes), and real targets or labels.
        likelihood
            ``"regression"``, ``"classification"`` or ``"binary"``, or an object from
            `bnncore.likelihoods`.
        structure
            ``"full"``, ``"qr"``, ``"diag"``, ``"kron"`` or ``"lowrank"`` (of this `rank`; it does
            not add). With ``"kron"``, a layer that is given as an array gets a diagonal block.
        """
        batch, arrays = read_batch(
            jacobian, "outputs", outputs=outputs, targets=targets, check=check
        )
        chosen, weight = read_settings(batch, likelihood, noise_variance, sample_weight)
        check_option("structure", structure, (*_GATHER, "lowrank"))
        dense = [isinstance(part, DenseJacobian) for part in batch.jacobians.values()]
        structures = [structure] * (1 if structure in COUPLED else len(dense))
        if structure == "kron" and not all(dense):
            structures = ["diag" if is_dense else "kron" for is_dense in dense]
        return summarize(batch, chosen, structures, "targets", arrays["targets"], weight, rank=rank)

    def add(
        self,
        jacobian: Any,
        outputs: Any,
        targets: Any,
        sample_weight: Any = None,
        *,
        check: bool = True,
    ) -> "Summary":
        """The summary with one more batch in it."""
        batch, arrays = read_batch(
            jacobian,
            "outputs",
            layers=self.layers,
            like=self.totals,
            outputs=outputs,
            targets=targets,
            sample_weight=sample_weight,
            check=check,
        )
        return self.extended(batch, "targets", arrays["targets"], arrays["sample_weight"])

    def extended(self, batch: Batch, name: str, targets: Array, weight: Array | None) -> "Summary":
        """`add`, for a batch that has been read."""
        structures = [block.structure for block in self.curvature]
        return summarize(batch, self.likelihood, structures, name, targets, weight, onto=self)

    def check_consistent(self) -> None:
        """Raise if the parts disagree in size, as those from a damaged file may."""
        sizes, blocks = [size for _, size in self.layers], [block.size for block in self.curvature]
        if blocks not in (sizes, [sum(sizes)]):
            raise ShapeError(f"The layers have sizes {sizes}, but the blocks {blocks}.")

    def __add__(self, other: "Summary") -> "Summary":
        if not isinstance(other, Summary):
            return NotImplemented
        call, _ = accept(other=other.totals, like=self.totals)
        if self.totals.dtype != other.totals.dtype:
            raise InvalidValueError(
                f"Cannot add summaries of {self.totals.dtype} and {other.totals.dtype}."
            )
        if self.layers != other.layers or len(self.curvature) != len(other.curvature):
            raise ShapeError(
                f"Cannot add summaries of other layers or structures: {dict(self.layers)} in "
                f"{len(self.curvature)} blocks, and {dict(other.layers)} in {len(other.curvature)}."
            )
        own, theirs = self.likelihood, other.likelihood
        if own.name != theirs.name:
            raise InvalidValueError(f'Cannot add summaries of "{own.name}" and "{theirs.name}".')
        if isinstance(own, Gaussian) and isinstance(theirs, Gaussian):
            a, b = own.noise_variance, theirs.noise_variance
            if a.shape != b.shape:
                raise ShapeError("Cannot add summaries whose noise_variance differs in shape.")
            same = call.xp.abs(a - b) <= 8 * epsilon(a) * a
            call.require("The second noise_variance", b, same, "that of the first summary")
        curvature = tuple(a + b for a, b in zip(self.curvature, other.curvature, strict=True))
        if isinstance(theirs, Categorical) and theirs.link == "probit":
            own = theirs  # a summary that was saved with this link keeps it, on either side
        return replace(self, likelihood=own, curvature=curvature, totals=self.totals + other.totals)


def read_settings(
    batch: Batch, likelihood: str | Likelihood, noise: Any, weight: Any
) -> tuple[Likelihood, Array]:
    """The likelihood and the sample weight. They follow the data's dtype, and never widen it."""
    call, (noise, weight) = accept(
        noise_variance=noise, sample_weight=weight, like=batch.outputs, check=batch.call.check
    )
    batch.call.sources.update(call.sources)  # the batch's call checks the weight
    if noise is None:
        raise InvalidValueError("noise_variance must be a number or an array, not None.")
    return make_likelihood(call, likelihood, noise), weight


def summarize(
    batch: Batch,
    likelihood: Likelihood,
    structures: Sequence[str],
    name: str,
    targets: Array,
    weight: Array | None,
    onto: Summary | None = None,
    rank: int | None = None,
) -> Summary:
    """Check the targets (called `name`) and weights of a batch, and add it to `onto`."""
    if targets is None:
        raise ShapeError(f"{name} is missing.")
    outputs, weight = batch.outputs, batch.sample_weight(weight)
    targets = likelihood.check_targets(batch.call, name, targets, outputs.shape)
    hessian = likelihood.hessian(outputs, weight)
    if not hessian.is_identity:  # scaling would turn an infinity into NaN, and NumPy would warn
        batch.require_finite()
    if list(structures) == ["lowrank"] and rank is not None:
        curvature: tuple[Curvature, ...] = (_sketch(batch, hessian, rank),)
    else:
        curvature = gather(structures, onto.curvature if onto else None, batch.jacobians, hessian)
    for block in curvature:
        batch.explain(block.witness())
    totals = likelihood.totals(outputs, targets, weight)
    return Summary(
        batch.layers, curvature, likelihood, totals if onto is None else totals + onto.totals
    )


def _sketch(batch: Batch, hessian: OutputHessian, rank: int) -> Curvature:
    batch.require_finite()
    ops, root = batch.call.ops, join(list(batch.jacobians.values())).scaled(hessian)
    like = ops.xp.zeros(root.shape[2], dtype=root.like.dtype, device=ops.device(root.like))
    return LowRankCurvature.from_products(
        lambda vectors: root.transpose_times(root.times(vectors)), like, rank=rank
    )
