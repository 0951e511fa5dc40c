"""Padding, and weights by position and by class."""

import functools

import pytest
import torch
from positions import (
    Language,
    assert_fits,
    by_hand,
    dense,
    fit,
    seeded,
    sentences,
    token_loss,
    unpadded,
)
from torch.nn import functional
from torch.testing import assert_close

from bnncore import InvalidValueError

pytestmark = pytest.mark.filterwarnings("error::bnncore.BnnWarning")
SUBSETS = pytest.mark.parametrize("subset", ["last_layer", "all"])
fit_causal = functools.partial(fit, shift_labels=True)


@SUBSETS
@pytest.mark.parametrize("weights", ["none", "row", "position", "class", "both"])
def test_weights_and_padding_give_the_curvature_of_torchs_own_loss(subset, weights):
    model, batch = seeded(Language, False, 3), sentences(classes=3)
    by_class = torch.tensor([0.5, 0.0, 3.0]).double() if weights in ("class", "both") else None
    shape = {"row": (3, 1), "position": (3, 5), "both": (3, 5)}.get(weights)
    weight = torch.rand(shape).double() if shape else None
    batches = [batch | ({"sample_weight": weight} if shape else {})]
    laplace = fit(model, batches, subset=subset, class_weight=by_class)
    loss = token_loss(batch["labels"], weight if shape else 1.0, by_class)
    assert_fits(laplace, model, batch, loss)
    units = torch.eye(len(laplace.mean)).double()
    assert_close(laplace.gauss_newton(batches) @ units, dense(laplace))


def test_class_weights_hold_for_soft_labels():
    model, batch = seeded(Language, False, 3), sentences((4, 4))
    shares, by_class = (
        torch.rand(2, 4, 3).double().softmax(-1),
        torch.tensor([1.0, 0.2, 3]).double(),
    )
    laplace = fit(model, [batch | {"labels": shares}], class_weight=by_class.tolist())
    assert_fits(laplace, model, batch, token_loss(shares.mT, 1.0, by_class))


@SUBSETS
@pytest.mark.parametrize("structure", ["kron", "ekfac", "diag", "full"])
@pytest.mark.parametrize("causal", [False, True])
def test_a_padded_batch_equals_its_unpadded_rows(structure, subset, causal):
    model, batch = seeded(Language, causal), sentences(classes=None if causal else 7)
    batch["labels"][:, 1] = -100  # an ignored token that is still context
    padded, apart = (
        fit(model, own, structure, subset, shift_labels=causal)
        for own in ([batch], unpadded(batch))
    )
    assert_close(dense(padded), dense(apart))
    assert_close(padded.log_marginal_likelihood(), apart.log_marginal_likelihood())


def test_padding_is_found_when_the_outputs_come_in_many_slices(small_runs):
    model, batch = seeded(Language), sentences()
    del batch["attention_mask"]  # a causal model needs none
    rows = unpadded(sentences())
    assert_close(dense(fit_causal(model, [batch], "kron")), dense(fit_causal(model, rows, "kron")))


def test_an_ignored_token_that_is_context_stays_in_the_kronecker_factor():
    model, batch = seeded(Language, False), sentences((4, 4), classes=7)
    batch["labels"][:, :3] = -100
    blocks = fit(model, [batch], "kron").posterior.summary.curvature
    assert [float(block.count) for block in blocks] == [2, 8, 2]  # query, value and head


def test_padding_does_not_count_in_a_model_with_one_output_per_row():
    class Pooled(Language):
        def forward(self, input_ids, attention_mask=None):
            return super().forward(input_ids, attention_mask)[:, 0]

    model, batch, labels = seeded(Pooled, False), sentences(), torch.tensor([1, 0, 6])
    rows = [own | {"labels": labels[k : k + 1]} for k, own in enumerate(unpadded(batch))]
    padded = fit(model, [batch | {"labels": labels}], "kron")
    assert_close(dense(padded), dense(fit(model, rows, "kron")))


def test_equal_weights_by_position_are_weights_by_row():
    model, batch, weight = seeded(Language), sentences(), torch.tensor([0.5, 2.0, 0.0])
    forms = weight, weight[:, None].expand(3, 5)
    assert_close(*(dense(fit_causal(model, [batch | {"sample_weight": w}], "kron")) for w in forms))


def test_sampled_outputs_are_unbiased_under_padding():
    model, batch = seeded(Language), sentences()
    exact, drawn = (
        dense(fit_causal(model, [batch], "kron", output_samples=k)) for k in (None, 400)
    )
    assert (exact - drawn).norm() < 0.08 * exact.norm()


def test_a_batch_without_labels_adds_nothing():
    model, batch = seeded(Language), sentences()
    empty = batch | {"labels": torch.full((3, 5), -100)}
    assert_close(
        dense(fit_causal(model, [empty, batch], "kron")), dense(fit_causal(model, [batch], "kron"))
    )


def test_a_label_of_255_points_to_ignore_index():
    batch = sentences()
    batch["labels"] = batch["labels"].where(batch["labels"] >= 0, 255).byte()
    with pytest.raises(InvalidValueError, match=r"has 255.*pass it as ignore_index"):
        fit(seeded(Language), [batch])


def test_another_ignore_index_may_be_a_class_and_none_ignores_nothing():
    model, batch = seeded(Language, False), sentences((5, 5), classes=3)
    laplace = fit(model, [batch], ignore_index=0)
    assert_fits(laplace, model, batch, token_loss(batch["labels"], ignore_index=0))
    with pytest.raises(InvalidValueError, match="range 0 to 6, but has -100"):
        fit(model, [sentences(classes=3)], ignore_index=None)


@pytest.mark.parametrize("classes", [1, 3])
@SUBSETS
def test_binary_labels_are_ignored_and_weighted_one_by_one(classes, subset):
    model, batch = seeded(Language, False, classes), sentences((4, 4))
    labels = torch.randint(2, (2, 4, classes)).double().where(torch.rand(2, 4, classes) > 0.3, -100)
    laplace = fit(
        model, [batch | {"labels": labels}], "full", subset, "binary", class_weight=[1, 4]
    )

    def loss(logits):
        own = functional.binary_cross_entropy_with_logits(
            logits, labels.clamp(min=0), pos_weight=torch.tensor(4.0), reduction="none"
        )
        return own[labels >= 0].sum()

    assert_fits(laplace, model, batch, loss)


@pytest.mark.parametrize("shape", [(2, 4), (2, 4, 3)])
@SUBSETS
def test_a_regression_takes_weights_by_position_and_keeps_a_target_of_minus_100(shape, subset):
    model, batch = seeded(Language, False, 3), sentences((4, 4))
    y, weight = torch.randn(2, 4, 3).double(), (torch.rand(shape) - 0.3).clamp(min=0).double()
    y[0, 0], weight[0, 0] = -100, 1
    batches = [batch | {"labels": y, "sample_weight": weight}]
    laplace = fit(model, batches, "full", subset, "regression", noise_variance=0.5)
    full = weight.reshape(2, 4, -1).expand(2, 4, 3)

    def loss(outputs):
        deviations = (0.5 / full[full > 0]).sqrt()
        return (
            -torch.distributions.Normal(outputs[full > 0], deviations).log_prob(y[full > 0]).sum()
        )

    assert_fits(laplace, model, batch, loss)
    with pytest.raises(InvalidValueError, match="give a sample_weight of 0"):
        fit(model, batches, likelihood="regression", ignore_index=-1)


@pytest.mark.parametrize("how", ["validation", "leave_one_out"])
@SUBSETS
def test_tuning_on_padded_batches_equals_tuning_on_their_rows(how, subset):
    model, batch = seeded(Language), sentences((5, 2, 4, 3, 5))
    with torch.no_grad():
        model.head.weight *= 8  # overconfident, so that the best prior is not the strongest
    laplace = fit_causal(model, [batch], "kron", subset)
    forms = [batch], [row | {"shift_labels": by_hand(row)["labels"]} for row in unpadded(batch)]
    assert_close(*(laplace.tune(**{how: own}).prior_precision for own in forms))
