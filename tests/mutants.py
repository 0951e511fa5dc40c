"""Break NumPy's backend in subtle ways, one at a time, and see that the conformance suite notices.

``python tests/mutants.py`` tries every mutant, and ``python tests/mutants.py eigh xp.exp`` those of
some functions. A mutant is a function, a fault, and the calls in which the fault shows.
"""

import contextlib
import itertools
import os
import sys
from collections.abc import Callable
from pathlib import Path
from types import SimpleNamespace
from typing import NamedTuple
from unittest import mock

import numpy as np
import pytest
from _pytest.runner import runtestprotocol
from tabulate import tabulate
from tqdm import tqdm

from bnn_conformance import selected
from bnn_conformance.case import normal
from bnncore.backend import get_backend

OPS = get_backend("numpy")


# The functions, each with a way to make valid arguments from an array of normal draws.


def definite(x):
    return x.mT @ x + np.abs(x).max() ** 2 * np.eye(x.shape[-1], dtype=x.dtype)


def lower(x):
    return np.linalg.cholesky(definite(x))


class Site(NamedTuple):
    arguments: Callable
    stacks: bool = True
    elementwise: bool = False


ONE, MATRIX = Site(lambda x: [x]), Site(lambda x: [x], stacks=False)
PRODUCT, DEFINITE = Site(lambda x: [x, x.mT[..., :3]]), Site(lambda x: [definite(x)])
EACH = Site(lambda x: [np.abs(x).clip(max=20)], elementwise=True)
SITES = {
    "transpose": ONE,
    "matmul": PRODUCT,
    "gram": MATRIX,
    "with_ones": ONE,
    "sum_squares": ONE,
    "cholesky": DEFINITE,
    "cholesky_update": Site(lambda x: [lower(x), x[:2]], stacks=False),
    "solve_triangular": Site(lambda x: [lower(x), x.mT]),
    "invert_triangular": Site(lambda x: [lower(x)]),
    "qr_triangle": MATRIX,
    "eigh": DEFINITE,
    "eigvalsh": DEFINITE._replace(stacks=False),
    "svd": MATRIX,
    "multiply_add": Site(lambda x: [x, x, x], elementwise=True),
    "erfc": EACH,
    "softplus": EACH,
    "sigmoid": EACH,
    "xp.matmul": PRODUCT,
    "xp.linalg.qr": MATRIX,
    "xp.linalg.solve": Site(lambda x: [definite(x), x.mT[..., :3]]),
    "xp.sum": ONE,
    "xp.exp": EACH,
    "xp.log1p": EACH,
    "xp.sqrt": EACH,
}


# Faults take a call's arrays and its outputs, and give new outputs.


def on_output(index, change):
    def fault(arrays, outputs):
        outputs = list(outputs)
        outputs[index] = np.asarray(change(outputs[index]), outputs[index].dtype)
        return outputs

    return fault


def biased(size, index=0):
    return on_output(index, lambda y: y * (1 + size))


def shortened(y):
    """float64 keeps the digits of float32, and float32 those of TF32."""
    mantissa, exponent = np.frexp(y)
    scale = 2.0 ** (24 if y.dtype == np.float64 else 11)
    return np.ldexp(np.round(mantissa * scale) / scale, exponent)


def last_row(y):
    """A blocked kernel may go wrong only in what is left over after its last whole block."""
    y = np.array(y)
    y[(..., -1, slice(None))[: y.ndim + 1]] *= 1.01
    return y


def in_the_tails(arrays, outputs):
    return [np.where(np.abs(arrays[0]) > 8, outputs[0] * (1 + 1e-3), outputs[0])]


def mixed_with(other, share):
    return on_output(0, lambda z: (z + share * other(z)) / (1 + share**2) ** 0.5)


def only(*tests):
    """The calls in which one array passes all of these tests."""
    return lambda arrays: any(all(test(x) for test in tests) for x in arrays)


def single(x):
    return x.dtype == np.float32


def columns(count):
    return lambda x: x.ndim > 1 and min(x.shape[-2:]) > 64 and x.shape[-1] > count


def broadcast(x):
    return any(n > 1 and not step for n, step in zip(x.shape, x.strides, strict=True))


def strided(x):
    return not (x.flags.c_contiguous or x.flags.f_contiguous or broadcast(x))


def fortran(x):
    return x.flags.f_contiguous and not x.flags.c_contiguous


def extreme(x):
    return x.size > 1 and not 1e-6 < np.abs(x).max() < 1e6


# Any bias is easy to see in float64, so most of these are in float32 alone.
BIAS = biased(1e-4)
KINDS = {
    "bias": (BIAS, only(single)),
    "float64\n1e-11": (biased(1e-11), only(lambda x: not single(x))),
    "fewer\ndigits": (on_output(0, shortened), only(single)),
    "over\n64": (BIAS, only(single, columns(64))),
    "over\n1,024": (biased(1e-4, -1), only(single, columns(1024))),
    "over\n65,536": (BIAS, only(single, lambda x: max(x.shape, default=0) > 2**16)),
    "last\nrow": (on_output(-1, last_row), only(single, columns(64))),
    "strided": (BIAS, only(single, strided)),
    "large,\nstrided": (BIAS, only(single, strided, columns(256))),
    "Fortran": (BIAS, only(single, fortran)),
    "broad-\ncast": (BIAS, only(single, broadcast)),
    "stacked": (BIAS, only(single, lambda x: x.ndim > 2)),
    "scale": (BIAS, only(single, extreme)),
    "tails": (in_the_tails, only(single)),
}
DRAW_FAULTS = {
    "shifted by 1%": on_output(0, lambda z: z + 0.01),
    "1% too wide": biased(0.01),
    "clipped at 2.6": on_output(0, lambda z: z.clip(-2.6, 2.6)),
    "clipped at 3.5": on_output(0, lambda z: z.clip(-3.5, 3.5)),
    "0 beyond 4": on_output(0, lambda z: z * (np.abs(z) < 4)),
    "fewer digits": on_output(0, shortened),
    "2% like the last": mixed_with(lambda z: np.roll(z, 1), 0.02),
    "2% alike between calls": mixed_with(lambda z: normal(12345, *z.shape), 0.02**0.5),
}
DRAW_CALLS = {
    "always": only(),
    "float32": only(single),
    "small": only(lambda z: z.size <= 4096),
    "large": only(lambda z: z.size > 2**17),
    "stacked": only(lambda z: z.ndim > 2),
}


class Mutant(NamedTuple):
    site: str
    fault: Callable
    when: Callable

    def wrapped(self, function):
        def mutated(*arguments, **options):
            result = function(*arguments, **options)
            outputs = result if isinstance(result, tuple) else (result,)
            seen = outputs if self.site == "normal" else arguments
            arrays = [x for x in seen if isinstance(x, np.ndarray)]
            if not (outputs[0].dtype.kind == "f" and outputs[0].size and self.when(arrays)):
                return result
            changed = self.fault(arrays, outputs)
            return tuple(changed) if isinstance(result, tuple) else changed[0]

        return mutated

    @contextlib.contextmanager
    def applied(self):
        """Patch the backend, and a copy of its namespace, so that NumPy itself stays sound."""
        xp = SimpleNamespace(**vars(np) | {"linalg": SimpleNamespace(**vars(np.linalg))})
        with mock.patch.object(OPS, "xp", xp):
            owner, name = find(self.site)
            with mock.patch.object(owner, name, self.wrapped(getattr(owner, name))):
                yield

    def changes_something(self):
        """Whether it shows in some valid call. The suite has no say in that."""
        function = getattr(*find(self.site))
        for arguments in valid_calls(self.site):
            if self.site == "normal" or self.when(arguments):
                pair = (f(*arguments) for f in (function, self.wrapped(function)))
                outputs = (y if isinstance(y, tuple) else (y,) for y in pair)
                if not all(map(np.array_equal, *outputs)):
                    return True
        return False


def find(site):
    *path, name = site.split(".")
    owner = OPS
    for part in path:
        owner = getattr(owner, part)
    return owner, name


def valid_calls(site):
    shapes = [(9, 7), (3, 9, 7), (60, 60), (70, 66), (9, 70, 66), (70_000, 2), (1030, 1026)]
    for shape, dtype in itertools.product(shapes, [np.float32, np.float64]):
        x = np.random.default_rng(0).standard_normal(shape, dtype)
        if site == "normal":
            yield 0, shape, x
        elif len(shape) == 2 or SITES[site].stacks:
            plain = SITES[site].arguments(x)
            yield plain
            yield [np.asfortranarray(a) for a in plain]
            yield [np.repeat(a, 2, axis=-1)[..., ::2] for a in plain]
            if x.size < 1000:
                yield from (SITES[site].arguments(x * scale) for scale in (1e-8, 4, 1e8))
                # A lone square matrix would not stay definite with all of its rows the same.
                free = [a.ndim > 2 or a.shape[0] != a.shape[1] for a in plain]
                pairs = zip(plain, free, strict=True)
                yield [np.broadcast_to(a[:1], a.shape) if own else a for a, own in pairs]


def tables(sites):
    """The rows of each table, as mappings from its columns to mutants."""
    functions = {
        name: {
            kind: Mutant(name, *KINDS[kind])
            for kind in KINDS
            if site.elementwise or kind != "tails"
        }
        for name, site in SITES.items()
        if name in sites
    }
    draws = {
        f"normal, {name}": {
            calls: Mutant("normal", fault, when) for calls, when in DRAW_CALLS.items()
        }
        for name, fault in DRAW_FAULTS.items()
        if "normal" in sites
    }
    return [table for table in (functions, draws) if table]


class Trial:
    """A pytest plugin that collects the suite once, and runs it on the backend and each mutant."""

    def __init__(self, tables):
        self.tables, self.error, self.ok = tables, None, False

    def pytest_runtest_makereport(self, call):
        if call.excinfo and not call.excinfo.errisinstance(pytest.skip.Exception):
            self.error = call.excinfo.value

    def errors(self, items):
        for item in items:
            self.error = None
            runtestprotocol(item, log=False, nextitem=item.parent)
            if self.error:
                yield item.name, self.error

    def verdict(self, mutant, items):
        if not mutant.changes_something():
            return "-"
        # The checks that name the function go first, which only saves time.
        words = [f"{mutant.site}:", f"test_{mutant.site}["]
        ordered = sorted(items, key=lambda item: [word not in item.name for word in words])
        with mutant.applied():
            # Any other exception may be the mutant's own, so only a failed assertion counts.
            caught = any(isinstance(error, AssertionError) for _, error in self.errors(ordered))
        return "caught" if caught else "MISSED"

    def pytest_runtestloop(self, session):
        for name, error in self.errors(session.items):
            print(f"\nThe backend fails {name} with no mutant: {error}")
            return True
        print("\nThe backend passes with no mutant. A dash is a mutant that changes nothing.")
        verdicts = []
        for table in self.tables:
            rows = [
                {"": name} | {kind: self.verdict(own, session.items) for kind, own in row.items()}
                for name, row in tqdm(table.items(), leave=False, disable=None)
            ]
            print("\n" + tabulate(rows, "keys", missingval="-"), flush=True)
            verdicts += [cell for row in rows for cell in row.values()]
        caught, missed = verdicts.count("caught"), verdicts.count("MISSED")
        print(f"\n{caught} of {caught + missed} mutants were caught.")
        self.ok = caught > 0 and not missed
        return True


def run(tables, *pytest_arguments):
    selected.TestConformance.backend = "numpy"
    trial, here = Trial(tables), str(Path(selected.__file__).parent)
    isolated = ["-c", os.devnull, "--rootdir", here, "--noconftest", "-p", "no:cacheprovider"]
    pytest.main([selected.__file__, *isolated, "-qqs", "--tb=no", *pytest_arguments], [trial])
    return trial.ok


if __name__ == "__main__":
    known = [*SITES, "normal"]
    if unknown := set(sys.argv[1:]) - set(known):
        sys.exit(f"There are no mutants of {sorted(unknown)}; there are those of {known}.")
    sys.exit(not run(tables(sys.argv[1:] or known)))
