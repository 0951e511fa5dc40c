"""States from the releases in which make_bayesian put Bayesian layers in place of plain ones."""

import copy

import pytest
import torch
from torch import nn
from torch.testing import assert_close

import bnn_adapters.torch as bnn


@pytest.fixture(autouse=True)
def seeded():
    with torch.random.fork_rng():
        torch.manual_seed(0)
        yield


def plain_model(variant):
    model = nn.Sequential(nn.Embedding(4, 4), nn.Linear(4, 4), nn.LayerNorm(4), nn.Linear(4, 4))
    if variant == "tied_to_embedding":
        model[3].weight = model[0].weight
    elif variant == "tied_layers":
        model[3].weight = model[1].weight
    elif variant == "shared_layer":
        model[3] = model[1]
    elif variant == "frozen":
        model[1].requires_grad_(False)
    return model.double()


def as_released(plain):
    """The model as those releases converted it, with rhos as after some training."""
    model, layers = copy.deepcopy(plain), {}
    for index in (1, 3):
        layer = layers.setdefault(model[index], bnn.BayesianLinear(4, 4, dtype=torch.float64))
        layer.w_mu, layer.b_mu = model[index].weight, model[index].bias
        nn.init.normal_(layer.w_rho), nn.init.normal_(layer.b_rho)
        model[index] = layer
    return model


def observed(model):
    found = bnn.predict_monte_carlo(model, torch.arange(4), rng=0, samples=3)
    return bnn.total_kl(model), found.mean, found.variance


@pytest.mark.parametrize("nested", [False, True])
@pytest.mark.parametrize(
    "variant", ["untied", "tied_to_embedding", "tied_layers", "shared_layer", "frozen"]
)
def test_a_released_state_gives_the_same_distribution_and_can_be_stored_again(variant, nested):
    wrap = nn.Sequential if nested else lambda model: model
    released = stored = wrap(as_released(plain_model(variant)))
    for _ in range(2):
        model, state = wrap(bnn.make_bayesian(plain_model(variant))), stored.state_dict()
        keys = list(state)
        model.load_state_dict(state)
        assert list(state) == keys
        assert_close(observed(model), observed(released))
        (bnn.total_kl(model) + model(torch.arange(4)).sum()).backward()
        stored = model


def test_a_full_state_brings_the_distributions_back():
    full, model = (bnn.make_bayesian(plain_model("untied")) for _ in range(2))
    model.load_state_dict(as_released(plain_model("untied")).state_dict())
    model.load_state_dict(full.state_dict())
    assert_close(observed(model), observed(full))
    assert all(p.requires_grad for p in model.parameters())


def test_a_plain_state_leaves_the_distributions():
    plain, model = plain_model("untied"), bnn.make_bayesian(plain_model("untied"))
    with pytest.raises(RuntimeError, match="Missing key"):
        model.load_state_dict(plain.state_dict())
    model.load_state_dict(plain.state_dict(), strict=False)
    assert_close(observed(model), observed(bnn.make_bayesian(plain)))


def test_the_parameters_are_in_the_order_that_a_stored_optimiser_knows():
    plain = plain_model("untied")
    wanted = [p.shape for p in as_released(plain).parameters()]
    assert [p.shape for p in bnn.make_bayesian(plain, ["1", "3"]).parameters()] == wanted
    names = list(bnn.make_bayesian(plain[1], "all_parameters").state_dict())
    assert names == ["weight", "bias", "weight_rho", "bias_rho"]
