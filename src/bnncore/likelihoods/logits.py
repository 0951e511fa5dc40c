"""What the likelihoods of classes share."""

from typing import ClassVar, cast

from bnncore.backend import backend_of
from bnncore.backend.inputs import Call
from bnncore.backend.registry import numpy
from bnncore.jacobians.root import Root
from bnncore.likelihoods.base import Likelihood, Moments, weighted_sum
from bnncore.likelihoods.search import ScoredRows, Search, candidate_sums
from bnncore.likelihoods.temperature import TEMPERATURES, least_loss, tempered
from bnncore.maths.softmax import (
    average_draws,
    check_labels,
    class_shares,
    expected_log,
    label_log_probs,
    outcome_log_probs,
    outcomes,
    precise_residuals,
    probit_log_probs,
    require_classes,
)
from bnncore.predictions.classes import ClassPrediction
from bnncore.typing import A, Array, HostArray


class LogitLikelihood(Likelihood):
    """A likelihood whose outputs are logits, and which predicts a `ClassPrediction`.

    Attributes
    ----------
    binary
        Whether each logit is a label of its own, and not one class of several.
    """

    takes_logits: ClassVar[bool] = True
    binary: ClassVar[bool]
    _level = "temperature"

    @property
    def is_separable(self) -> bool:
        return self.binary

    def _label_log_probs(self, outputs: Array, targets: Array) -> Array:
        logs = outcome_log_probs(outputs, self.binary)
        return label_log_probs(targets, logs, outputs.shape, self.binary)

    def log_prob(self, outputs: A, targets: A) -> A:
        logs = cast("A", self._label_log_probs(outputs, self._labels(outputs, targets)))
        return backend_of(outputs).xp.sum(logs, axis=-1) if self.binary else logs

    def _labels(self, outputs: A, targets: A) -> A:
        """The targets as `check_targets` gives them, in whichever form they came."""
        if targets.shape == outputs.shape:
            return targets
        ops = backend_of(outputs)
        call, labels = Call(ops, outputs.dtype, True), ops.xp.astype(targets, outputs.dtype)
        return self.check_targets(call, "targets", labels[None, ...], (1, *outputs.shape))[0, ...]

    def gradient(self, outputs: A, targets: A) -> A:
        probs = backend_of(outputs).xp.exp(outcome_log_probs(outputs, self.binary))
        if self.binary or targets.shape != outputs.shape[:-1] or targets.dtype != outputs.dtype:
            targets = self._labels(outputs, targets)
        residuals = precise_residuals(outcomes(targets, self.binary), probs)
        return cast("A", residuals[..., 1] if self.binary else residuals)

    def check_targets(self, call: Call[A], name: str, targets: A, shape: tuple[int, ...]) -> A:
        return check_labels(call, name, targets, shape, self.binary)

    def totals(
        self, call: Call[Array], outputs: Array, targets: Array, weight: Array | None
    ) -> Array:
        xp, logs = call.xp, self._label_log_probs(outputs, targets)
        count = weighted_sum(xp.ones_like(logs), weight)  # each binary label is an observation
        return xp.stack([count, -weighted_sum(logs, weight), xp.zeros_like(count)])

    def stored_root(self, call: Call, outputs: Array, targets: Array) -> Root:
        return self.fisher_root(outputs, targets)  # type: ignore[return-value]

    def class_log_probs(self, mean: Array, variance: Array) -> Array:
        """Return the outcomes' log-probabilities for logits of this `mean` and `variance`."""
        return probit_log_probs(mean, variance, self.binary)

    def _averages(self, mean: Array, centred_variance: Array) -> tuple[Array, None]:
        return self.class_log_probs(mean, centred_variance), None

    def _average_draws(self, outputs: Array) -> tuple[Array, ...]:
        return average_draws(outputs, self.binary)

    def predict(self, call: Call[A], moments: Moments[A], noise: A | None) -> ClassPrediction[A]:
        plain = super().predict(call, moments, noise)
        log_probs, entropy = moments.averages or (
            self.class_log_probs(moments.mean, moments.centred_variance),
            None,
        )
        fields = plain.mean, plain.variance, plain.noise_variance, plain.covariance
        classes = {"log_probs": log_probs, "data_entropy": entropy}
        return ClassPrediction(*fields, **classes, binary=self.binary)  # type: ignore[arg-type]

    def predict_from_draws(self, call: Call[A], draws: A, noise: A | None) -> ClassPrediction[A]:
        plain = super().predict_from_draws(call, draws, noise)
        if not self.binary:
            require_classes(draws.shape[1:])
        averages: tuple[A, ...] = self._average_draws(draws)  # type: ignore[assignment]
        return self.predict(
            call, Moments(plain.mean, plain.variance, plain.variance, None, averages), None
        )

    def predictive_log_prob(self, mean: Array, variance: Array, targets: Array) -> Array:
        logs = self.class_log_probs(mean, variance)
        return label_log_probs(targets, logs, mean.shape, self.binary)

    def _tempered_sums(self, rows: ScoredRows) -> HostArray:
        """``(temperatures, 3, priors)``: the losses of the labels and of even ones, and a count."""
        xp, sums = backend_of(rows.variance).xp, []
        for temperature in TEMPERATURES:
            logs = self.class_log_probs(rows.outputs, tempered(rows.variance, temperature))
            own = -label_log_probs(rows.targets, logs, rows.outputs.shape, self.binary)
            even = xp.zeros_like(own)
            if temperature <= 1:
                shares = xp.full_like(logs, 0.5) if self.binary else class_shares(rows.outputs)
                even = -expected_log(shares, logs)
            seen = xp.astype(rows.weighted(xp.ones_like(own)) > 0, own.dtype)
            sums.append(candidate_sums(rows.weighted(own), rows.weighted(even), seen))
        return numpy().stack(sums)

    def _best_scales(self, search: Search, multipliers: list[float]) -> list[tuple[float, float]]:
        # Rows without an error would sharpen the logits without end. So sharpening also pays for
        # one more label that is spread over all classes.
        sums: HostArray = sum(map(self._tempered_sums, search.rows(multipliers)))
        own, even, count = sums.swapaxes(0, 1)
        penalty = numpy().maximum(even - even[TEMPERATURES.index(1)], 0) / count
        return [least_loss(column) for column in (own + penalty).T]
