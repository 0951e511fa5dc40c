"""The regressor."""

from collections.abc import Sequence
from typing import Any, ClassVar, Literal, cast

import numpy as np
from sklearn.base import RegressorMixin
from sklearn.utils import Tags, check_random_state

from bnn_adapters.sklearn.base import BayesianEstimator, Fitted, Rows
from bnn_adapters.sklearn.features import Features
from bnncore.backend import get_backend
from bnncore.backend.inputs import accept, check_number, check_option
from bnncore.backend.memory import chunks
from bnncore.backend.transfer import to_backend
from bnncore.errors import InvalidValueError
from bnncore.pbp.trainer import ProbabilisticBackpropagation
from bnncore.storage.conversion import convert
from bnncore.tables.ensemble.fitted import Ensemble
from bnncore.tables.ensemble.support import (
    AMOUNTS,
    CONSTANT_NOISE,
    COUNTS,
    NAMES,
    Bounds,
    link_for,
    suitable,
    without_chance_bounds,
)
from bnncore.tables.model import FittedState
from bnncore.tables.regressor.estimator import LaplaceRegressor
from bnncore.typing import Device, HostArray

_METHODS = "auto", "sampling", "laplace", "pbp"


class BayesianRegressor(RegressorMixin, BayesianEstimator):  # type: ignore[misc]
    """A Bayesian neural network that predicts a distribution for each row of a table.

    Parameters
    ----------
    method
        ``"sampling"``, ``"laplace"`` or ``"pbp"``. ``"auto"`` samples, unless that would take over
        about three minutes; it then takes ``"laplace"``.
    likelihood
        ``"auto"`` takes the one that suits the targets: ``"heteroscedastic"`` for real values,
        ``"gamma"`` for skewed amounts, ``"two_part"`` for zeros beside amounts,
        ``"negative_binomial"`` for counts, or ``"bounded"``. There are also ``"student_t"`` for
        outliers, ``"poisson"``, and ``"regression"`` for constant Gaussian noise, which ``"auto"``
        is if ``"laplace"`` or ``"pbp"`` is asked for.
    bounds
        The least and the largest value that a target can take. None in the pair is no bound.
    exposure
        For counts: the name or the number of a column of ``X`` to which their mean is proportional.
    hidden_layer_sizes
        The widths of the hidden layers. The default is three of 24, or one of 50 where constant
        noise is fitted without sampling.
    n_chains, n_steps
        The number of chains or members, and the steps (for ``"pbp"``, passes) that each takes. By
        default they follow from the table's size.
    n_draws
        About how many networks are kept.
    resolution
        The spacing of the values that a target can take, which bounds the noise from below. By
        default it is found from the targets.
    weighting
        Whether ``sample_weight`` is ``"relative"``, so that its scale does not matter, or
        ``"counts"`` of observations.
    backend, device
        Where to fit. The fitted estimator is always in NumPy.
    n_jobs
        The number of processes that run chains, as joblib counts them, and of threads that
        predict, which by default are one for each core. It changes no result.
    random_state
        A seed, for the same fit every time.
    verbose
        Whether to show progress bars on a terminal.

    Attributes
    ----------
    method_, likelihood_
        The method and the likelihood that were used.
    diagnostics_
        After sampling: each chain's ``step_size`` and share of ``rejected`` steps, and the
        ``r_hat`` and ``effective_sample_size`` of the outputs at some training rows. Else None.

    Examples
    --------
    >>> x = np.linspace(-2, 2, 40)[:, None]
    >>> model = BayesianRegressor(random_state=0).fit(x, x[:, 0] ** 2)
    >>> model.predict([[-1.0], [1.0]]).round().tolist()
    [1.0, 1.0]
    """

    _kind: ClassVar[str] = "regressor"

    def __init__(
        self,
        *,
        method: Literal["auto", "sampling", "laplace", "pbp"] = "auto",
        likelihood: str = "auto",
        bounds: Bounds | None = None,
        exposure: str | int | None = None,
        hidden_layer_sizes: Sequence[int] | int | None = None,
        n_chains: int | None = None,
        n_steps: int | None = None,
        n_draws: int = 200,
        resolution: float | None = None,
        weighting: Literal["relative", "counts"] = "relative",
        backend: str = "numpy",
        device: Device = None,
        n_jobs: int | None = None,
        random_state: int | np.random.RandomState | None = None,
        verbose: bool = True,
    ) -> None:
        self.method, self.likelihood, self.resolution = method, likelihood, resolution
        self.bounds, self.exposure, self.hidden_layer_sizes = bounds, exposure, hidden_layer_sizes
        self.n_chains, self.n_steps, self.n_draws = n_chains, n_steps, n_draws
        self.backend, self.device, self.n_jobs = backend, device, n_jobs
        self.weighting, self.random_state, self.verbose = weighting, random_state, verbose

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        tags.target_tags.positive_only = self.likelihood in (*COUNTS, *AMOUNTS)
        return tags

    def _read_targets(self, y: HostArray) -> tuple[HostArray, None]:
        call, (values,) = accept(y=y, like=np.zeros(()))
        return call.finite("y", values), None

    def _exposure_column(self, names: Sequence[object]) -> int | None:
        if self.exposure is None:
            return None
        readings = {k for k, name in enumerate(names) if self.exposure in (name, k)}
        if len(readings) > 1:
            raise InvalidValueError(
                f"exposure={self.exposure} is the label of one column of X, and the number of "
                "another. Name the columns with text."
            )
        if not readings:
            raise InvalidValueError(f"exposure must name a column of X, not {self.exposure!r:.60}.")
        return readings.pop()

    def _likelihood(self, y: HostArray, weight: HostArray) -> str:
        """The likelihood's name. Settings that only some likelihoods take must agree with it."""
        name = check_option("likelihood", self.likelihood, ("auto", *NAMES))
        if self.bounds is not None and np.array(self.bounds, dtype=object).shape != (2,):
            raise InvalidValueError(f"bounds must be a pair (low, high), not {self.bounds!r}.")
        for setting, takers in ("bounds", ("bounded",)), ("exposure", COUNTS):
            if getattr(self, setting) is not None:
                name = takers[-1] if name == "auto" else name
                if name not in takers:
                    raise InvalidValueError(f'{setting} is for {takers}, not for "{name}".')
        if name != "auto":
            return name
        return CONSTANT_NOISE if self.method in ("laplace", "pbp") else suitable(y, weight)

    def _fit_model(
        self, rows: Rows, y: HostArray, weight: HostArray, classes: int, seed: int
    ) -> Fitted:
        method, name = check_option("method", self.method, _METHODS), self._likelihood(y, weight)
        if method in ("laplace", "pbp") and name == CONSTANT_NOISE:
            features = Features.of(rows.x, ranks=False)
            model = self._fit_constant_noise(features.transform(rows.x), y, weight, seed)
            return Fitted(method, name, features, model)
        if method == "pbp":
            raise InvalidValueError(
                f'method="pbp" has only constant Gaussian noise. For likelihood="{name}", use '
                '"sampling" or "laplace".'
            )
        step = self.resolution
        step = None if step is None else step and check_number("resolution", step, above=0)
        link = link_for(name, y, weight, step, self.bounds, rows.exposure)
        fitted = self._fit_ensemble(rows, y, weight, name, link, seed)
        if name == "bounded" and self.likelihood == "auto" and self.bounds is None:
            x = fitted.features.transform(rows.x)
            ensemble = without_chance_bounds(cast("Ensemble", fitted.model), x, y, weight)
            return fitted._replace(likelihood=ensemble.head.likelihood.name, model=ensemble)
        return fitted

    def _fit_constant_noise(
        self, x: HostArray, y: HostArray, weight: HostArray, seed: int
    ) -> FittedState:
        """The core's own estimators, which take a weight only as a repeated row."""
        if (weight != weight.round()).any():
            raise InvalidValueError(
                f'With constant noise, method="{self.method}" takes only whole numbers as '
                'sample_weight, with weighting="counts". Use "sampling", or "laplace" with '
                'likelihood="heteroscedastic".'
            )
        ops, hidden, counts = get_backend(self.backend), self._hidden((50,)), self._counts()
        rows = np.repeat(np.arange(len(y)), weight.astype(int))
        device = ops.find_device(self.device)
        data = [ops.from_host(own[rows], ops.default_float(), device) for own in (x, y)]
        model: LaplaceRegressor | ProbabilisticBackpropagation
        if self.method == "pbp":
            model = ProbabilisticBackpropagation((x.shape[1], *hidden, 1), seed=seed)
            model.fit(data[0], data[1], counts[1] or 40, progress=self.verbose)
        else:
            model = LaplaceRegressor(
                hidden, members=counts[0] or 4, steps=counts[1] or 60, seed=seed
            )
            model.fit(data[0], data[1], progress=self.verbose)
        return convert(to_backend(model.state, "numpy"), dtype="float64")

    def _mean(self, rows: Rows) -> HostArray:
        if isinstance(model := self.state.model, Ensemble):
            return model.head.means(self._outputs(rows)).mean(axis=0)
        return self._predict(rows).mean

    def predict(self, X: Any, return_std: bool = False) -> Any:
        """Predict the mean of each row's target.

        Parameters
        ----------
        X
            ``(n, columns)``, with the columns of the fit.
        return_std
            Whether to give the standard deviation of a new observation too, with the noise.

        Returns
        -------
        The means ``(n,)``, or a pair of those and the deviations.
        """
        if not return_std:
            return self._in_runs(X, self._mean)
        both = self._read(X, lambda own: np.column_stack([own.mean, own.total_variance]))
        return both[:, 0], np.sqrt(both[:, 1])

    def predict_interval(self, X: Any, level: float = 0.95) -> tuple[HostArray, HostArray]:
        """Predict central intervals for new observations.

        Parameters
        ----------
        X
            ``(n, columns)``.
        level
            The probability inside each interval.

        Returns
        -------
        The lower and the upper ends, each ``(n,)``.
        """
        lower, upper = self._read(X, lambda own: np.column_stack(own.interval(level))).T
        return lower, upper

    def predict_quantiles(self, X: Any, quantiles: float | Sequence[float]) -> HostArray:
        """Predict quantiles of new observations.

        Parameters
        ----------
        X
            ``(n, columns)``.
        quantiles
            A probability between 0 and 1, or several.

        Returns
        -------
        ``(n,)``, or ``(n, len(quantiles))``.
        """
        chances = np.ravel(quantiles).tolist()
        found = self._read(X, lambda own: np.column_stack([own.quantile(q) for q in chances]))
        return found if np.ndim(quantiles) else found[:, 0]

    def predict_uncertainty(self, X: Any) -> tuple[HostArray, HostArray]:
        """Split each row's predictive variance by its source.

        Parameters
        ----------
        X
            ``(n, columns)``.

        Returns
        -------
        The model's share, which more rows would reduce, and the data's own noise. Each is ``(n,)``.
        """
        model, data = self._read(
            X, lambda own: np.column_stack(np.broadcast_arrays(own.variance, own.noise_variance))
        ).T
        return model, data

    def sample_y(
        self, X: Any, n_samples: int = 1, random_state: int | np.random.RandomState | None = 0
    ) -> HostArray:
        """Draw new observations, with the noise, and for each row by itself.

        Parameters
        ----------
        X
            ``(n, columns)``.
        n_samples, random_state
            The number of draws for each row, and their seed.

        Returns
        -------
        ``(n, n_samples)``.
        """
        rng, rows = (
            np.random.default_rng(check_random_state(random_state).randint(2**31)),
            self._rows(X),
        )
        parts = (self._predict(rows.take(some)) for some in chunks(len(rows.x), 1, 1024))
        return np.concatenate([own.sample_targets(n_samples, rng=rng).T for own in parts])
