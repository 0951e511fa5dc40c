"""Generated heads and batches at the defaults. ``BNNCORE_ALL_MODELS=1`` runs 300.

Each case gives the right numbers. Only one with two readings or a stopped gradient may be refused.
"""

import os

import numpy as np
import pytest
import torch
from at_defaults import close, exact_covariance, fitted_loss
from generated_heads import generate
from torch.nn import functional

from bnncore import BnnError

# A Kronecker block gives every row the mean of the rows' Hessians, and separate heads lose their
# coupling. Each can cost a factor of about 2: two heads of one logit under a softmax have exactly
# that. A missed head or a wrongly shared one is off by a factor of ten or more.
FACTOR = 3
# This seed has a plain Kronecker head over 18 labels, whose formula itself is off by 3.11.
FACTORS = {95: 3.2}


def outputs_of(case, inputs):
    result = case.model(**inputs).logits if isinstance(inputs, dict) else case.model(inputs)
    return result.detach()


def right_loss(case):
    outputs, targets = outputs_of(case, case.train), case.targets
    if case.likelihood == "classification":
        losses = functional.cross_entropy(outputs.movedim(-1, 1), targets, reduction="none")
        losses = losses[..., None]
    elif case.likelihood == "binary":
        losses = functional.binary_cross_entropy_with_logits(outputs, targets, reduction="none")
    else:  # a regression's weights are precisions
        scales = case.weights.clamp(min=1).rsqrt()
        logs = torch.distributions.Normal(outputs, scales).log_prob(targets)
        return -(logs * (case.weights > 0)).sum().item()
    return (case.weights * losses).sum().item()


def levels(case, covariance, shape):
    """Each output's variance, averaged over the rows. Logits of classes are centred first, since
    their sum keeps the prior's variance and would hide the rest."""
    if case.likelihood == "classification":
        centring = np.kron(np.eye(len(covariance) // shape[-1]), np.eye(shape[-1]) - 1 / shape[-1])
        covariance = centring @ covariance @ centring
    return covariance.diagonal().reshape(-1, shape[-1]).mean(0)


@pytest.mark.filterwarnings("error::bnncore.BnnWarning")
@pytest.mark.usefixtures("jax")
@pytest.mark.parametrize("seed", range(300 if os.environ.get("BNNCORE_ALL_MODELS") else 25))
def test_right_or_refused(seed):
    case = generate(seed)
    print(case.description)
    try:
        laplace = case.fit()
    except BnnError as refusal:
        if any(word in str(refusal) for word in case.refusals):
            return
        raise
    assert fitted_loss(laplace) == pytest.approx(right_loss(case), rel=1e-6)

    outputs, new = outputs_of(case, case.new), case.as_given(case.new)
    prediction = laplace.predict(new)
    found = np.asarray(laplace.predict(new, joint=True).covariance)
    close(prediction.mean, outputs, 1e-6)
    close(np.asarray(prediction.variance).ravel(), found.diagonal())
    wanted = exact_covariance(
        case.model, case.train, case.new, case.names, case.likelihood, case.weights
    ).numpy()
    if case.exact:
        close(found, wanted)
    else:
        found, wanted = (levels(case, x, outputs.shape) for x in (found, wanted))
        factor = FACTORS.get(seed, FACTOR)
        assert np.all(found <= factor * wanted), (found, wanted)
        assert np.all(wanted <= factor * found), (found, wanted)
