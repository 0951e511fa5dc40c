"""The classifier."""

from collections.abc import Sequence
from typing import Any, ClassVar, Literal, cast

import numpy as np
from sklearn.base import ClassifierMixin
from sklearn.utils.multiclass import check_classification_targets

from bnn_adapters.sklearn.base import BayesianEstimator, Fitted, Rows
from bnncore.backend.inputs import check_option
from bnncore.errors import InvalidValueError
from bnncore.maths.special import log_softmax
from bnncore.predictions.base import Prediction, tail_chance
from bnncore.predictions.classes import ClassPrediction
from bnncore.tables.ensemble.link import Link
from bnncore.typing import Device, HostArray


class BayesianClassifier(ClassifierMixin, BayesianEstimator):  # type: ignore[misc]
    """A Bayesian neural network that predicts the probabilities of classes from a table.

    Parameters
    ----------
    method
        ``"sampling"`` or ``"laplace"``. ``"auto"`` samples, unless that would take over about
        three minutes.
    hidden_layer_sizes, n_chains, n_steps, n_draws, weighting
        As for `BayesianRegressor`.
    backend, device, n_jobs, random_state, verbose
        The same.

    Attributes
    ----------
    classes_
        The labels, in the order of the probabilities.
    method_, diagnostics_
        As for `BayesianRegressor`.

    Examples
    --------
    >>> x = np.linspace(-2, 2, 40)[:, None]
    >>> model = BayesianClassifier(random_state=0).fit(x, np.where(x[:, 0] > 0, "up", "down"))
    >>> model.predict([[-1.0], [1.0]]).tolist()
    ['down', 'up']
    """

    _kind: ClassVar[str] = "classifier"

    def __init__(
        self,
        *,
        method: Literal["auto", "sampling", "laplace"] = "auto",
        hidden_layer_sizes: Sequence[int] | int | None = None,
        n_chains: int | None = None,
        n_steps: int | None = None,
        n_draws: int = 400,
        weighting: Literal["relative", "counts"] = "relative",
        backend: str = "numpy",
        device: Device = None,
        n_jobs: int | None = None,
        random_state: int | np.random.RandomState | None = None,
        verbose: bool = True,
    ) -> None:
        self.method, self.hidden_layer_sizes = method, hidden_layer_sizes
        self.n_chains, self.n_steps, self.n_draws = n_chains, n_steps, n_draws
        self.backend, self.device, self.n_jobs = backend, device, n_jobs
        self.weighting, self.random_state, self.verbose = weighting, random_state, verbose

    def _read_targets(self, y: HostArray) -> tuple[HostArray, HostArray]:
        check_classification_targets(y)
        classes, numbers = np.unique(y, return_inverse=True)
        if len(classes) < 2:
            raise InvalidValueError(f"y has only one class, {classes.tolist()[0]!r}.")
        return numbers.astype(float), classes

    def _fit_model(
        self, rows: Rows, y: HostArray, weight: HostArray, classes: int, seed: int
    ) -> Fitted:
        check_option("method", self.method, ("auto", "sampling", "laplace"))
        return self._fit_ensemble(rows, y, weight, "classification", Link.of_classes(classes), seed)

    def predict_log_proba(self, X: Any) -> HostArray:
        """Predict the logarithms of `predict_proba`, which keep their digits near 0.

        Parameters
        ----------
        X
            ``(n, columns)``, with the columns of the fit.

        Returns
        -------
        ``(n, classes)``.
        """
        return self._read(X, lambda own: own.log_probs)

    def predict_proba(self, X: Any) -> HostArray:
        """Predict the probability of each class, averaged over the posterior.

        Parameters
        ----------
        X
            ``(n, columns)``.

        Returns
        -------
        ``(n, classes)``, in the order of ``classes_``.
        """
        return np.exp(self.predict_log_proba(X))

    def predict(self, X: Any) -> HostArray:
        """Predict the likeliest class.

        Parameters
        ----------
        X
            ``(n, columns)``.

        Returns
        -------
        Labels, ``(n,)``.
        """
        best = self.predict_log_proba(X).argmax(axis=1)
        return self.classes_[best]

    def predict_uncertainty(self, X: Any) -> tuple[HostArray, HostArray]:
        """Split each row's predictive entropy by its source.

        Parameters
        ----------
        X
            ``(n, columns)``.

        Returns
        -------
        The model's share, which is the mutual information of the label and the weights, and the
        data's. Each is ``(n,)``, in nats.
        """

        def shares(own: Prediction) -> HostArray:
            data: HostArray = cast("ClassPrediction", own).data_entropy
            return np.column_stack([np.maximum(own.entropy - data, 0), data])  # 0 but for rounding

        model, data = self._read(X, shares).T
        return model, data

    def sample_proba(self, X: Any) -> HostArray:
        """Give the probabilities under each network that was drawn.

        Parameters
        ----------
        X
            ``(n, columns)``.

        Returns
        -------
        ``(draws, n, classes)``. Their mean is `predict_proba`.
        """
        return np.exp(log_softmax(self._outputs(self._rows(X))))

    def predict_quantiles(self, X: Any, quantiles: float | Sequence[float]) -> HostArray:
        """Predict quantiles of each class's probability, over the posterior.

        Parameters
        ----------
        X
            ``(n, columns)``.
        quantiles
            A probability between 0 and 1, or several.

        Returns
        -------
        ``(n, classes)``, or ``(n, classes, len(quantiles))``.
        """
        found = np.quantile(self.sample_proba(X), quantiles, axis=0)
        return np.moveaxis(found, 0, -1) if np.ndim(quantiles) else found

    def predict_interval(self, X: Any, level: float = 0.95) -> tuple[HostArray, HostArray]:
        """Predict central credible intervals for each class's probability.

        Parameters
        ----------
        X
            ``(n, columns)``.
        level
            The posterior's probability inside each interval.

        Returns
        -------
        The lower and the upper ends, each ``(n, classes)``.
        """
        ends = self.predict_quantiles(X, [tail_chance(level), 1 - tail_chance(level)])
        return ends[..., 0], ends[..., 1]
