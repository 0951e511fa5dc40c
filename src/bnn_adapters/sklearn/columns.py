"""Reading a table's columns as numbers: dates as days, and an indicator for each category."""

import numbers
import re
import unicodedata
from collections import Counter, defaultdict
from collections.abc import Collection, Sequence
from typing import NoReturn, Self

import numpy as np
import pandas as pd

from bnncore.backend.records import record
from bnncore.errors import InvalidValueError, warn
from bnncore.maths.layout import spans_of
from bnncore.typing import HostArray

_MOST_CATEGORIES, _FEW_CATEGORIES = 64, 8
_MISSING = ""
_GAPS = _MISSING, "?", "-", ".", "na", "n/a", "#n/a", "nan", "nat", "none", "null"
_NUMERAL = r"\W{0,3}\d[\d.,' ]*\D{0,3}"  # such as 1,234 or $5 or 12% or 3 kg
_DATE = r"\d+[-/.]\d+[-/.]\d+|\b\d{4}[-/]\d\d?$|\d{4}-?Q\d|[A-Za-z]{3}\W.*\d{4}|\d\W[A-Za-z]{3}\W\d"
_DURATION = r"-?\d+ days?\b.*|-?\d+:\d\d:\d\d(?:\.\d+)?"
_DAY_AND_MONTH = r"(?<![-/.:\d])(\d\d?)([-/.])(\d\d?)(?=\2\d\d)"
_YEAR_FIRST_TOO = r"(?<![-/.:\d])\d\d([-/.])(?:0?\d|1[0-2])\1(?:[0-2]\d|3[01])\b"  # as 21-03-25
_FAR_FUTURE = 25567  # the days to 2040, from which two digits more likely mean the century before
_USE_ISO = "Write them as 2020-03-31."
_DAY_FIRST, _MONTH_FIRST, _ANY_ORDER = "day", "month", ""


def _refuse(name: str, fault: str) -> NoReturn:
    raise InvalidValueError(f"The column {name} of X {fault}")


def _key(value: object) -> str:
    """A value as text. 1 and 1.0 are one, since a missing value makes integers floats."""
    if isinstance(value, numbers.Real) and float(value).is_integer():
        return str(int(value))  # type: ignore[call-overload]
    return _MISSING if pd.isna(value) is True else str(value)


def _keys(column: HostArray) -> tuple[HostArray, pd.Index]:
    """Each row's place among the column's distinct keys, and those keys."""
    places, keys = pd.factorize(np.array([_key(x) for x in column.tolist()], dtype=object))
    return places, pd.Index(keys, dtype=object)


def _trimmed(key: str) -> str:
    return re.sub(r"^(-?\d+)\.0*$", r"\1", " ".join(unicodedata.normalize("NFKC", key).split()))


def _typed(column: HostArray) -> HostArray:
    """The column in the dtype that its objects share, if they do."""
    return pd.Series(column).infer_objects().to_numpy() if column.dtype.kind == "O" else column


def _present(keys: pd.Index) -> pd.Index:
    return keys.str.strip()[~keys.str.strip().str.lower().isin(_GAPS)]


def _order(texts: pd.Index, name: str, known: str = _ANY_ORDER) -> str:
    """Whether dates such as 03/04/2020 start with their day or their month."""
    first, second = texts.str.extract(_DAY_AND_MONTH)[[0, 2]].dropna().astype(int).to_numpy().T
    shown = {_DAY_FIRST: (first > 12).any(), _MONTH_FIRST: (second > 12).any()}
    found = [order for order, is_shown in shown.items() if is_shown or order == known]
    if not known and len(texts) and all(re.search(_YEAR_FIRST_TOO, x) for x in texts):
        _refuse(name, f"has dates whose year may stand first or last. {_USE_ISO}")
    if len(found) > 1 or (not found and (first != second).any()):
        _refuse(name, f"has dates whose day and month cannot be told apart. {_USE_ISO}")
    return found[0] if found else _ANY_ORDER


def _dates(texts: pd.Index, order: str) -> HostArray:
    """Days since 1970, and NaN for text that is no date."""
    plain = (
        texts.str.replace(_DAY_AND_MONTH, r"\3\2\1", regex=True) if order == _DAY_FIRST else texts
    )
    plain = plain.where(texts.str.contains(_DATE))
    found = pd.to_datetime(plain, format="mixed", errors="coerce", utc=True)
    return _days(found.tz_localize(None).to_numpy())


def _days(times: HostArray) -> HostArray:
    spans = times - np.datetime64(0, "s") if times.dtype.kind == "M" else times
    return spans / np.timedelta64(1, "D")


def _amounts(texts: pd.Index) -> HostArray:
    """Numbers, durations in days, and NaN for other text."""
    spans = pd.to_timedelta(texts.where(texts.str.fullmatch(_DURATION)), errors="coerce")
    plain = pd.to_numeric(texts, errors="coerce").to_numpy(float)
    return np.where(spans.isna(), plain, _days(spans.to_numpy()))


def _numbers(column: HostArray, name: str, order: str | None) -> HostArray:
    """Numbers or, with an `order`, dates, in float64 and with NaN where a value is missing."""
    if column.dtype.kind in ("biufm" if order is None else "M"):
        values = _days(column) if column.dtype.kind in "Mm" else column.astype(float)
    else:
        places, keys = _keys(column.astype(str) if column.dtype.kind in "Mm" else column)
        texts = _present(keys)
        if order is None:
            found = _amounts(texts)
        else:
            found = _dates(texts, _order(texts, name, order))
            if len(far := texts[(found >= _FAR_FUTURE) & ~texts.str.contains(r"\d{4}")]):
                _refuse(name, f"has dates such as {far[0]!r:.60} with no century. {_USE_ISO}")
        if np.isnan(found).any():
            kind = "real numbers" if order is None else "dates"
            _refuse(name, f"must hold {kind}, but has {texts[np.isnan(found)][0]!r:.60}.")
        values = keys.str.strip().map(dict(zip(texts, found, strict=True))).to_numpy(float)[places]
    if np.isinf(values).any():
        _refuse(name, f"has infinity in row {np.isinf(values).argmax()}.")
    return values


def _spellings(keys: Collection[str], name: str, is_declared: bool) -> dict[str, str]:
    """The category of each key. Red and RED are one, but Aa and AA may well be two."""
    groups = defaultdict[str, set[str]](set)
    for key in map(_trimmed, keys):
        groups[key.casefold()].add(key)
    apart = set[str]()
    for folded, own in groups.items():
        usual = {folded, folded.upper(), folded.title(), folded.capitalize()}
        if len(own) > 1 and (len(folded) < 3 or not own <= usual):
            if not is_declared:
                fault = f"has {sorted(own)}, which may be one category or several. Spell them alike"
                _refuse(
                    name, f"{fault}, or give the column a categorical dtype to keep them apart."
                )
            apart |= own
    return {key: form if (form := _trimmed(key)) in apart else form.casefold() for key in keys}


def _frequent(column: HostArray, weight: HostArray, name: str, declared: bool) -> tuple[str, ...]:
    (places, keys), totals = _keys(column), Counter[str]()
    spellings = _spellings(keys, name, declared)
    for key, own in zip(keys, np.bincount(places, weight), strict=True):
        totals[spellings[key]] += own
    if len(totals) > _MOST_CATEGORIES:
        warn(
            f"The column {name} of X has {len(totals)} categories, and all but the "
            f"{_MOST_CATEGORIES} most frequent count as one. If it holds identifiers, drop it. "
            "Otherwise, try scikit-learn's TargetEncoder."
        )
    return tuple(sorted(sorted(totals, key=lambda key: (-totals[key], key))[:_MOST_CATEGORIES]))


def _kind(column: HostArray, name: str) -> tuple[bool, str | None]:
    """Whether a column holds categories, and the order of its dates if it holds those."""
    if column.dtype.kind not in "OUST":
        return False, _ANY_ORDER if column.dtype.kind == "M" else None
    texts = _present(_keys(column)[1])
    is_number = ~np.isnan(_amounts(texts))
    if is_number.all():
        return False, None
    is_date = texts.str.contains(_DATE) & ~np.isnan(_dates(texts, _ANY_ORDER))
    if is_date.all():
        return False, _order(texts, name)
    alike = is_number | is_date | texts.str.fullmatch(_NUMERAL)
    if alike.sum() > max((~alike).sum(), _FEW_CATEGORIES):
        odd = texts[~(is_date if is_date.sum() > is_number.sum() else is_number)][0]
        advice = "Convert it or, if it holds categories, give it a categorical dtype."
        _refuse(name, f"seems to hold numbers or dates, but {odd!r:.60} is neither. {advice}")
    return True, None


@record(static=("names", "categories", "dates"), tag="bnn_adapters.sklearn.columns.Columns")
class Columns:
    """For each column of a table: what messages call it, and its categories if it has any.

    `dates` has the order of day and month for a column of dates. In format 2 it is None, and an
    unknown category is none of the others.
    """

    names: tuple[str, ...]
    categories: tuple[tuple[str, ...] | None, ...]
    dates: tuple[str | None, ...] | None = None

    @classmethod
    def of(
        cls,
        table: Sequence[HostArray],
        weight: HostArray,
        names: Sequence[str],
        declared: Sequence[bool],
    ) -> Self:
        """A column has categories if it is `declared` to, or if it holds other text."""
        categories, dates = [], []
        for column, name, is_declared in zip(map(_typed, table), names, declared, strict=True):
            is_text, order = (True, None) if is_declared else _kind(column, name)
            categories.append(_frequent(column, weight, name, is_declared) if is_text else None)
            dates.append(order)
        return cls(tuple(names), tuple(categories), tuple(dates))

    def read(self, table: Sequence[HostArray]) -> list[HostArray]:
        """Each column as a matrix of float64, with NaN for what is missing or unknown."""
        dates = self.dates or [None] * len(self.names)
        described = zip(map(_typed, table), self.names, self.categories, dates, strict=True)
        return [
            _numbers(column, name, order)[:, None]
            if known is None
            else self._indicators(column, name, known)
            for column, name, known, order in described
        ]

    def indicator_spans(self) -> list[slice]:
        """Where each column of categories lies, once those from `read` are side by side."""
        spans = spans_of(1 if known is None else len(known) for known in self.categories)
        return [span for span, known in zip(spans, self.categories, strict=True) if known]

    def _indicators(self, column: HostArray, name: str, known: tuple[str, ...]) -> HostArray:
        (places, keys), index = _keys(column), {key: k for k, key in enumerate(known)}
        forms = ((key, _trimmed(key), _trimmed(key).casefold()) for key in keys)
        codes = np.array([next((index[x] for x in own if x in index), -1) for own in forms])
        found = (codes[:, None] == np.arange(len(known))).astype(float)
        if len(known) < _MOST_CATEGORIES:
            if unseen := sorted(set(keys[codes < 0]) - {_MISSING}):
                warn(
                    f"The column {name} of X has the categories {unseen[:5]}, which the fit did "
                    "not see. They count as missing. Check their spelling."
                )
            found[codes < 0] = 0 if self.dates is None else np.nan
        return found[places]
