"""The log posterior of an `MLP`'s weights, with its gradient in closed form."""

import math
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial
from typing import Generic, cast

from bnncore.backend import backend_of, get_backend
from bnncore.backend.inputs import accept, broadcastable, check_axes, copy, same_shape
from bnncore.backend.memory import CHUNK, chunks
from bnncore.backend.records import record
from bnncore.errors import InvalidValueError, ShapeError
from bnncore.likelihoods.base import Likelihood
from bnncore.likelihoods.choice import LikelihoodLike, make_likelihood
from bnncore.maths.linalg import concat, transpose
from bnncore.networks.mlp import MLP, read_rows, run_stack
from bnncore.typing import A, ArrayLike

_CACHED = 2**17  # the entries of one layer's activations that keep a pass in the cache


def _runs(network: MLP, count: int, rows: int) -> Iterator[slice]:
    """NumPy goes through memory once for each operation. Other libraries want large arrays."""
    on_host = backend_of(network.layers[0]) is get_backend("numpy")
    width = count * max(layer.shape[0] for layer in network.layers)
    return chunks(rows, width, _CACHED if on_host else 4 * CHUNK)


def _columns(x: A) -> A:
    """The transpose of a matrix, laid out afresh so that each of its rows is contiguous."""
    xp = backend_of(x).xp
    return xp.reshape(xp.reshape(transpose(x), (-1,)), (x.shape[1], x.shape[0]))


@record()
class NetworkDensity(Generic[A]):
    """The log posterior of a network's weights, which `MCLMC` can sample. Make one with `of`.

    Examples
    --------
    >>> import numpy as np
    >>> line = MLP.of([[[0.0]]], [[0.0]])
    >>> density = NetworkDensity.of(line, [1.0, 2.0], [3.0, 5.0], noise_variance=0.5)
    >>> density(np.array([[2.0, 1.0]]))[1].tolist()  # a perfect fit, so only the prior pulls
    [[-2.0, -1.0]]
    """

    network: MLP[A]
    likelihood: Likelihood
    columns: A
    targets: A
    sample_weight: A
    prior_precision: A

    @classmethod
    def of(
        cls,
        network: MLP[A],
        x: ArrayLike[A],
        y: ArrayLike[A],
        *,
        likelihood: LikelihoodLike = "regression",
        noise_variance: ArrayLike[A] = 1.0,
        prior_precision: ArrayLike[A] = 1.0,
        sample_weight: ArrayLike[A] | None = None,
    ) -> "NetworkDensity[A]":
        """Join a network's form, its data and a Gaussian prior around 0.

        Parameters
        ----------
        network
            It gives the layers' sizes, the activation, the backend and the dtype.
        x, y
            The inputs ``(n, in)``, and the targets in the shape that the likelihood takes.
        likelihood, noise_variance
            As for `Summary.of`. The likelihood needs a ``gradient``, as all built-in ones have.
        prior_precision
            One number, or one for each of the network's `~MLP.weights`.
        sample_weight
            ``(n,)``: multiplies each row's log-likelihood.

        Returns
        -------
        The density.
        """
        named = {"noise_variance": noise_variance, "prior_precision": prior_precision}
        call, (targets, weight, noise, prior) = accept(
            like=network.layers[0], check=True, y=y, sample_weight=sample_weight, **named
        )
        xp, inputs = call.xp, call.finite("x", read_rows(network, x))
        own, outputs = make_likelihood(call, likelihood, noise), network(inputs)
        targets = own.check_targets(call, "y", targets, outputs.shape)
        if own.gradient(outputs, targets) is None:
            raise InvalidValueError(f'"{own.name}" has no gradient. Give its class that method.')
        weight = xp.ones_like(outputs[:, 0]) if weight is None else weight
        weight = call.non_negative("sample_weight", weight)
        weight = same_shape(xp, "sample_weight", weight, "the rows", outputs.shape[:1])
        prior = call.non_negative("prior_precision", prior)
        prior = broadcastable(xp, "prior_precision", prior, "the weights", network.weights.shape)
        if targets.ndim == 2:
            targets = transpose(_columns(targets))  # as the outputs will lie in memory
        return cls(network, own, *map(copy, (_columns(inputs), targets, weight, prior)))

    def __call__(self, weights: A) -> tuple[A, A]:
        """Compute the log density, less the prior's constant, and its gradient.

        Parameters
        ----------
        weights
            ``(chains, d)``, each row in the order of `MLP.weights`.

        Returns
        -------
        ``(chains,)`` and ``(chains, d)``.
        """
        size = sum(math.prod(layer.shape) for layer in self.network.layers)
        if weights.ndim != 2 or weights.shape[1] != size:
            check_axes("weights", weights, "chains", "d")
            raise ShapeError(f"weights has shape {tuple(weights.shape)}, but d is {size}.")
        return self._through(weights, partial(run_stack, self.network, weights))

    def _through(self, weights: A, run: Callable[[A], tuple[A, Callable[[A], A]]]) -> tuple[A, A]:
        """The same for a model that a `run` on some columns stands for, as `run_stack` does."""
        ops = backend_of(weights)
        xp, count, gradient = ops.xp, weights.shape[0], -self.prior_precision * weights
        terms = [0.5 * xp.sum(gradient * weights, axis=1)[:, None]]
        for rows in _runs(self.network, count, self.rows):
            by_output, backward = run(self.columns[:, rows])
            own, weight = self.targets[rows, ...], self.sample_weight[rows]
            targets = xp.broadcast_to(own, (count, *own.shape))
            logs, slopes = self.likelihood.log_prob_and_gradient(ops.transpose(by_output), targets)
            terms.append(xp.sum(weight * logs, axis=1)[:, None])
            gradient = gradient + backward(weight * ops.transpose(cast("A", slopes)))
        # A running total would gather a rounding error from each run of rows.
        return xp.sum(concat(terms, axis=1), axis=1), gradient

    @property
    def rows(self) -> int:
        """The number of rows in the data."""
        return self.columns.shape[1]

    def on_rows(self, rows: A) -> "NetworkDensity[A]":
        """Estimate the density from a batch of its rows, as an optimiser may. A sampler may not.

        Parameters
        ----------
        rows
            Indices ``(m,)`` that are drawn evenly, as an integer array of the same backend.

        Returns
        -------
        The density of those rows, with their log-likelihood scaled up to stand for all.
        """
        xp = backend_of(rows).xp
        return replace(
            self,
            columns=xp.take(self.columns, rows, axis=1),
            targets=xp.take(self.targets, rows, axis=0),
            sample_weight=self.rows / rows.shape[0] * xp.take(self.sample_weight, rows, axis=0),
        )
