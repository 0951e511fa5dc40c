"""What the two estimators share: their settings, the way of a fit, and their saved state."""

import json
from abc import abstractmethod
from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from typing import Any, ClassVar, NamedTuple, Self, cast

import joblib
import numpy as np
from sklearn.base import BaseEstimator
from sklearn.utils import (
    Tags,
    _safe_indexing,
    check_array,
    check_consistent_length,
    check_random_state,
)
from sklearn.utils.validation import check_is_fitted, column_or_1d, validate_data

from bnn_adapters.sklearn.columns import Columns
from bnn_adapters.sklearn.features import FILLS, Features, distinct_rows
from bnncore.backend import get_backend
from bnncore.backend.inputs import accept, check_integer, check_option, same_shape
from bnncore.backend.memory import chunks
from bnncore.backend.records import record
from bnncore.backend.transfer import to_backend
from bnncore.errors import InvalidValueError
from bnncore.predictions.base import Prediction
from bnncore.predictions.mixture import MixturePrediction
from bnncore.sampler.chains import Chains
from bnncore.tables.ensemble.chains import Plan, sample_ensemble
from bnncore.tables.ensemble.fitted import Diagnostics, Ensemble, Problem
from bnncore.tables.ensemble.laplace import laplace_ensemble
from bnncore.tables.ensemble.link import Link
from bnncore.tables.model import FittedState, TableModel
from bnncore.tables.regressor.estimator import LaplaceRegressor
from bnncore.tables.scaling import Scaling
from bnncore.typing import Device, HostArray

_MOST_SAMPLED = 5e7  # rows times weights: beyond it, sampling takes over three minutes
_CATEGORICAL = ("categor", "enum")


@record(
    static=("features_in", "labels", "likelihood", "exposure"),
    tag="bnn_adapters.sklearn.EstimatorState",
)
class EstimatorState(FittedState):
    """Everything that a fitted estimator holds. `settings` is its parameters as JSON."""

    kind: str
    settings: str
    method: str
    features_in: tuple[str, ...] | None
    labels: tuple[str, tuple[object, ...]] | None  # the dtype of the classes, and their values
    columns: Columns
    features: Features
    model: Ensemble | FittedState
    likelihood: str | None = None
    exposure: int | None = None  # the number of its column

    @property
    def scaling(self) -> Scaling:  # type: ignore[override]
        return self.model.scaling

    def estimator(self) -> "BayesianEstimator":
        settings = json.loads(self.settings).items()
        own = {name: tuple(x) if isinstance(x, list) else x for name, x in settings}
        return BayesianEstimator._kinds[self.kind](**own)._adopt(to_backend(self, "numpy"))


class Rows(NamedTuple):
    """Rows as numbers: the inputs `x`, with NaN for gaps, and any `exposure`."""

    x: HostArray
    exposure: HostArray | None

    @classmethod
    def of(cls, columns: Columns, table: Sequence[HostArray], exposure: int | None) -> "Rows":
        parts = columns.read(table)
        if exposure is None:
            return cls(np.concatenate(parts, axis=1), None)
        own = parts[exposure]
        if columns.categories[exposure] is not None or not (own > 0).all():
            name = columns.names[exposure]
            raise InvalidValueError(
                f"The exposure, column {name} of X, must be above 0 in all rows."
            )
        parts[exposure] = np.zeros_like(own)
        return cls(np.concatenate(parts, axis=1), own[:, 0])

    def take(self, index: slice) -> "Rows":
        return Rows(self.x[index], None if self.exposure is None else self.exposure[index])


class Fitted(NamedTuple):
    """What a fit gives: the names of its `method` and its `likelihood`, and what it has learnt."""

    method: str
    likelihood: str
    features: Features
    model: Ensemble | FittedState


def _on_one_thread(run: Callable[[], Chains]) -> Chains:
    # The products are too small for BLAS's threads, which would only fight the other jobs.
    with get_backend("numpy").one_thread():
        return run()


def _as_json(value: object) -> object:
    """A NumPy number as a Python one, a device by its name, and a generator as no seed."""
    if isinstance(value, np.random.RandomState):
        return None
    return value.tolist() if isinstance(value, np.ndarray | np.generic) else str(value)


class BayesianEstimator(TableModel[EstimatorState], BaseEstimator):  # type: ignore[misc]
    """The base of `BayesianRegressor` and `BayesianClassifier`, which document the settings."""

    _kinds: ClassVar[dict[str, type["BayesianEstimator"]]] = {}
    _kind: ClassVar[str]

    method: str
    hidden_layer_sizes: Sequence[int] | int | None
    n_chains: int | None
    n_steps: int | None
    n_draws: int
    backend: str
    device: Device
    n_jobs: int | None
    random_state: int | np.random.RandomState | None
    verbose: bool
    weighting: str

    def __init_subclass__(cls, **more: object) -> None:
        super().__init_subclass__(**more)
        cls._kinds.setdefault(cls._kind, cls)

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        tags.input_tags.allow_nan = tags.input_tags.string = True
        return tags

    def __sklearn_is_fitted__(self) -> bool:
        return self._state is not None

    @abstractmethod
    def _read_targets(self, y: HostArray) -> tuple[HostArray, HostArray | None]:
        """The targets as float64, and the classes that they number, if any."""

    @abstractmethod
    def _fit_model(
        self, rows: Rows, y: HostArray, weight: HostArray, classes: int, seed: int
    ) -> Fitted:
        """Fit distinct rows."""

    def _exposure_column(self, names: Sequence[object]) -> int | None:
        return None

    def fit(self, X: Any, y: Any, sample_weight: Any = None) -> Self:
        """Fit from the beginning. If it fails, an earlier fit stays as it was.

        Parameters
        ----------
        X
            An array or a data frame, ``(n, columns)``. Columns may hold numbers, dates or
            categories, also as text. Values may be missing.
        y
            The targets, ``(n,)``.
        sample_weight
            ``(n,)``: the rows' weights, in the sense of ``weighting``.

        Returns
        -------
        This estimator.
        """
        reader = BaseEstimator()  # scikit-learn's checks write to the estimator that they are given
        table = _table(reader, X, reset=True)
        if y is None:
            name = type(self).__name__
            raise InvalidValueError(f"{name} requires y to be passed, but the target y is None.")
        y = column_or_1d(check_array(y, ensure_2d=False, dtype=None, input_name="y"), warn=True)
        check_consistent_length(table[0], y)
        weight, (y, classes) = _weights(sample_weight, len(y)), self._read_targets(y)
        table, y, weight = [own[weight > 0] for own in table], y[weight > 0], weight[weight > 0]
        if check_option("weighting", self.weighting, ("relative", "counts")) == "relative":
            weight = weight / weight.max()
            weight *= weight.sum() / (weight @ weight)  # their sum is Kish's effective sample size
        given = getattr(reader, "feature_names_in_", None)
        names = list(_labels(X) or range(len(table)) if given is None else given)
        dtypes = X.dtypes if hasattr(X, "dtypes") else [None] * len(names)
        declared = [str(dtype).lower().startswith(_CATEGORICAL) for dtype in dtypes]
        columns = Columns.of(table, weight, list(map(repr, names)), declared)
        exposure = self._exposure_column(names)
        rows = Rows.of(columns, table, exposure)
        both = rows.x if rows.exposure is None else np.column_stack([rows.x, rows.exposure])
        both, y, weight = distinct_rows(both, y, weight)
        rows = Rows(both, None) if rows.exposure is None else Rows(both[:, :-1], both[:, -1])
        seed = int(check_random_state(self.random_state).randint(2**31))
        own = self._fit_model(rows, y, weight, 0 if classes is None else len(classes), seed)
        known = BayesianEstimator._kinds[self._kind]._get_param_names()
        settings = json.dumps({name: getattr(self, name) for name in known}, default=_as_json)
        labels = None if classes is None else (classes.dtype.str, tuple(classes.tolist()))
        features_in = None if given is None else tuple(given)
        parts = own.method, features_in, labels, columns, own.features, own.model
        return self._adopt(EstimatorState(self._kind, settings, *parts, own.likelihood, exposure))

    def _adopt(self, state: EstimatorState) -> Self:
        self._state, self.method_ = state, state.method
        self.likelihood_ = state.likelihood
        self.n_features_in_ = len(state.columns.names)
        self.diagnostics_: Diagnostics | None = getattr(state.model, "diagnostics", None)
        if state.features_in is not None:
            self.feature_names_in_ = np.asarray(state.features_in, dtype=object)
        elif hasattr(self, "feature_names_in_"):
            del self.feature_names_in_
        if state.labels is not None:
            self.classes_ = np.asarray(state.labels[1], dtype=state.labels[0])
        return self

    def _hidden(self, default: tuple[int, ...]) -> tuple[int, ...]:
        given = default if self.hidden_layer_sizes is None else self.hidden_layer_sizes
        sizes = np.atleast_1d(given).tolist() or [given]
        return tuple(check_integer("Each of hidden_layer_sizes", size) for size in sizes)

    def _counts(self) -> tuple[int | None, int | None]:
        """The chains and the steps."""
        chains, steps = (
            None if (value := getattr(self, name)) is None else check_integer(name, value)
            for name in ("n_chains", "n_steps")
        )
        return chains, steps

    def _fit_ensemble(
        self, rows: Rows, y: HostArray, weight: HostArray, name: str, link: Link, seed: int
    ) -> Fitted:
        (chains, steps), hidden = self._counts(), self._hidden((24, 24, 24))
        draws, features = check_integer("n_draws", self.n_draws, 2), Features.of(rows.x, ranks=True)
        targets = link.standardised(y)[1].reshape(len(y), -1)
        features = features.with_contrasts(rows.x, targets, weight)
        where, x = (self.backend, self.device), features.transform(rows.x)
        problem = Problem.of(x, y, weight, link, hidden, *where, rows.exposure)
        if self.method == "laplace" or (self.method == "auto" and problem.work > _MOST_SAMPLED):
            with get_backend("numpy").one_thread():
                model = laplace_ensemble(problem, chains, steps, draws, seed, self.verbose)
            return Fitted("laplace", name, features, model)

        def spread(runs: Sequence[Callable[[], Chains]]) -> Iterable[Chains]:
            jobs = joblib.Parallel(self.n_jobs if len(runs) > 1 else 1, return_as="generator")
            return cast("Iterable[Chains]", jobs(map(joblib.delayed(_on_one_thread), runs)))

        plan = Plan.of(problem, chains, steps, draws)
        model = sample_ensemble(problem, plan, seed, spread, self.verbose)
        return Fitted("sampling", name, features, model)

    def _rows(self, X: Any) -> Rows:
        check_is_fitted(self)
        columns = self.state.columns
        table = _table(self, X, reset=False, by_column=columns.dates is not None)
        # scikit-learn compares only labels that are text, and format 2 kept no others.
        found = tuple(map(repr, _labels(X)))
        if columns.dates and found != columns.names and sorted(found) == sorted(columns.names):
            raise InvalidValueError(
                f"X has its columns in the order {', '.join(found)}, but the fit had "
                f"{', '.join(columns.names)}. Reorder them, or pass an array to go by position."
            )
        return Rows.of(columns, table, self.state.exposure)

    def _fills(self, x: HostArray) -> HostArray:
        return self.state.features.fills(x, self.state.columns.indicator_spans())

    def _outputs(self, rows: Rows) -> HostArray:
        """The likelihood's outputs ``(draws, n, c)``. Each draw fills a new gap in its own way."""
        features, model = self.state.features, cast("Ensemble", self.state.model)
        outputs: HostArray = model.outputs(features.transform(rows.x))
        if (lacking := features.new_gaps(rows.x).any(axis=1)).any():
            for k, inputs in enumerate(self._fills(rows.x[lacking])):
                outputs[k::FILLS, lacking] = model.outputs(inputs)[k::FILLS]
        return model.head.restored(
            outputs, None if rows.exposure is None else np.log(rows.exposure)
        )

    def _predict(self, rows: Rows) -> Prediction:
        features, model, labels = self.state.features, self.state.model, self.state.labels
        if isinstance(model, Ensemble):
            own = model.head.mixture(self._outputs(rows))
            return own if labels is None else replace(own, classes=labels[1])  # type: ignore[call-arg]
        predict = cast("LaplaceRegressor", model.estimator()).predict  # or PBP, which is alike
        if not features.new_gaps(rows.x).any():
            return predict(features.transform(rows.x))
        parts = [predict(inputs) for inputs in self._fills(rows.x)]
        means, totals = map(np.concatenate, zip(*(own._members() for own in parts), strict=True))
        noise = np.broadcast_to(parts[0].noise_variance, means.shape)
        return MixturePrediction.of(means, totals - noise, noise)

    def _in_runs(self, X: Any, read: Callable[[Rows], HostArray]) -> HostArray:
        """What `read` gives for all rows. It gets few at a time, on a thread for each core."""
        rows = self._rows(X)
        runs = [rows.take(some) for some in chunks(len(rows.x), 1, 1024)]
        jobs = joblib.Parallel((self.n_jobs or -1) if len(runs) > 1 else 1, require="sharedmem")
        with get_backend("numpy").one_thread():
            return np.concatenate(jobs(map(joblib.delayed(read), runs)))

    def _read(self, X: Any, read: Callable[[Prediction], HostArray]) -> HostArray:
        """What `read` takes from the predictions of all rows."""
        return self._in_runs(X, lambda rows: read(self._predict(rows)))

    def predict_distribution(self, X: Any) -> Prediction:
        """Compute the whole predictive distribution of each row.

        Parameters
        ----------
        X
            ``(n, columns)``, with the columns of the fit.

        Returns
        -------
        A `~bnncore.Prediction` of NumPy arrays, which `bnncore.metrics` takes. For a regressor, its
        ``mean`` is the target's, its ``variance`` is the model's share and its ``noise_variance``
        the data's. For a classifier, it and the metrics take the labels of ``classes_``.
        """
        return self._predict(self._rows(X))


def _labels(X: Any) -> list[object]:
    """The labels of a data frame's columns, of whatever type."""
    return list(X.columns) if hasattr(X, "dtypes") else []


def _table(
    estimator: BaseEstimator, X: Any, reset: bool, by_column: bool = True
) -> list[HostArray]:
    """The columns of `X`, after scikit-learn's checks of its shape and column names.

    A frame's columns keep their own dtypes. Format 2 read them in one, and not `by_column`.
    """
    if by_column and hasattr(X, "dtypes") and len(X.shape) == 2 and all(X.shape):
        columns = [np.asarray(_safe_indexing(X, k, axis=1)) for k in range(X.shape[1])]
    else:
        plain = np.asarray(X) if isinstance(X, list | tuple) or hasattr(X, "columns") else X
        if plain is not X and plain.dtype.kind in "US":  # a list's numbers would turn into text
            plain = np.asarray(X, dtype=object)
        columns = list(check_array(plain, dtype=None, ensure_all_finite=False, input_name="X").T)
    validate_data(estimator, X, reset=reset, skip_check_array=True)
    return columns


def _weights(given: Any, rows: int) -> HostArray:
    if given is None:
        return np.ones(rows)
    call, (weight,) = accept(sample_weight=np.asarray(given), like=np.zeros(()))
    weight = np.full(rows, weight) if weight.ndim == 0 else weight
    weight = same_shape(call.xp, "sample_weight", weight, "the rows", (rows,))
    if not call.non_negative("sample_weight", weight).any():
        raise InvalidValueError("sample_weight is zero for all rows, which leaves nothing to fit.")
    return weight
