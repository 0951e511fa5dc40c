"""Models with too many outputs for a backward pass each."""

import numpy as np
import pytest
import torch
from positions import (
    Language,
    by_hand,
    fit,
    seeded,
    sentences,
)
from torch.nn import functional
from torch.testing import assert_close

import bnncore
from bnncore import BnnWarning, InvalidValueError, metrics
from bnncore.backend.inputs import accept
from bnncore.networks import passes
from bnncore.posterior import slow

pytestmark = pytest.mark.filterwarnings("error::bnncore.BnnWarning")
SUBSETS = pytest.mark.parametrize("subset", ["last_layer", "all"])


@SUBSETS
def test_weight_draws_give_the_exact_mean_and_estimate_the_rest(subset):
    model, batch = seeded(Language), by_hand(sentences())
    laplace = fit(model, [batch], "kron", subset)
    exact = laplace.predict(batch, joint=True)
    drawn = laplace.predict(batch, weight_samples=4000, rng=0, joint=True)
    assert_close(drawn.mean, exact.mean, rtol=1e-12, atol=1e-12)
    assert_close(drawn.variance, exact.variance, rtol=0.1, atol=0)
    assert_close(drawn.covariance, exact.covariance, rtol=0, atol=0.1 * exact.variance.max())
    assert_close(drawn.probs, exact.probs, rtol=0.03, atol=0)
    forms = ({"weight_samples": 2000}, {})
    parts = (laplace.predict(batch, samples=2000, rng=0, **own) for own in forms)
    models = (metrics.entropy_parts(own, per_position=True).model for own in parts)
    assert_close(*models, rtol=0.15, atol=0)


def test_one_weight_draw_is_unbiased_and_the_same_in_any_run(monkeypatch):
    model, batch = seeded(Language), by_hand(sentences())
    laplace = fit(model, [batch], "diag", "last_layer")
    singles = [laplace.predict(batch, weight_samples=1, rng=k).variance for k in range(200)]
    assert 0.9 < torch.stack(singles).mean() / laplace.predict(batch).variance.mean() < 1.1
    laplace = fit(model, [batch], "diag")
    whole = laplace.predict(batch, weight_samples=3, rng=1)
    monkeypatch.setattr(passes, "_budget", lambda tap: 50)
    assert_close(laplace.predict(batch, weight_samples=3, rng=1).probs, whole.probs)
    with pytest.raises(InvalidValueError, match="needs rng"):
        laplace.predict(batch, weight_samples=3)


def test_weight_draws_take_no_more_passes_for_more_outputs():
    def passes_for(classes):
        model, batch, calls = seeded(Language, True, classes), sentences(classes=3), []
        laplace = fit(model, [batch], "diag", ["query"], output_samples=1)
        model.head.register_full_backward_hook(lambda *_: calls.append("backward"))
        model.head.register_forward_hook(lambda *_: calls.append("forward"))
        laplace.predict(batch, weight_samples=4, rng=0)
        return calls

    assert passes_for(8) == passes_for(3000)


def test_slow_work_warns_and_the_option_that_it_names_does_not(monkeypatch, small_runs):
    model, batch = seeded(Language, True, 20), sentences(classes=3)
    laplace = fit(model, [batch], "kron")  # no warning yet
    monkeypatch.setattr(slow, "STEPS_PER_MINUTE", 1)
    with pytest.raises(BnnWarning, match=r"95 outputs per row.*on a CPU\. output_samples=1"):
        fit(model, [batch], "kron")
    with pytest.raises(BnnWarning, match="weight_samples=8, rng=0"):
        laplace.predict(batch)
    with pytest.raises(BnnWarning, match=r"tune\(\) with no batches"):
        laplace.tune(validation=[batch])
    fit(model, [batch], "kron", output_samples=1).predict(batch, weight_samples=8, rng=0)


def test_monte_carlo_over_too_many_outputs_names_weight_samples():
    model, batch = seeded(Language, False, 60_000), sentences(classes=3)
    laplace = fit(model, [batch], "diag", "value", output_samples=1)
    with pytest.raises(bnncore.TooLargeError, match="weight_samples=8"):
        laplace.predict(batch, samples=2, rng=0)
    drawn = laplace.predict(batch, samples=2, weight_samples=8, rng=0)
    assert drawn.probs.shape == (3, 5, 60_000)


def test_a_slow_search_over_a_large_last_layer_warns(monkeypatch):
    model, batches = seeded(Language, False, 1000), [sentences(classes=3)] * 2
    laplace = fit(model, batches, "diag", "last_layer")
    monkeypatch.setattr(slow, "STEPS_PER_MINUTE", 1)
    with pytest.raises(BnnWarning, match=r"1,000 outputs per label.*tune\(\) with no batches"):
        laplace.tune(validation=batches)


def test_labels_stay_indices():
    call, (labels,) = accept(labels=np.array([[49_999, 0]]))
    checked = bnncore.likelihoods.Categorical().check_targets(call, "y", labels, (1, 2, 50_000))
    assert checked.tolist() == [[49_999, 0]]


class Fused(torch.nn.Module):
    """A table with a padding entry, before attention that has no second derivative when fused."""

    def __init__(self, between=lambda x: x, **options):
        super().__init__()
        self.embed, self.head = torch.nn.Embedding(7, 4, **options), torch.nn.Linear(4, 300)
        self.between = between

    def forward(self, ids):
        x = self.between(self.embed(ids))[:, None]
        return self.head(functional.scaled_dot_product_attention(x, x, x)[:, 0])


class BackwardOnly(torch.autograd.Function):
    forward = staticmethod(lambda ctx, x: 2 * x)
    backward = staticmethod(lambda ctx, g: 2 * g)


class FirstOrderOnly(BackwardOnly):
    backward = staticmethod(torch.autograd.function.once_differentiable(lambda ctx, g: 2 * g))


@pytest.mark.parametrize(
    "options", [{"padding_idx": 0}, {"scale_grad_by_freq": True}, {"between": BackwardOnly.apply}]
)
def test_draws_take_a_quick_way_through_awkward_layers(options):
    model, ids = seeded(Fused, **options), torch.tensor([[3, 3, 0, 1], [0, 2, 2, 2]])
    laplace = fit(model, [(ids, ids + 7)], "kron", ["embed"], output_samples=1)
    assert laplace.structures == {"embed.weight": "kron"}
    change = (laplace.sample(1, rng=0) - laplace.mean).reshape(7, 4)
    change[0] *= "padding_idx" not in options
    ends = [{"embed.weight": model.embed.weight + step * change} for step in (1e-6, -1e-6)]
    above, below = (torch.func.functional_call(model, own, ids) for own in ends)
    found = laplace.sample_functions(1, rng=0)(ids)[0] - model(ids)
    assert_close(found, (above - below) / 2e-6, rtol=1e-6, atol=1e-7)


def test_draws_that_have_no_quick_way_say_so():
    model, ids = seeded(Fused, FirstOrderOnly.apply), torch.tensor([[3, 3, 0, 1]])
    laplace = fit(model, [(ids, ids + 7)], "diag", ["embed"], output_samples=1)
    with pytest.raises(BnnWarning, match="each of 1,200 outputs"):
        laplace.predict(ids, weight_samples=2, rng=0)
