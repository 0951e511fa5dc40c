"""Elementwise functions on NumPy arrays of mpmath numbers, with IEEE's infinities and NaN."""

import math
from collections.abc import Callable
from typing import Any, TypeAlias

import array_api_compat.numpy as np_api
import mpmath
import numpy as np
import scipy.special

Raw: TypeAlias = Any
"""A NumPy array of mpmath numbers, floats, integers or booleans, or one such number."""
Kernel: TypeAlias = Callable[..., Raw]

mp = mpmath.mp.clone()  # a context of our own, so that the caller's precision is left alone


def each(function: Kernel, count: int = 1) -> Kernel:
    """Apply a function of `count` numbers to each element."""
    universal = np.frompyfunc(function, count, 1)
    return lambda *arrays: np.asarray(universal(*arrays), dtype=object)


class _NegativeZero(mp.mpf):  # type: ignore[misc, name-defined]
    """mpmath has only one zero. Arithmetic on this one gives plain numbers."""

    def __float__(self) -> float:
        return -0.0


def _lifted(x: Raw) -> Raw:
    if isinstance(x, mp.mpf):
        return x
    x = x.item() if hasattr(x, "item") else x
    return _NegativeZero(0) if x == 0 and is_negative(x) else mp.mpf(x)


def is_negative(x: Raw) -> bool:
    """The sign bit of a number."""
    return bool(x < 0 if x != 0 else math.copysign(1, x) < 0)


lift = each(_lifted)


def with_signed_zeros(kernel: Kernel, ieee: Kernel) -> Kernel:
    """An elementwise `kernel` whose zeros have the signs that `ieee` gives them."""

    def signed(*arrays: Raw) -> Raw:
        result = np.asarray(kernel(*arrays))
        if result.dtype == object and (zeros := ~result.astype(bool)).any():
            operands = (np.broadcast_to(x, result.shape)[zeros].astype(float) for x in arrays)
            result[zeros] = lift(np.copysign(0, ieee(*operands)))
        return result

    return signed


def _real(function: Kernel, ieee: Kernel) -> Kernel:
    """mpmath raises at a pole and turns complex outside a domain. There `ieee` has the answer."""

    def one(*numbers: Raw) -> Raw:
        try:
            result = function(*numbers) if all(map(mp.isfinite, numbers)) else None
        except (ArithmeticError, ValueError):
            result = None
        if result is None or isinstance(result, mp.mpc):
            result = float(ieee(*(np.float64(float(x) if x == x else np.nan) for x in numbers)))
        return mp.mpf(result)

    return lambda *arrays: each(one, len(arrays))(*map(lift, arrays))


def _exp(x: Raw) -> Raw:
    if abs(x) > 1e18:  # an exponent of an exponent could fill the memory
        raise OverflowError
    return mp.exp(x)


def _logaddexp(x: Raw, y: Raw) -> Raw:
    return max(x, y) + mp.log1p(_exp(max(-abs(x - y), -1e18)))


def _atan2(y: Raw, x: Raw) -> Raw:
    return mp.atan2(y, x) if y else mp.pi * is_negative(x) * (-1 if is_negative(y) else 1)


def _erfcx(x: Raw) -> Raw:
    with mp.extraprec(2 * max(mp.mag(x), 0)):
        return _exp(x * x) * mp.erfc(x) if x < 1e8 else mp.hyperu(0.5, 0.5, x * x) / mp.sqrt(mp.pi)


def _ndtri(p: Raw) -> Raw:
    if not 0 < p < 1:
        raise ValueError
    with mp.extraprec(-mp.mag(p) + 10):
        return mp.sqrt(2) * mp.erfinv(2 * p - 1)


def _gammaln(x: Raw) -> Raw:
    return mp.re(mp.loggamma(x))


_NAMED_ALIKE = (
    "acos acosh asin asinh atan atanh ceil cos cosh floor log log10 log1p sign sin sinh sqrt tan"
)
_UNARY: dict[str, Kernel] = {name: getattr(mp, name) for name in _NAMED_ALIKE.split()} | {
    "exp": _exp,
    "expm1": lambda x: mp.expm1(x) if abs(x) < 1 else _exp(x) - 1,
    "log2": lambda x: mp.log(x, 2),
    "reciprocal": lambda x: 1 / x,
    "round": mp.nint,
    "tanh": mp.tanh,
    "trunc": lambda x: mp.sign(x) * mp.floor(abs(x)),
}
_BINARY: dict[str, Kernel] = {
    "atan2": _atan2,
    "copysign": lambda x, y: -abs(x) if is_negative(y) else abs(x),
    "divide": lambda x, y: x / y,
    "floor_divide": lambda x, y: mp.floor(x / y),
    "hypot": mp.hypot,
    "logaddexp": _logaddexp,
    "pow": lambda x, y: x**y,
    "remainder": lambda x, y: x % y,
}
_SPECIAL: dict[str, Kernel] = {
    "betaln": lambda a, b: _gammaln(a) + _gammaln(b) - _gammaln(a + b),
    "digamma": mp.digamma,
    "erf": mp.erf,
    "erfc": mp.erfc,
    "erfcx": _erfcx,
    "erfinv": mp.erfinv,
    "expit": lambda x: 1 / (1 + _exp(-x)),
    "expm1": _UNARY["expm1"],
    "gamma": mp.gamma,
    "gammainc": lambda a, x: mp.gammainc(a, 0, x, regularized=True),
    "gammaincc": lambda a, x: mp.gammainc(a, x, regularized=True),
    "gammaln": _gammaln,
    "i0": lambda x: mp.besseli(0, x),
    "i0e": lambda x: mp.besseli(0, x) * _exp(-abs(x)),
    "i1": lambda x: mp.besseli(1, x),
    "i1e": lambda x: mp.besseli(1, x) * _exp(-abs(x)),
    "log1p": mp.log1p,
    "log_ndtr": lambda x: mp.log(mp.ncdf(x)) if x < 0 else mp.log1p(-mp.ncdf(-x)),
    "logit": lambda p: mp.log(p / (1 - p)),
    "ndtr": mp.ncdf,
    "ndtri": _ndtri,
    "psi": mp.digamma,
    "xlog1py": lambda x, y: x and x * mp.log1p(y),
    "xlogy": lambda x, y: x and x * mp.log(y),
}

ELEMENTWISE: dict[str, Kernel] = {
    **{name: _real(f, getattr(np_api, name)) for name, f in _UNARY.items()},
    **{name: _real(f, getattr(np_api, name)) for name, f in _BINARY.items()},
    **{f"special.{name}": _real(f, getattr(scipy.special, name)) for name, f in _SPECIAL.items()},
}
divide, log, power, sign, sqrt = (ELEMENTWISE[k] for k in ("divide", "log", "pow", "sign", "sqrt"))


def _extreme(choose: Kernel) -> Raw:
    """Python's ``max`` or ``min`` as a ufunc that passes NaN on."""
    return np.frompyfunc(lambda x, y: choose(x, y) if x == x and y == y else mp.nan, 2, 1)


maximum, minimum = _extreme(max), _extreme(min)
