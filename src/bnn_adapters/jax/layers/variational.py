"""The portable layers, registered as pytrees whose leaves are their parameters."""

from collections.abc import Iterable
from copy import deepcopy
from typing import TypeAlias, TypeVar

import jax

from bnncore import layers
from bnncore.errors import InvalidValueError
from bnncore.layers.monte_carlo import find_layers
from bnncore.layers.monte_carlo import predict_monte_carlo as predict_portably
from bnncore.layers.monte_carlo import set_sampling as set_portable_sampling
from bnncore.typing import ArrayLike, Rng

T = TypeVar("T")
L = TypeVar("L", bound=layers.Layer[jax.Array])
_Settings: TypeAlias = tuple[tuple[str, object], ...]


def pytree(cls: type[L]) -> type[L]:
    """Register a layer class with JAX. Its attributes other than parameters are static."""
    names = cls.parameter_names or ("layers",)

    def flatten(layer: L) -> tuple[list[tuple[object, object]], _Settings]:
        children = [(jax.tree_util.GetAttrKey(name), getattr(layer, name)) for name in names]
        return children, tuple(sorted(item for item in vars(layer).items() if item[0] not in names))

    def unflatten(settings: _Settings, children: Iterable[object]) -> L:
        layer = object.__new__(cls)
        vars(layer).update(settings, **dict(zip(names, children, strict=True)))
        return layer

    jax.tree_util.register_pytree_with_keys(cls, flatten, unflatten)
    return cls


def rho_names(node: object) -> tuple[str, ...]:
    """The names of a variational layer's rhos, which are leaves but not weights of the model."""
    return ("w_rho", "b_rho") if isinstance(node, layers.VariationalLayer) else ()


def require_randomness(sampling: bool, rng: Rng, noise: object) -> None:
    """Refuse an unseeded draw, which would be frozen into a jitted function."""
    if sampling and rng is None and noise is None:
        raise InvalidValueError("While sampling, the layer needs rng= (a key) or noise=.")


@pytree
class BayesianLinear(layers.BayesianLinear[jax.Array]):
    """A linear layer whose weights are each ``N(w_mu, softplus(w_rho)^2)``, as a pytree.

    It has the attributes and methods of `bnn_adapters.numpy.BayesianLinear`. To draw its outputs,
    it must be given ``rng=`` or ``noise=``.

    Parameters
    ----------
    in_features, out_features
        The sizes of the last axis of the inputs and of the outputs.
    prior_sigma
        The standard deviation of the prior ``N(0, prior_sigma^2)`` on each weight.
    bias
        Whether the layer has a bias.
    dtype, device
        Those of the parameters. The defaults are the backend's.
    rng
        A key or an integer seed, which draws the initial means from ``N(0, 1 / in_features)``.

    Examples
    --------
    >>> layer = BayesianLinear(3, 2, rng=jax.random.key(0))
    >>> jax.grad(lambda layer: layer.kl_divergence())(layer).w_rho.shape
    (2, 3)
    """

    backend = "jax"

    def forward(
        self, x: ArrayLike[jax.Array], *, rng: Rng = None, noise: ArrayLike[jax.Array] | None = None
    ) -> jax.Array:
        """Draw the outputs while `sampling` is true, and otherwise compute their mean.

        Parameters
        ----------
        x
            The inputs, of shape ``(..., in_features)``.
        rng
            A key or an integer seed. A draw needs either this or `noise`.
        noise
            Standard normal numbers in the shape of the outputs.

        Returns
        -------
        The outputs, of shape ``(..., out_features)``.
        """
        require_randomness(self.sampling, rng, noise)
        return super().forward(x, rng=rng, noise=noise)


@pytree
class GaussianLikelihood(layers.GaussianLikelihood[jax.Array]):
    """A loss for Gaussian noise, whose standard deviation ``sigma = exp(log_sigma)`` is learnt.

    It is `bnn_adapters.numpy.GaussianLikelihood` as a pytree.

    Parameters
    ----------
    init_log_sigma
        The initial value of the parameter ``log_sigma``.
    full
        Whether the loss includes the constant ``log(2 pi) / 2`` of each element.
    dtype, device
        Those of the parameter. The defaults are JAX's.
    """

    backend = "jax"


@pytree
class ProbLinear(layers.ProbLinear[jax.Array]):
    """One layer of a `PBPNet`, which holds a mean and a variance for each weight.

    It is `bnn_adapters.numpy.ProbLinear` as a pytree.

    Parameters
    ----------
    in_features, out_features
        The sizes of the last axis of the inputs and of the outputs.
    dtype, device
        Those of the parameters. The defaults are the backend's.
    rng
        A key or an integer seed, for the initial means.
    """

    backend = "jax"


@pytree
class PBPNet(layers.PBPNet[jax.Array]):
    """A ReLU network of `ProbLinear` layers that propagates means and variances.

    It is `bnn_adapters.numpy.PBPNet` as a pytree.

    Parameters
    ----------
    layer_sizes
        The widths from the input to the output, such as ``[8, 50, 1]``.
    dtype, device
        Those of the parameters. The default dtype is float64 only if x64 is on.
    rng
        A key or an integer seed, for the initial means.
    """

    backend = "jax"
    layer_class = ProbLinear


# A compiled function or loop would draw as it did when it was traced, and not once in a pass.
predict_monte_carlo = jax.disable_jit()(predict_portably)


def set_sampling(model: T, sampling: bool) -> T:
    """Switch `sampling` in all Bayesian layers of a copy of a model.

    Parameters
    ----------
    model
        A pytree that holds layers. It is not changed.
    sampling
        Whether the layers draw their outputs, or give their mean.

    Returns
    -------
    The copy, which shares the model's arrays.
    """
    # An object that JAX does not know is one leaf, with any layers that it holds.
    copy: T = jax.tree.map(lambda leaf: deepcopy(leaf) if find_layers(leaf) else leaf, model)
    return set_portable_sampling(copy, sampling)
