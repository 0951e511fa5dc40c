"""Labels that are a language model's own inputs are shifted, once."""

import pytest
import torch
from positions import (
    Language,
    assert_fits,
    by_hand,
    dense,
    fit,
    log_likelihood,
    seeded,
    sentences,
    token_loss,
)
from torch.nn import functional
from torch.testing import assert_close

import bnncore
from bnncore import BnnWarning, InvalidValueError, metrics

pytestmark = pytest.mark.filterwarnings("error::bnncore.BnnWarning")
SUBSETS = pytest.mark.parametrize("subset", ["last_layer", "all"])


@SUBSETS
@pytest.mark.parametrize("form", ["dict", "by hand", "tensor", "iterator"])
def test_a_causal_models_labels_are_shifted_once(form, subset):
    model, batch = seeded(Language), sentences()
    batches = {
        "dict": [batch],
        "by hand": [by_hand(batch)],
        "tensor": [(batch["input_ids"].numpy(), batch["labels"].tolist())],
        "iterator": iter([batch]),
    }[form]
    laplace = fit(model, batches, subset=subset)
    assert_fits(laplace, model, batch, token_loss(by_hand(batch)["labels"]))


@pytest.mark.parametrize("shift", [None, True])
@pytest.mark.parametrize("smoothing", [0.0, 0.2])
def test_one_hot_and_smoothed_labels_are_shifted_too(smoothing, shift):
    model, batch = seeded(Language), sentences((4, 4))
    logits = model(batch["input_ids"], batch["attention_mask"]).detach()
    classes = logits.shape[-1]
    shares = functional.one_hot(batch["labels"], classes).double()
    shares = (1 - smoothing) * shares + smoothing / classes
    wanted = functional.cross_entropy(
        logits.mT, by_hand(batch)["labels"], reduction="sum", label_smoothing=smoothing
    )
    laplace = fit(model, [batch | {"labels": shares}], shift_labels=shift)
    assert_close(-log_likelihood(laplace), wanted)
    assert_close(-laplace.with_prior(1e14).predict(batch).log_prob(shares).sum(), wanted)


def test_weights_move_with_their_labels():
    model, batch, weight = seeded(Language), sentences(), torch.rand(3, 5).double()
    laplace = fit(model, [batch | {"sample_weight": weight}])
    loss = token_loss(by_hand(batch)["labels"], weight.roll(-1, 1))
    assert_fits(laplace, model, batch, loss)


@pytest.mark.parametrize(("causal", "shift"), [(False, None), (True, False), (False, True)])
def test_a_model_that_looks_ahead_is_not_shifted_unless_asked(causal, shift):
    model, batch = seeded(Language, causal), sentences()
    laplace = fit(model, [batch], shift_labels=shift)
    labels = (by_hand(batch) if shift else batch)["labels"]
    assert_fits(laplace, model, batch, token_loss(labels))
    loss = metrics.log_loss(laplace.with_prior(1e14).predict(batch), batch["labels"])
    assert_close(3 * loss, -log_likelihood(laplace))


def test_a_model_that_copies_each_token_by_itself_is_not_shifted():
    model = seeded(lambda: torch.nn.Sequential(torch.nn.Embedding(7, 3), torch.nn.Linear(3, 7)))
    ids = sentences()["input_ids"]
    assert_fits(fit(model, [(ids, ids)], subset="1"), model, ids, token_loss(ids))


def test_batches_that_disagree_are_refused_but_a_repeated_token_is_no_disagreement():
    model, batch = seeded(Language), sentences()
    with pytest.raises(InvalidValueError, match=r"some batches, but not in others.*shift_labels"):
        fit(model, [batch, by_hand(batch)])
    same = {"input_ids": torch.full((1, 3), 2), "labels": torch.tensor([[2, 2, -100]])}
    batches = [by_hand(batch), same]
    assert_close(dense(fit(model, batches)), dense(fit(model, batches, shift_labels=False)))


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_a_causal_model_in_half_precision_is_shifted(dtype):
    class Weak(Language):
        def forward(self, ids):
            x = self.embed(ids)
            return self.head(x + 0.03 * x.cumsum(1))

    model, ids = seeded(Weak).to(dtype), sentences()["input_ids"]
    found, wanted = (fit(model, [(ids, ids)], subset="head", shift_labels=k) for k in (None, True))
    assert_close(log_likelihood(found), log_likelihood(wanted))


class Renamed(Language):
    def forward(self, tokens, mask=None):
        return super().forward(tokens, mask)


@pytest.mark.parametrize("names", [["tokens"], ["mask", "tokens"]])
def test_tokens_under_another_name_are_shifted(names):
    model, batch = seeded(Renamed), sentences()
    inputs = {"tokens": batch["input_ids"], "mask": batch["attention_mask"]}
    inputs = {name: inputs[name] for name in names}
    laplace = fit(model, [inputs | {"labels": batch["labels"]}])
    assert_fits(laplace, model, inputs, token_loss(by_hand(batch)["labels"]))


def test_padding_without_a_known_mask_does_not_make_a_model_look_causal():
    class Masked(Language):
        def forward(self, input_ids, mask):
            return super().forward(input_ids, mask)

    model, batch = seeded(Masked, False), sentences((2, 7, 5))
    batch["mask"] = batch.pop("attention_mask")
    batch["input_ids"] *= batch["mask"]
    assert_fits(fit(model, [batch]), model, batch, token_loss(batch["labels"]))


def test_the_placeholders_of_an_image_are_left_as_they_are():
    class Seeing(Language):
        def forward(self, input_ids):
            assert ((input_ids == 6).sum(1) == 4).all()
            return super().forward(input_ids)

    model, ids = seeded(Seeing), torch.tensor([[1, 6, 6, 6, 6, 3, 2]])
    batch = {"input_ids": ids, "labels": ids}
    assert_fits(fit(model, [batch]), model, batch, token_loss(by_hand(batch)["labels"]))


def test_an_input_token_that_is_no_class_does_not_stop_the_shift():
    model, labels = seeded(Language, True, 6), torch.tensor([[-100, 2, 3, 4]])
    batches = [{"input_ids": torch.tensor([[k, 2, 3, 4]]), "labels": labels} for k in (1, 6)]
    laplace, wanted = fit(model, batches), fit(model, batches, shift_labels=True)
    assert_close(log_likelihood(laplace), log_likelihood(wanted))
    assert_close(*(own.predict(batches[1]).log_prob(labels) for own in (laplace, wanted)))


def test_a_first_batch_of_one_token_is_not_left_unshifted():
    model, batches = seeded(Language), [sentences((1, 1)), sentences()]
    with pytest.raises(InvalidValueError, match=r"too short.*shift_labels=True"):
        fit(model, batches)
    assert_close(dense(fit(model, batches[::-1])), dense(fit(model, batches[1:])))


def test_data_of_single_tokens_must_say_whether_its_labels_shift():
    """That is also what one rank may hold, whatever the others have."""
    model, batch = seeded(Language), sentences((1, 1))
    with pytest.raises(InvalidValueError, match=r"no batch shows.*shift_labels=True"):
        fit(model, [batch])
    with pytest.warns(BnnWarning, match="no batch shows.*not shifted"):
        unnamed = fit(model, [(batch["input_ids"], batch["labels"])])
    assert_close(dense(unnamed), dense(fit(model, [batch], shift_labels=False)))


def test_labels_that_may_need_a_shift_but_get_none_warn():
    class Embedded(Language):
        def forward(self, inputs_embeds):
            return self.head(inputs_embeds.cumsum(1))

    model, batch = seeded(Language), sentences()
    batch["labels"][1, 2] = (batch["input_ids"][1, 2] + 1) % 7  # an end mark over the padding
    embedded = {"inputs_embeds": model.embed(batch["input_ids"]), "labels": batch["labels"]}
    for own, given in (model, batch), (seeded(Embedded), embedded):
        with pytest.warns(BnnWarning, match="not shifted. Pass shift_labels=True") as caught:
            fit(own, [given, given], subset="head")
        assert len(caught) == 1
        fit(own, [given], subset="head", shift_labels=False)


def test_the_metrics_shift_a_causal_models_labels_too():
    model, batch = seeded(Language), sentences()
    laplace = fit(model, [by_hand(batch)], "kron").with_prior(1e14)
    logits = model(batch["input_ids"], batch["attention_mask"]).detach()
    wanted = functional.cross_entropy(logits.mT, by_hand(batch)["labels"])
    for prediction in laplace.predict(batch), bnncore.to_backend(laplace.predict(batch), "torch"):
        for own in batch, by_hand(batch):
            assert_close(metrics.log_loss(prediction, own["labels"], per_position=True), wanted)
            assert_close(-prediction.log_prob(own["labels"]).sum() / 8, wanted)
