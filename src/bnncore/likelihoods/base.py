"""The interface of a likelihood: two methods that it needs, and defaults for all the rest."""

import contextlib
from abc import ABC, abstractmethod
from typing import Any, ClassVar, Generic, Literal, NamedTuple, Self

from bnncore.backend import backend_of
from bnncore.backend.choices import Choice
from bnncore.backend.inputs import Call, accept
from bnncore.errors import InvalidValueError, ShapeError
from bnncore.jacobians.root import Root
from bnncore.likelihoods.quadrature import log_expectation
from bnncore.likelihoods.roots import DenseRoot
from bnncore.likelihoods.search import Ranking, ScoredRows, Search, candidate_sums, finite_losses
from bnncore.maths.axes import mean_first, sum_by_row
from bnncore.predictions.base import OutputPrediction, Prediction
from bnncore.predictions.drawn import DrawnPrediction
from bnncore.typing import A, Array

ONLY_CLASSES = (
    "samples= is for class probabilities. For draws of the outputs, predict with joint=True and "
    "call sample."
)


class Moments(NamedTuple, Generic[A]):
    """The linearised distribution of a model's outputs, from which a likelihood predicts.

    Attributes
    ----------
    mean, variance
        In the shape of the outputs.
    centred_variance
        For classes and paired outputs, that of the outputs less their mean. Otherwise `variance`.
    covariance
        ``(n c, n c)`` after ``joint=True``, and otherwise None.
    averages
        For classes, the averages over the draws of ``samples=``. Otherwise None.
    """

    mean: A
    variance: A
    centred_variance: A
    covariance: A | None
    averages: tuple[A, ...] | None


def weighted_sum(x: Array, weight: Array | None) -> Array:
    """The sum ``()`` of all of `x` ``(n, ...)``, with a `weight` ``(n,)`` for each row or None."""
    return backend_of(x).xp.sum(x if weight is None else weight * sum_by_row(x))


class Likelihood(Choice, ABC):
    """The distribution of a target, given a model's outputs.

    A subclass needs `log_prob` and `fisher_root`. It can then be fitted and tuned, has a marginal
    likelihood, and predicts the `mean` and `variance` of the outputs. A row of weight 2 counts
    twice. Declare the subclass with `record` so that its posteriors can be saved.

    Attributes
    ----------
    name
        What messages call it. The default is the name of the class.
    takes_logits
        Whether the outputs are logits of classes. A model that ends in a softmax is then refused,
        and ``samples=`` is allowed.
    paired_outputs
        Whether each target takes two outputs whose covariance matters. It follows from their
        plain and centred variances, so validation then gets both.

    Examples
    --------
    >>> import numpy as np
    >>> from bnncore import Summary
    >>> class Exponential(Likelihood):  # the outputs are log rates
    ...     def log_prob(self, outputs, targets):
    ...         return np.sum(outputs - np.exp(outputs) * targets, axis=-1)
    ...
    ...     def fisher_root(self, outputs, targets):
    ...         return DiagonalRoot(np.ones_like(outputs))
    >>> from bnncore.extend import DiagonalRoot
    >>> summary = Summary.of([[1.0], [2.0]], [0.0, 0.0], [0.5, 3.0], likelihood=Exponential())
    >>> summary.curvature[0].matrix().tolist()
    [[5.0]]
    """

    takes_logits: ClassVar[bool] = False
    paired_outputs: ClassVar[bool] = False
    # What an estimate of the error on unseen rows sets beside the prior, if there is an estimate.
    _level: ClassVar[Literal["noise", "temperature"] | None] = None

    @abstractmethod
    def log_prob(self, outputs: Array, targets: Array) -> Array:
        """Compute the log density of the targets.

        Parameters
        ----------
        outputs
            ``(..., c)``.
        targets
            ``(...)`` or ``(..., t)``, as `check_targets` gave them, in the outputs' dtype.

        Returns
        -------
        ``(...)``: the last axis is summed over.
        """

    @abstractmethod
    def fisher_root(self, outputs: Array, targets: Array) -> Array | Root:
        """Compute a root of the curvature of ``-log_prob`` in the outputs.

        The curvature is usually the Fisher information. It may also be the Hessian at the given
        targets, where that is positive semidefinite.

        Parameters
        ----------
        outputs, targets
            As for `log_prob`.

        Returns
        -------
        ``R`` ``(..., c, k)``, for which ``R R'`` is the curvature. A `DiagonalRoot` or a
        `SoftmaxRoot` needs no matrix per row.
        """

    def gradient(self, outputs: Array, targets: Array) -> Array | None:
        """Compute the gradient of `log_prob` in the outputs, which only ``at_mode`` needs.

        Parameters
        ----------
        outputs, targets
            As for `log_prob`.

        Returns
        -------
        ``(..., c)``. The default is None, which says that it is not known.
        """
        return None

    def log_prob_and_gradient(self, outputs: Array, targets: Array) -> tuple[Array, Array | None]:
        """Return `log_prob` and `gradient`. A sampler calls this, so that they may share work."""
        return self.log_prob(outputs, targets), self.gradient(outputs, targets)

    # Checks at the boundary

    @property
    def is_separable(self) -> bool:
        """Whether each output has a target of its own under one law, and so may have a weight."""
        return False

    def _prepared(self, call: Call, noise: Array) -> Self:
        """Return the likelihood to fit with, given the caller's ``noise_variance`` as `noise`."""
        unit = noise == 1
        if call.reads(unit) and not call.ops.all_true(unit):
            raise self._has_no_noise()
        return self

    def _as_constant(self) -> Self:
        """Return the likelihood for a network's fit, with no gradient to arrays it closes over."""
        return self

    def _has_no_noise(self) -> InvalidValueError:
        return InvalidValueError(f'noise_variance is for "regression", not for "{self.name}".')

    def check_targets(self, call: Call[A], name: str, targets: A, shape: tuple[int, ...]) -> A:
        """Check the targets, and give them the shape that `log_prob` takes.

        Parameters
        ----------
        call
            The backend, and its checks on values, such as ``call.non_negative(name, targets)``.
        name
            What errors should call the targets.
        targets, shape
            The targets as they were given, and the shape ``(n, ..., c)`` of the outputs.

        Returns
        -------
        The targets. By default they must be finite, and share the outputs' leading axes. One
        target per row becomes a vector or a column, whichever `log_prob` is written for.
        """
        lead, xp = tuple(shape[:-1]), call.xp
        if tuple(targets.shape[: len(lead)]) != lead:
            raise ShapeError(
                f"{name} has shape {tuple(targets.shape)}, but must start with {lead} to match "
                "the outputs."
            )
        targets = call.finite(name, targets)
        if tuple(targets.shape) == (*shape, 1):
            targets = xp.reshape(targets, shape)
        if tuple(targets.shape) not in (lead, (*lead, 1)):
            return targets
        return self._column_or_vector(xp.reshape(targets, (*lead, 1)), shape)

    def _column_or_vector(self, column: A, shape: tuple[int, ...]) -> A:
        """One target per row, in the form whose shape `log_prob` takes.

        It is asked for no targets, so nothing is computed. The wrong form may broadcast to the
        right shape, but not against one row of outputs, where only the targets set the rows.
        """
        xp = backend_of(column).xp
        forms = [column, column[..., 0]] if shape[-1] == 1 else [column[..., 0], column]

        def fits(form: A, rows: int) -> bool:
            with contextlib.suppress(Exception):  # the real call raises a fault that both share
                outputs = xp.ones_like(xp.broadcast_to(column[:rows, ...], (rows, *shape[1:])))
                return self._result_shape(outputs, form[:0, ...]) == (0, *shape[1:-1])
            return False

        usable = [form for form in forms if fits(form, 0)] or forms[:1]
        return next((form for form in usable if fits(form, 1)), usable[0])

    def _result_shape(self, outputs: Array, targets: Array) -> tuple[int, ...]:
        """The shape of `log_prob`, for arguments whose rows may only broadcast."""
        return tuple(self.log_prob(outputs, targets).shape)

    def _merged(self, call: Call, other: "Likelihood") -> "Likelihood":
        """Return the likelihood of the sum of two summaries, or raise if `other` is another one."""
        self._require_same(other)
        return self

    # Fitting

    def _checked_log_prob(self, outputs: Array, targets: Array) -> Array:
        logs = self.log_prob(outputs, targets)
        if getattr(logs, "shape", None) != outputs.shape[:-1]:
            raise ShapeError(
                f"{self.name}.log_prob must give the shape {tuple(outputs.shape[:-1])} for outputs "
                f"{tuple(outputs.shape)} and targets {tuple(targets.shape)}, but gave "
                f"{tuple(getattr(logs, 'shape', ()))}. Sum over the outputs' last axis."
            )
        return accept(log_prob=logs, like=outputs)[1][0]

    def totals(
        self, call: Call[Array], outputs: Array, targets: Array, weight: Array | None
    ) -> Array:
        """Return three sums over some rows, ``(3,)``, from which `log_likelihood` follows.

        The first counts the observations, and the second is their misfit. By default the misfit
        is the negative log-likelihood, and the third is 0.
        """
        xp, logs = call.xp, self._checked_log_prob(outputs, targets)
        rule = "finite (are these targets possible?)"
        logs = call.require(f"{self.name}.log_prob", logs, xp.isfinite(logs), rule)
        count = weighted_sum(xp.ones_like(logs), weight)
        return xp.stack([count, -weighted_sum(logs, weight), xp.zeros_like(count)])

    def log_likelihood(self, totals: Array, normalized: bool) -> Array:
        """Return the log-likelihood from the `totals`. Unless `normalized`, constants may go."""
        return -totals[1]

    def _improved(self, totals: Array, gain: Array) -> Array:
        """Return the `totals` after the log-likelihood, times `curvature_scale`, rose by `gain`."""
        return backend_of(totals).xp.stack([totals[0], totals[1] - gain, totals[2]])

    def stored_root(self, call: Call, outputs: Array, targets: Array) -> Root:
        """Return the checked root of the curvature that is stored: times `curvature_scale`."""
        root, shape = self.fisher_root(outputs, targets), tuple(outputs.shape)
        if not isinstance(root, Root):
            _, (matrices,) = accept(fisher_root=root, like=outputs)
            # Matrices that are the same for all rows broadcast. A diagonal can have their shape
            # by chance, but only they keep it for one row.
            own = tuple(matrices.shape)
            pairs = zip(own[-3::-1], shape[-2::-1], strict=False)
            shared = own[-2:-1] == shape[-1:] and all(a in (1, b) for a, b in pairs)
            if shared and own == shape:
                one_row = self.fisher_root(outputs[:1, ...], targets[:1, ...])
                shared = getattr(one_row, "shape", None) == own
            if shared:
                matrices = call.xp.broadcast_to(
                    matrices, (*own[: -len(shape) - 1], *shape, own[-1])
                )
            root = DenseRoot(matrices)
        if not root.fits(shape):
            raise ShapeError(
                f"{self.name}.fisher_root must give the shape {(*shape, 'k')} for outputs of the "
                f"shape {shape}. For independent outputs, return DiagonalRoot(scale), with the "
                "square root of each output's curvature."
            )
        label = f"{self.name}.fisher_root"
        return root.map(lambda x: call.finite(label, accept(fisher_root=x, like=outputs)[1][0]))

    # A noise that can change without reading the data again

    def observation_noise(self) -> Array | None:
        """Return the noise variance if `with_noise` can change it, and otherwise None.

        The misfit in `totals` is then the sum of squares, times `curvature_scale`.
        """
        return None

    def curvature_scale(self, like: A) -> A:
        """Return the number ``()`` that the stored curvature is divided by, as an array `like`."""
        ops = backend_of(like)
        return ops.from_host(1.0, like.dtype, ops.device(like))

    def with_noise(self, call: Call, noise: Array) -> Self:
        """Return the likelihood of the same stored curvature under another `noise` variance."""
        return self._prepared(call, noise)

    # Predicting

    def _centred_classes(self, shape: tuple[int, ...]) -> int | None:
        """Return how many logits `predict` centres together, for outputs of this `shape`."""
        return None

    def _averages(self, mean: Array, centred_variance: Array) -> tuple[Array | None, ...] | None:
        """Return what `predict` would make of these moments as their `averages`, if anything."""
        return None

    def _average_draws(self, outputs: Array) -> tuple[Array, ...]:
        """Return averages ``(n, ...)`` over draws of the `outputs` ``(samples, n, ...)``."""
        raise InvalidValueError(ONLY_CLASSES)

    def predict(self, call: Call[A], moments: Moments[A], noise: A | None) -> Prediction[A]:
        """Return the prediction for these `moments`. `noise` is the caller's, if they gave one."""
        if noise is not None:
            raise self._has_no_noise()
        no_noise = call.ops.from_host(0.0, moments.mean.dtype, call.ops.device(moments.mean))
        return OutputPrediction(moments.mean, moments.variance, no_noise, moments.covariance)

    def predict_from_draws(self, call: Call[A], draws: A, noise: A | None) -> Prediction[A]:
        """Return the equal mixture over `draws` ``(s, n, ...)`` of the outputs.

        `noise` is the caller's, if they gave one. By default, the mixture has only `log_prob`.
        """
        if noise is not None:
            raise self._has_no_noise()
        mean = mean_first(draws)
        variance = mean_first((draws - mean) ** 2)
        return DrawnPrediction(
            mean, variance, 0 * self.curvature_scale(mean), likelihood=self, draws=draws
        )

    # Tuning on labelled rows

    def predictive_log_prob(self, mean: Array, variance: Array, targets: Array) -> Array:
        """Compute the log density of the targets when the outputs are independent Gaussians.

        Parameters
        ----------
        mean, variance, targets
            ``(n, ..., c)``, ``(k, n, ..., c)`` for ``k`` priors, and the checked targets.

        Returns
        -------
        ``(k, n, ...)``. The default averages over 128 fixed points, which serves a few outputs.
        """
        return log_expectation(self._checked_log_prob, mean, variance, targets)

    def _validation_log_prob(self, rows: ScoredRows) -> Array:
        """Return the scores ``(k, n, ...)`` of held-out `rows`, as `predictive_log_prob` does."""
        return self.predictive_log_prob(rows.outputs, rows.variance, rows.targets)

    def _best_scales(self, search: Search, multipliers: list[float]) -> list[tuple[float, float]]:
        """Return each prior's least loss, and its temperature or its factor of the noise."""
        sums: Any = sum(
            candidate_sums(-rows.weighted(self._validation_log_prob(rows)))[0]
            for rows in search.rows(multipliers)
        )
        return [(loss, 1.0) for loss in sums.tolist()]

    def _rank_validation(self, search: Search) -> Ranking:
        """Return the candidates of the `search`, in order of the rows' log-likelihood."""
        multipliers = [1.0, *search.whole_range()[:: -3 if self._level else 1]]
        found = self._best_scales(search, multipliers)
        losses = finite_losses([loss for loss, _ in found])
        return [(multipliers[k], found[k][1]) for k in sorted(losses, key=losses.__getitem__)]

    def rank_left_out(self, search: Search) -> Ranking:
        """Return the candidates of the `search`, by each training row's score without that row."""
        raise InvalidValueError(
            f'"{self.name}" has no estimate for leaving a row out. Use tune(validation=...) with '
            "held-out rows, or tune() for the marginal likelihood."
        )
