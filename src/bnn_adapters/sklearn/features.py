"""A network's inputs: the values with their gaps filled, flags for the gaps, and the ranks."""

import functools
from collections.abc import Sequence
from dataclasses import replace
from typing import Self

import numpy as np
from sklearn.compose import ColumnTransformer
from sklearn.impute import SimpleImputer
from sklearn.linear_model import RidgeCV
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import QuantileTransformer, StandardScaler

from bnncore.backend.records import record
from bnncore.errors import InvalidValueError
from bnncore.typing import HostArray

_QUANTILES = 101
_FAINT, _USUAL = 0.01, 3.0  # a component's variance in units of a column's, and its deviations
_GAIN = 0.1  # the least share of a linear fit's leave-one-out error that those must remove
_RIDGES, _MOST_ROWS = np.logspace(-9, 2, 23), 5000
FILLS = 16  # how many values stand in for a gap that the fit never saw


def distinct_rows(x: HostArray, y: HostArray, weight: HostArray) -> tuple[HostArray, ...]:
    """Sort the rows and merge equal ones, so that their order is lost and a repeat is a weight."""
    table = np.column_stack([np.where(np.isnan(x), np.inf, x), y])  # NaN would equal nothing
    _, first, inverse = np.unique(table, axis=0, return_index=True, return_inverse=True)
    return x[first], y[first], np.bincount(inverse.ravel(), weight)


@record(static=("ranked", "gaps"), quantiles="q d", tag="bnn_adapters.sklearn.features.Features")
class Features:
    """The `quantiles` of each column, and the numbers of the columns that are ranked or had gaps.

    A column's ranks let the network resolve a skewed column where its values are dense, while the
    values themselves let it extrapolate. scikit-learn's transformers are fitted to the quantiles,
    so that they can be rebuilt from a file that holds no pickle.

    Beyond its `limits` ``(2, d)``, a column's values grow only as a logarithm, and a constant one
    stays constant. Format 2 has no limits, and fills every gap with the median.

    The `contrasts` ``(d + 1, k)`` give further inputs from the values and a constant.
    """

    quantiles: HostArray
    ranked: tuple[int, ...]
    gaps: tuple[int, ...]
    limits: HostArray | None = None
    contrasts: HostArray | None = None

    @classmethod
    def of(cls, x: HostArray, ranks: bool) -> Self:
        """Describe a matrix that may hold NaN."""
        columns = [column[~np.isnan(column)] for column in x.T]
        levels = np.linspace(0, 1, _QUANTILES)
        filled = [own if len(own) else np.zeros(1) for own in columns]
        quantiles = np.column_stack([np.quantile(own, levels) for own in filled])
        varies = np.array([_varies(own) for own in filled])
        ranked = [k for k in np.flatnonzero(varies & ranks) if len(np.unique(filled[k])) > 2]
        gaps = [k for k, own in enumerate(columns) if 0 < len(own) < len(x)]
        inner, whole = quantiles[[2, -3]], quantiles[[0, -1]]
        limits = np.where(varies, np.where(inner[0] < inner[1], inner, whole), quantiles[50])
        return cls(quantiles, tuple(map(int, ranked)), tuple(gaps), limits)

    def with_contrasts(self, x: HostArray, y: HostArray, weight: HostArray) -> Self:
        """Add the faint principal components on which the targets `y` ``(n, c)`` depend.

        In spectra, the signal lies in small differences between columns. A network could only
        reach it with weights that are far beyond its prior.
        """
        rows = slice(None, None, -(-len(x) // _MOST_ROWS))
        values, y, weight = self.transform(x[rows])[:, : x.shape[1]], y[rows], weight[rows]
        if len(values) < 3 or not np.ptp(y):
            return self
        scaler = StandardScaler().fit(values, sample_weight=weight)
        z, y = scaler.transform(values), (y - y.mean(axis=0)) / np.ptp(y)
        ridge, coarse = (
            RidgeCV(weight.sum() * own).fit(z, y, weight)
            for own in (_RIDGES, _RIDGES[_RIDGES > _FAINT / 2])
        )
        _, sizes, axes = np.linalg.svd(z * np.sqrt(weight / weight.sum())[:, None], False)
        is_kept = (sizes**2 < _FAINT) & (sizes**2 * weight.sum() > ridge.alpha_)
        if not is_kept.any() or ridge.best_score_ / coarse.best_score_ > 1 - _GAIN:
            return self
        slopes = axes[is_kept].T / sizes[is_kept] / scaler.scale_[:, None]
        return replace(self, contrasts=np.vstack([slopes, -scaler.mean_ @ slopes]))

    def rounded_from(self, original: Self) -> Self:
        """Refuse to be narrowed if that moves a column's values, as it does timestamps."""
        moved = np.abs(self.quantiles - original.quantiles).max(axis=0)
        spread = np.ptp(original.quantiles if original.limits is None else original.limits, axis=0)
        if ((spread > 0) & (moved > 1e-3 * spread)).any():
            raise InvalidValueError(
                "A column of X varies by too little beside its size for float32, as timestamps do. "
                "Keep float64."
            )
        return self

    @functools.cached_property
    def _transformer(self) -> ColumnTransformer:
        fill = SimpleImputer(strategy="median")
        ranks = make_pipeline(fill, QuantileTransformer(n_quantiles=_QUANTILES))
        parts = [
            ("values", fill, list(range(self.quantiles.shape[1]))),
            ("ranks", ranks, list(self.ranked)),
        ]
        return ColumnTransformer(parts).set_output(transform="default").fit(self.quantiles)

    def transform(self, x: HostArray) -> HostArray:
        """The inputs for the rows `x`."""
        inputs = np.column_stack([self._transformer.transform(x), np.isnan(x[:, list(self.gaps)])])
        values = inputs[:, : x.shape[1]]
        if self.limits is not None:
            values[:] = _slowed(values, *self.limits)
        if self.contrasts is None:
            return inputs
        contrasts = values @ self.contrasts[:-1] + self.contrasts[-1]
        return np.column_stack([inputs, _slowed(contrasts, -_USUAL, _USUAL)])

    def new_gaps(self, x: HostArray) -> HostArray:
        """Where `x` lacks a value that matters, in a column that had no gaps in the fit."""
        is_new = np.zeros(x.shape[1], bool) if self.limits is None else np.ptp(self.limits, 0) > 0
        is_new[list(self.gaps)] = False
        return np.isnan(x) & is_new

    def fills(self, x: HostArray, indicators: Sequence[slice]) -> HostArray:
        """`FILLS` times the inputs, whose new gaps are spread over their columns' quantiles.

        Each run of `indicators` is one column, and gets whole categories by their frequency.
        """
        levels = (np.arange(FILLS) + 0.5) / FILLS * (_QUANTILES - 1)
        order = np.random.default_rng(0).permuted(np.tile(levels.round(), (x.shape[1], 1)), axis=1)
        values = np.take_along_axis(self.quantiles, order.T.astype(int), axis=0)
        for span in indicators:
            shares = self.quantiles[:, span].sum(axis=0).cumsum()
            chosen = np.searchsorted(shares / shares[-1], order[span.start] / (_QUANTILES - 1))
            values[:, span] = np.eye(len(shares))[chosen]
        filled = np.where(self.new_gaps(x), values[:, None], x).reshape(-1, x.shape[1])
        return self.transform(filled).reshape(FILLS, len(x), -1)


def _slowed(values: HostArray, low: HostArray | float, high: HostArray | float) -> HostArray:
    """The `values`, which grow only as a logarithm beyond the limits."""
    inside, half = np.clip(values, low, high), (high - low) / 2
    return inside + half * np.arcsinh((values - inside) / np.where(half, half, np.inf))


def _varies(values: HostArray) -> bool:
    """Whether a column's values differ by more than rounding, which may have been float32's."""
    spread, size = np.ptp(values), np.abs(values).max()
    if (values == values.round()).all() or len(np.unique(values)) > 5:
        return bool(spread > 1e-14 * size)
    return bool(spread > 4 * np.finfo(np.float32).eps * size)
