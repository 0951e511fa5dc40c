"""The prediction of classes, and how it is scored on labels."""

import functools
from dataclasses import replace
from typing import Self, cast

from bnncore.backend import backend_of
from bnncore.backend.inputs import accept
from bnncore.backend.records import record
from bnncore.backend.registry import numpy
from bnncore.errors import InvalidValueError
from bnncore.maths.axes import move_axis, sum_by_row
from bnncore.maths.softmax import check_labels, entropy, label_log_probs
from bnncore.predictions.base import Prediction
from bnncore.predictions.labels import IGNORED, Outcome, Scored, Scoring
from bnncore.typing import A, Array, ArrayLike


def class_outcome(binary: bool) -> Outcome:
    """Labels of one class of several or, if `binary`, of yes or no."""
    return Outcome(functools.partial(check_labels, binary=binary), True, binary)


def _positions(name: str, labels: object, classes: tuple[object, ...]) -> list[int]:
    """Where each of an estimator's `labels` stands among its `classes`."""
    known, own = {label: k for k, label in enumerate(classes)}, numpy().ravel(labels).tolist()
    if strange := [label for label in own if label not in known]:
        raise InvalidValueError(
            f"{name} has {strange[0]!r}, which is none of the classes {list(classes)!r:.200}."
        )
    return [known[label] for label in own]


@record(static=("binary", "columns", "ignore_index", "shift_labels", "classes"))
class ClassPrediction(Prediction[A]):
    """Class probabilities. `mean`, `variance`, `interval` and `sample` are those of the logits.

    Attributes
    ----------
    log_probs
        In the shape of `mean`; for a binary likelihood ``(n, ..., 2)``, of no and yes.
    data_entropy
        After Monte Carlo, the mean entropy of the draws at each position. Otherwise None.
    class_axis, ignore_index, shift_labels
        Those of the fit, which `log_prob` and the metrics follow.
    tokens
        The inputs ``(n, t)`` of a model whose own loss shifts, by which labels that were shifted
        already are refused. Without `shift_labels`, as in format 2, labels that equal them shift.
    classes
        An estimator's own labels, in the order of the probabilities. `log_prob` and the metrics
        then take those in place of indices.
    """

    log_probs: A = None  # type: ignore[assignment]
    data_entropy: A | None = None
    binary: bool = False
    class_axis: int = -1
    ignore_index: int | None = IGNORED
    shift_labels: bool | None = None
    tokens: A | None = None
    classes: tuple[object, ...] | None = None

    @property
    def probs(self) -> A:
        """The probability of each class or, for a binary likelihood, of yes. Shaped as `mean`."""
        xp = backend_of(self.log_probs).xp
        return xp.exp(self.log_probs[..., 1] if self.binary else self.log_probs)

    @property
    def entropy(self) -> A:
        """The entropy in nats of each label: of each row, token or pixel."""
        return entropy(move_axis(self.log_probs, -1 if self.binary else self.class_axis, -1))

    @property
    def target_mean(self) -> A:
        """The mean of a new label's indicators, which is `probs`."""
        return self.probs

    def _members(self) -> tuple[A, A]:
        raise InvalidValueError(
            "cdf, crps and sample_targets are for real values and counts. For classes, use probs, "
            "log_loss or brier_score."
        )

    def _with_last_axis_at(self, axis: int) -> Self:
        logs = move_axis(self.log_probs, self.mean.ndim - 1, axis)
        data = self.data_entropy
        if self.binary and data is not None:
            data = move_axis(data, -1, axis)
        moved = super()._with_last_axis_at(axis)
        return replace(moved, log_probs=logs, data_entropy=data, class_axis=axis)

    def log_prob(self, y: ArrayLike[A]) -> A:
        """Compute the log-probability of new labels.

        Parameters
        ----------
        y
            Class indices or `classes` ``(n, ...)``, or probabilities in the shape of `mean`.

        Returns
        -------
        ``(n,)``: each row is summed over its labels, of which `ignore_index` adds nothing.
        """
        scoring = Scoring(self.class_axis, self.ignore_index)
        logs, scored = self._scored(scoring, "y", y, None)
        own = label_log_probs(scored.targets, logs, self.mean.shape, self.binary)
        return cast("A", sum_by_row(scored.weighted(own)))

    def _scored(
        self, scoring: Scoring, name: str, y: ArrayLike[A], weight: ArrayLike[A] | None
    ) -> tuple[Array, Scored]:
        """The log-probabilities with the outcomes last, and the labels that they are scored on."""
        if self.classes is not None and numpy().shape(y) != tuple(self.mean.shape):
            y = _positions(name, y, self.classes)
        call, (labels, weight) = accept(
            like=self.mean, check=True, **{name: y, "sample_weight": weight}
        )
        shape, logs = tuple(self.mean.shape), self.log_probs
        scored = scoring.read(call, name, labels, weight, shape, class_outcome(self.binary))
        if self.shift_labels:
            scored = scored.shifted(shape, self.tokens)
        elif self.tokens is not None and scored.targets.shape[:2] == self.tokens.shape:
            scored = scored.shifted_if(scored.equal_to(self.tokens), shape)
        if len(shape) > 1:
            logs = move_axis(logs, scoring.axis(shape), len(shape) - 1)
        return logs, scored
