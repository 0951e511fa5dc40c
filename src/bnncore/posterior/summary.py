"""All that a posterior needs from the data, as a statistic that adds over batches."""

from dataclasses import replace

from bnncore.backend.inputs import Call, accept, check_axes, refuse_stack
from bnncore.backend.records import record
from bnncore.curvature.base import Curvature, Structure
from bnncore.curvature.choice import (
    StructureLike,
    find_structure,
    find_structures,
    plan_blocks,
    require_additive,
)
from bnncore.errors import InvalidValueError, ShapeError
from bnncore.jacobians.factored import DirectJacobian
from bnncore.likelihoods.base import Likelihood
from bnncore.likelihoods.choice import LikelihoodLike, make_likelihood
from bnncore.maths.layout import Layers, Layout
from bnncore.maths.linalg import nan_unless
from bnncore.posterior.batch import Batch, JacobianLike, read_batch
from bnncore.posterior.fitting import Plan, Sums, fit
from bnncore.typing import Array, ArrayLike


@record(static=("layers",), totals="3")
class Summary:
    """Curvature and likelihood sums of some rows. Summaries of one model add with ``+``.

    Streaming, continuing a fit and fitting on many machines are all this sum, and ``sum`` takes
    a list of them. ``0.9 * summary`` counts each of its rows 0.9 times, which forgets old data.
    The terms must be taken at the same weights. That is checked once a posterior has placed them.

    Attributes
    ----------
    layers
        The name and the number of parameters of each layer.
    curvature
        One block for each run of consecutive layers, without the noise's common scale.
    likelihood, totals
        The likelihood, and its three sums over the rows.
    structures
        What gathered each block. None stands for the built-in structures that the blocks name.
    gradient
        The log-likelihood's gradient ``(d,)``, on the scale of `curvature`. It is None for a
        network, and for a likelihood that does not give it.
    weights
        Where `gradient` was taken, ``(d,)``. It is None until a posterior is made of the summary.
    rounding
        The error that ``at_mode`` has left in the second of the `totals`. It is 0 before any step.
    direct
        Whether it is a regression's last layer alone, for which Kronecker curvature is exact.

    Examples
    --------
    >>> first, second = (Summary.of([[x]], [0.0], [1.0]) for x in (3.0, 4.0))
    >>> (first + second).curvature[0].matrix().tolist()
    [[25.0]]
    """

    layers: Layers
    curvature: tuple[Curvature, ...]
    likelihood: Likelihood
    totals: Array
    structures: tuple[Structure, ...] | None = None
    gradient: Array | None = None
    weights: Array | None = None
    rounding: Array | None = None
    direct: bool = False

    __array_ufunc__ = None  # so that a NumPy number leaves the product to this class

    @classmethod
    def of(
        cls,
        jacobian: JacobianLike[Array],
        outputs: ArrayLike[Array],
        targets: ArrayLike[Array],
        *,
        likelihood: LikelihoodLike = "regression",
        structure: StructureLike = "full",
        noise_variance: ArrayLike[Array] = 1.0,
        sample_weight: ArrayLike[Array] | None = None,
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
            The model's outputs ``(n,)`` or ``(n, c)``, which are logits for classes, and the real
            targets or the labels.
        likelihood
            ``"regression"``, ``"classification"``, ``"binary"``, a name that a plugin offers, or
            a `bnncore.extend.Likelihood`.
        structure
            ``"full"``, ``"qr"``, ``"diag"``, ``"kron"``, ``"ekfac"``, ``"lowrank"``, a name that
            a plugin offers, or a `bnncore.extend.Structure`. With ``"kron"`` or ``"ekfac"``, a
            layer that is given as an array gets a diagonal block. ``"ekfac"`` and ``"lowrank"``
            take two passes, so their summaries do not add. A mapping gives a structure for each
            layer or prefix of names, and for the rest under ``"*"``.
        noise_variance
            For regression: one number, or one per output.
        sample_weight
            ``(n,)``: multiplies each row's curvature and misfit.
        rank
            The number of eigenpairs that ``"lowrank"`` keeps.
        check
            False skips the checks that read values, and a failure then comes out as NaN.

        Returns
        -------
        The summary, for `LaplaceApproximation.from_summary`.
        """
        batch, arrays = read_batch(
            jacobian, "outputs", outputs=outputs, targets=targets, check=check
        )
        given = sample_weight, likelihood, noise_variance, structure, rank
        return summarize(batch, "targets", arrays["targets"], *given)

    @property
    def layout(self) -> Layout:
        """The layers that each block of `curvature` covers."""
        refuse_stack(self.totals, 1)
        return Layout.of(self.layers, [block.size for block in self.curvature])

    @property
    def block_structures(self) -> tuple[Structure, ...]:
        """The structure of each block, whether or not `structures` holds it."""
        return self.structures or tuple(find_structure(own.structure) for own in self.curvature)

    def _is_exact(self, direct: bool) -> bool:
        """Whether it holds a regression's exact matrix; `direct` means a last layer alone."""
        whole = len(self.curvature) == 1 and not self.curvature[0].reduced
        return whole and self.block_structures[0].is_exact(direct)

    def _placed(self, call: Call, weights: Array) -> "Summary":
        """The summary with the `weights` that it was taken at, unless it knows other ones."""
        if self.gradient is None:
            return self
        if self.weights is None:
            return replace(self, weights=weights, rounding=call.xp.zeros_like(self.totals[0]))
        same = call.xp.all(call.xp.abs(weights - self.weights) <= 0)
        return self._required(
            call,
            same,
            "The summary was taken at other weights, as happens after at_mode. Summarise the data "
            "again at the same weights, or make one posterior the prior of the other's fit.",
        )

    def _required(self, call: Call, sound: Array, message: str) -> "Summary":
        """Refuse the summary unless it is `sound`. Under a tracer, its sums are then NaN."""
        if call.reads(sound):
            if not call.ops.all_true(sound):
                raise InvalidValueError(message)
            return self
        gradient = None if self.gradient is None else nan_unless(sound, self.gradient)
        return replace(self, totals=nan_unless(sound, self.totals), gradient=gradient)

    def add(
        self,
        jacobian: JacobianLike[Array],
        outputs: ArrayLike[Array],
        targets: ArrayLike[Array],
        sample_weight: ArrayLike[Array] | None = None,
        *,
        check: bool = True,
    ) -> "Summary":
        """Add one more batch.

        Parameters
        ----------
        jacobian, outputs, targets, sample_weight, check
            As for `of`. They take this summary's dtype.

        Returns
        -------
        A new summary of all the rows.
        """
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
        """Return `add` for a `batch` that has been read. Errors call the `targets` `name`."""
        return continued(self, batch, name, targets, weight, keep=True)

    def check_consistent(self) -> None:
        """Raise if the parts disagree in size, as those from a damaged file may."""
        blocks, size = len(self.layout.blocks), sum(size for _, size in self.layers)
        for name, shape in {"gradient": (size,), "weights": (size,), "rounding": ()}.items():
            if (own := getattr(self, name)) is not None and tuple(own.shape) != shape:
                raise ShapeError(f"The {name} has shape {tuple(own.shape)}, not {shape}.")
        if self.structures is not None and (
            len(self.structures) != blocks
            or not all(isinstance(own, Structure) for own in self.structures)
        ):
            raise ShapeError(f"The summary needs one structure for each of its {blocks} blocks.")

    def __add__(self, other: "Summary") -> "Summary":
        if not isinstance(other, Summary):
            return NotImplemented
        call, _ = accept(other=other.totals, like=self.totals)
        if self.totals.dtype != other.totals.dtype:
            raise InvalidValueError(
                f"Cannot add summaries of {self.totals.dtype} and {other.totals.dtype}."
            )
        if self.layers != other.layers or self.layout != other.layout:
            raise ShapeError(
                f"Cannot add summaries of other layers or structures: {dict(self.layers)} in "
                f"{len(self.curvature)} blocks, and {dict(other.layers)} in {len(other.curvature)}."
            )
        likelihood = self.likelihood._merged(call, other.likelihood)
        if self.structures or other.structures:
            require_additive(self.block_structures)
            for own, theirs in zip(self.block_structures, other.block_structures, strict=True):
                own._require_same(theirs)
        first, second = self._beside(call, other), other._beside(call, self)
        total = merged(first, second, likelihood)
        if first.rounding is None or second.rounding is None:
            return total
        return replace(total, rounding=first.rounding + second.rounding)

    def _beside(self, call: Call, other: "Summary") -> "Summary":
        """This term of a sum, at the weights of the `other` if those are known."""
        if other.weights is None or other.rounding is None:
            return self
        if self.weights is not None:
            return self._placed(call, other.weights)
        return self._placed(call, other.weights)._required(
            call,
            ~(other.rounding > 0),
            "at_mode has moved one summary, and the other may be from before or after that step. "
            "Add rows at the new mean with summary.add, or say where the other was taken: "
            "LaplaceApproximation.from_summary(weights, other).summary.",
        )

    def __radd__(self, other: int) -> "Summary":
        return self if isinstance(other, int) and other == 0 else NotImplemented  # as sum starts

    def __mul__(self, factor: ArrayLike[Array]) -> "Summary":
        if isinstance(factor, Summary):
            return NotImplemented
        call, (number,) = accept(factor=factor, like=self.totals)
        check_axes("The factor of a summary", number)
        number = call.non_negative("The factor of a summary", number)
        curvature = tuple(block.scaled(number) for block in self.curvature)
        sums = {name: getattr(self, name) for name in ("totals", "gradient", "rounding")}
        scaled = {name: x * number for name, x in sums.items() if x is not None}
        return replace(self, curvature=curvature, **scaled)

    __rmul__ = __mul__


def merged(first: Summary, second: Summary, likelihood: Likelihood) -> Summary:
    """The sum of two summaries that are known to have the same settings."""
    curvature = tuple(a + b for a, b in zip(first.curvature, second.curvature, strict=True))
    totals, gradient = first.totals + second.totals, _add_gradients(first.gradient, second.gradient)
    first = replace(first, likelihood=likelihood, direct=first.direct and second.direct)
    return replace(first, curvature=curvature, totals=totals, gradient=gradient)


def _is_direct(batch: Batch) -> bool:
    return [type(own) is DirectJacobian for own in batch.by_layer.values()] == [True]


def _add_gradients(first: Array | None, second: Array | None) -> Array | None:
    """The sum, which is unknown if either term is."""
    return None if first is None or second is None else first + second


def _gradient(
    batch: Batch, likelihood: Likelihood, targets: Array, weight: Array | None
) -> Array | None:
    """The log-likelihood's gradient in the weights, on the scale of the stored curvature."""
    slopes = likelihood.gradient(batch.outputs, targets)
    if slopes is None:
        return None
    if slopes.shape != batch.outputs.shape:
        raise ShapeError(
            f"{likelihood.name}.gradient must give the outputs' shape "
            f"{tuple(batch.outputs.shape)}, but gave {tuple(slopes.shape)}."
        )
    scale = likelihood.curvature_scale(slopes)
    return batch.gradient(slopes * (scale if weight is None else scale * weight[:, None]))


def _fit_batch(
    batch: Batch, plan: Plan, name: str, targets: Array, weight: Array | None, onto: Sums | None
) -> tuple[Sums, Array | None]:
    """The sums with those that the batch is added `onto`, and the batch's own gradient."""
    labelled = batch.labelled(plan.likelihood, name, targets, weight)
    if plan.passes > 1:  # a later pass could not say where the NaN came from
        batch.require_finite()
    sums = fit(batch.call, plan, lambda: [labelled], batch.outputs, onto=onto)
    for block in sums.curvature if batch.call.check else ():
        batch.explain(block.operator().probe())
    return sums, _gradient(batch, plan.likelihood, labelled.targets, labelled.weight)


def continued(
    summary: Summary, batch: Batch, name: str, targets: Array, weight: Array | None, keep: bool
) -> Summary:
    """The summary of a batch under the settings of `summary`, whose rows it may `keep`."""
    plan = Plan(summary.likelihood, summary.layout, summary.block_structures)
    require_additive(plan.structures)
    onto = Sums(summary.curvature, summary.totals) if keep else None
    sums, gradient = _fit_batch(batch, plan, name, targets, weight, onto)
    gradient = _add_gradients(summary.gradient, gradient) if keep else gradient
    summary = replace(summary, direct=summary.direct and _is_direct(batch))
    return replace(summary, curvature=sums.curvature, totals=sums.totals, gradient=gradient)


def summarize(
    batch: Batch,
    name: str,
    targets: Array,
    weight: ArrayLike[Array] | None,
    likelihood: LikelihoodLike,
    noise: ArrayLike[Array],
    structure: StructureLike,
    rank: int = 50,
) -> Summary:
    """The summary of a first batch. The settings follow the data's dtype, and never widen it."""
    call, (noise, weight) = accept(
        noise_variance=noise, sample_weight=weight, like=batch.outputs, check=batch.call.check
    )
    batch.call.sources.update(call.sources)  # the batch's call checks the weight
    likelihood = make_likelihood(call, likelihood, noise)
    factored = [own.weight_shape is not None for own in batch.by_layer.values()]
    # If no layer has factors, the structure that was asked for may say that it needs them.
    factored, layers = factored if any(factored) else [True] * len(factored), batch.layers
    by_key = {key: own.with_rank(rank) for key, own in find_structures(structure, "full").items()}
    layout, structures = plan_blocks(by_key, layers, factored)
    plan = Plan(likelihood, layout, structures)
    sums, gradient = _fit_batch(batch, plan, name, targets, weight, None)
    summary = Summary(layers, sums.curvature, likelihood, sums.totals, structures, gradient)
    direct = likelihood.observation_noise() is not None and _is_direct(batch)
    return replace(summary, direct=direct and not summary._is_exact(False))
