"""The fits at a prior and a noise of 1, unless they are given, for tests of formulas and passes."""

import functools

import bnn_adapters.jax
import bnn_adapters.torch
import bnncore.extend


def at_unit_level(fit):
    return functools.partial(fit, prior_precision=1.0, noise_variance=1.0)


fit_torch = at_unit_level(bnn_adapters.torch.fit_laplace)
fit_jax = at_unit_level(bnn_adapters.jax.fit_laplace)
fit_tap = at_unit_level(bnncore.extend.fit_tap)
