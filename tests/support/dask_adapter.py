"""An adapter for ``dask.array``, whose arrays lack ``.mT`` and much of the linalg extension.

It is a fixture, and no way to fit large data: each factorisation gathers its matrix in one chunk.
``bnn_adapters.dask`` is for that.
"""

import functools
from types import SimpleNamespace

import dask
import dask.array as da
import numpy as np
from array_api_compat.dask import array as compat

import bnncore
from bnncore.backend import Adapter, Primitives, Transforms, hookimpl


def in_one_chunk(function):
    """A function of NumPy arrays as one of Dask's, which is computed at once."""

    @functools.wraps(function)
    def gathered(*arrays, **options):
        found = function(*dask.compute(*arrays), **options)
        return tuple(map(wrap, found)) if isinstance(found, tuple) else wrap(found)

    return gathered


def wrap(x):
    return da.from_array(np.array(x), chunks=-1, name=False)


class Namespace:
    """array-api-compat's namespace, with NumPy's linear algebra where Dask has none for stacks."""

    linalg = SimpleNamespace(
        diagonal=compat.linalg.diagonal,
        **{
            name: in_one_chunk(getattr(np.linalg, name))
            for name in ("cholesky", "eigh", "eigvalsh", "qr", "solve", "svd")
        },
    )

    def reshape(self, x, shape):
        """Dask refuses to move entries across axes unless they are all in one chunk."""
        return compat.reshape(x.rechunk(-1), shape)

    def __getattr__(self, name):
        return getattr(compat, name)


class DaskPrimitives(Primitives):
    def matmul(self, a, b):
        # Without this, each check of a value in an iteration would compute all earlier steps again.
        return in_one_chunk(np.matmul)(a, b)

    def scan(self, step, state, inputs):
        def computed(state, slices):
            return bnncore.to_backend(step(state, slices), "dask")

        return super().scan(computed, state, inputs)

    def device(self, x):
        return None

    def from_host(self, x, dtype, device):
        return wrap(np.asarray(x, dtype))

    def to_host(self, x):
        return np.asarray(x.compute())


@hookimpl
def bnncore_adapter():
    return Adapter(contract=1, packages=("dask",), lacks=("autodiff",))


@hookimpl
def bnncore_namespace():
    return Namespace()


@hookimpl
def bnncore_primitives():
    return DaskPrimitives


@hookimpl
def bnncore_transforms():
    return Transforms(prepare=lambda device: dask.config.set(scheduler="synchronous"))
