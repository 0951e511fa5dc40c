"""The Bayesian convolutions of torch and JAX, against torch's plain layers."""

import numpy as np
import pytest
import torch
from torch import nn
from torch.distributions import Normal, kl_divergence
from torch.nn.functional import softplus
from torch.testing import assert_close

import bnn_adapters.torch as bnn
from bnncore import BnnError, InvalidValueError, ShapeError

pytestmark = pytest.mark.filterwarnings("ignore:Using padding='same'")

CASES = [
    ("Conv1d", {"kernel_size": 4, "padding": "same", "groups": 2}),
    ("Conv2d", {"kernel_size": (2, 3), "stride": 2, "padding": (1, 0), "dilation": (2, 1)}),
    ("Conv3d", {"kernel_size": 2, "stride": (1, 2, 3), "padding": "valid", "bias": False}),
    ("ConvTranspose1d", {"kernel_size": 2, "stride": 3, "padding": 2, "output_padding": 2}),
    ("ConvTranspose2d", {"kernel_size": (3, 2), "stride": 2, "dilation": (1, 3), "groups": 2}),
    ("ConvTranspose3d", {"kernel_size": 2, "padding": (1, 0, 1), "bias": False}),
]


def reference(name, options):
    """Parameters, inputs, and the mean, deviation and KL from the plain layer's Jacobian."""
    rng = torch.Generator().manual_seed(0)
    plain = getattr(nn, name)(4, 6, **options).double()

    def normal(shape):
        return torch.randn(shape, dtype=torch.float64, generator=rng)

    x = normal((2, 4, *(4, 3, 3)[: int(name[-2])]))
    means = {key: normal(p.shape) for key, p in plain.named_parameters()}
    rhos = {key: normal(p.shape) for key, p in means.items()}
    mean, variance = torch.func.functional_call(plain, means, x), 0
    for key, p in means.items():  # the outputs are linear in each single weight
        for unit in torch.eye(p.numel(), dtype=p.dtype).reshape(-1, *p.shape):
            moved = means | {key: p + unit * softplus(rhos[key])}
            variance += (torch.func.functional_call(plain, moved, x) - mean) ** 2
    prior = Normal(0.0, torch.tensor(0.5, dtype=x.dtype))
    kl = sum(kl_divergence(Normal(means[k], softplus(rhos[k])), prior).sum() for k in means)
    state = {f"{k[0]}_mu": means[k] for k in means} | {f"{k[0]}_rho": rhos[k] for k in means}
    return state, x, normal(mean.shape), mean, variance.sqrt(), kl


@pytest.mark.parametrize(("name", "options"), CASES)
def test_torch_moments_and_kl(name, options):
    state, x, noise, mean, deviation, kl = reference(name, options)
    layer = getattr(bnn, f"Bayesian{name}")(4, 6, prior_sigma=0.5, dtype=x.dtype, **options)
    layer.load_state_dict(state)
    assert_close(layer(x, noise=noise), mean + deviation * noise)
    assert_close(bnn.total_kl(layer), kl)
    assert_close(bnn.set_sampling(layer, False)(x[0]), mean[0])
    with pytest.raises(ShapeError, match=r"must be \(n, 4, "):
        layer(x[:, :3])


@pytest.mark.parametrize(("name", "options"), CASES)
def test_jax_moments_and_kl(jax, name, options):
    import bnn_adapters.jax as bnn

    state, *arrays = reference(name, options)
    x, noise, mean, deviation, kl = (array.numpy() for array in arrays)
    last = name.endswith("2d")
    if last:
        x, noise, mean, deviation = (np.moveaxis(a, 1, -1) for a in (x, noise, mean, deviation))
    make = getattr(bnn, f"Bayesian{name}")
    layer = make(4, 6, prior_sigma=0.5, channels_last=last, rng=0, **options)
    assert {k: p.shape for k, p in layer.parameters().items()} == {
        k: p.shape for k, p in state.items()
    }
    vars(layer).update({key: jax.numpy.asarray(p.numpy()) for key, p in state.items()})

    @jax.jit
    def run(layer, x, noise):
        means = jax.vmap(bnn.set_sampling(layer, False))(x)
        return layer(x, noise=noise), means, bnn.total_kl([layer])

    for found, wanted in zip(
        run(layer, x, noise), (mean + deviation * noise, mean, kl), strict=True
    ):
        np.testing.assert_allclose(found, wanted, atol=1e-10)


def test_jax_gradients_are_finite_on_blank_images_and_bad_inputs_are_refused(jax):
    import bnn_adapters.jax as bnn

    layer, x = bnn.BayesianConv1d(2, 3, 3, bias=False, rng=0), jax.numpy.zeros((1, 2, 6))
    x = x.at[0, :, 0].set(1.0)
    gradient = jax.jit(jax.grad(lambda layer: layer(x, rng=1).sum()))(layer).w_rho
    assert gradient[..., 0].all() and not gradient[..., 1:].any()
    with pytest.raises(InvalidValueError, match="a key"):
        layer(x)
    with pytest.raises(ShapeError, match=r"\(n, 2, length\) with channels_last=False"):
        layer(x.mT, rng=0)
    with pytest.raises(ShapeError, match="too small"):
        layer(x[..., :2], rng=0)


@pytest.mark.parametrize("backend", ["torch", "jax"])
@pytest.mark.parametrize(
    ("name", "options", "words"),
    [
        ("Conv1d", {"kernel_size": (2, 2)}, "kernel_size"),
        ("Conv3d", {"kernel_size": 2, "groups": 3}, "divisible by groups"),
        ("Conv2d", {"kernel_size": 2, "stride": 2, "padding": "same"}, "stride"),
        ("ConvTranspose2d", {"kernel_size": 2, "output_padding": 1}, "output_padding"),
        ("ConvTranspose1d", {"kernel_size": 2, "padding": "same"}, "padding"),
    ],
)
def test_impossible_geometry_is_refused(backend, name, options, words):
    adapter = pytest.importorskip(f"bnn_adapters.{backend}")
    with pytest.raises(BnnError, match=words):
        getattr(adapter, f"Bayesian{name}")(4, 6, **options)
