"""A model's own loss says how its labels align. Without one, the caller does."""

import pytest
import torch
from at_defaults import close, fit, fit_jax, fitted_loss, randn
from language_models import (
    CAUSAL,
    ENCODER_DECODERS,
    KINDS,
    WORDS,
    WithLoss,
    following,
    hugging_face,
    own_loss,
    shared_model,
    summed_loss,
    tokens,
)
from positions import Language, seeded
from torch.nn import functional

import bnncore
from bnn_adapters.torch import attach
from bnncore import BnnError, metrics

pytestmark = pytest.mark.filterwarnings("error::bnncore.BnnWarning")
IDS, OTHER = tokens(), tokens(seed=1)


def classify(model, batches, **options):
    return fit(model, batches, "classification", **options)


def like(loss):
    """Hugging Face computes its losses in float32."""
    return pytest.approx(loss, rel=1e-5)


def score(laplace, inputs, labels):
    """The mean loss of a posterior that has no variance left, which must be the model's own."""
    prediction = laplace.with_prior(1e12).predict(inputs)
    return float(metrics.log_loss(prediction, labels, per_position=True))


def batch_of(form, model):
    mask = torch.arange(5) < torch.tensor([[5], [2], [4]])
    return {
        "its tokens": {"input_ids": IDS, "labels": IDS},
        "padded": {
            "input_ids": IDS * mask,
            "attention_mask": mask.long(),
            "labels": IDS.where(mask, -100),
        },
        "one changed label": {"input_ids": IDS, "labels": IDS.index_put(AT, (IDS[AT] + 1) % WORDS)},
        "other labels": {"input_ids": IDS, "labels": OTHER},
        "embeddings": {"inputs_embeds": model.get_input_embeddings()(IDS).detach(), "labels": IDS},
    }[form]


AT = torch.tensor(1), torch.tensor(2)


@pytest.mark.parametrize(
    "form", ["its tokens", "padded", "one changed label", "other labels", "embeddings"]
)
@pytest.mark.parametrize("kind", KINDS)
def test_the_fit_and_the_metrics_have_the_models_own_loss(kind, form):
    model = shared_model(kind)
    batch = batch_of(form, model)
    laplace = classify(model, [batch])
    assert fitted_loss(laplace) == like(own_loss(model, batch, kind in CAUSAL))
    assert score(laplace, batch, batch["labels"]) == like(model(**batch).loss.item())


@pytest.mark.parametrize("kind", ["gpt2", "masked bert", "t5"])
def test_a_tuple_batch_is_aligned_as_a_dict_is(kind):
    model = shared_model(kind)
    wanted = own_loss(model, {"input_ids": IDS, "labels": OTHER}, kind in CAUSAL)
    assert fitted_loss(classify(model, [(IDS, OTHER)])) == like(wanted)


@pytest.mark.parametrize("shifts", [False, True])
@pytest.mark.parametrize("labels", [IDS % 7, OTHER % 7], ids=["its tokens", "other labels"])
def test_any_model_with_a_loss_decides_whether_or_not_it_is_causal(labels, shifts):
    model, batch = seeded(WithLoss, shifts), {"input_ids": IDS % 7, "labels": labels}
    assert fitted_loss(classify(model, [batch])) == like(own_loss(model, batch, shifts))


@pytest.mark.filterwarnings("ignore:fan_in_fan_out")
@pytest.mark.parametrize(
    ("kind", "task"), [("gpt2", None), ("llama", "CAUSAL_LM"), ("t5", "SEQ_2_SEQ_LM")]
)
def test_a_peft_wrapper_is_aligned_as_its_model_is(kind, task):
    peft = pytest.importorskip("peft")
    config = peft.LoraConfig(r=1, init_lora_weights=False, task_type=task)
    model = peft.get_peft_model(hugging_face(kind), config).double().eval()
    batch = {"input_ids": IDS, "labels": OTHER}
    laplace = classify(model, [batch], subset="all")
    assert fitted_loss(laplace) == like(own_loss(model, batch, kind in CAUSAL))


@pytest.mark.parametrize("first", ["one token", "all ignored"])
def test_a_first_batch_with_nothing_to_score_does_not_decide(first):
    model, batch = shared_model("gpt2"), {"input_ids": IDS, "labels": OTHER}
    empty = {
        "one token": {"input_ids": IDS[:, :1], "labels": IDS[:, :1]},
        "all ignored": {"input_ids": IDS, "labels": torch.full_like(IDS, -100)},
    }[first]
    assert fitted_loss(classify(model, [empty, batch])) == like(own_loss(model, batch, True))


def test_one_token_rows_of_a_tagger_count():
    model, batch = shared_model("tagging bert"), {"input_ids": IDS[:, :1], "labels": IDS[:, :1]}
    assert fitted_loss(classify(model, [batch])) == like(own_loss(model, batch, False))


@pytest.mark.parametrize("kind", ["gpt2", "tagging bert"])
def test_the_loss_also_shows_the_class_axis_when_rows_are_as_long_as_the_vocabulary(kind):
    model, ids = shared_model(kind), tokens(length=WORDS)
    batch = {"input_ids": ids, "labels": ids}
    assert fitted_loss(classify(model, [batch])) == like(own_loss(model, batch, kind in CAUSAL))


@pytest.mark.parametrize("saved", [False, True], ids=["fitted", "attached"])
@pytest.mark.parametrize("kind", ["llama", "masked bert", "bart"])
def test_the_alignment_is_kept_for_metrics_and_updates(kind, saved, tmp_path):
    model, shifts = shared_model(kind), kind in CAUSAL
    first, later = {"input_ids": IDS, "labels": IDS}, {"input_ids": OTHER, "labels": IDS}
    laplace = classify(model, [first])
    if saved:
        bnncore.save(tmp_path / "posterior", laplace)
        laplace = attach(bnncore.load(tmp_path / "posterior"), model)
    inputs = later if kind in ENCODER_DECODERS else {"input_ids": OTHER}
    assert score(laplace, inputs, IDS) == like(model(**later).loss.item())
    log_prob = laplace.with_prior(1e12).predict(inputs).log_prob(IDS)
    assert -log_prob.sum().item() == like(own_loss(model, later, shifts))
    both = own_loss(model, first, shifts) + own_loss(model, later, shifts)
    assert fitted_loss(laplace.update([later])) == like(both)


def test_the_alignment_is_kept_for_tuning():
    model, ids = shared_model("gpt2"), tokens(rows=8, seed=2)
    # The model's own guesses, and some errors, so that the best prior is not at either end.
    guesses = model(ids).logits.argmax(-1).roll(1, 1)
    labels = guesses.where(torch.arange(8)[:, None] > 2, tokens(rows=8, seed=3))
    own = classify(model, [{"input_ids": IDS, "labels": IDS}])
    by_hand = classify(model, [{"input_ids": IDS, "labels": following(IDS)}], shift_labels=False)
    own = own.tune(validation=[{"input_ids": ids, "labels": labels}])
    by_hand = by_hand.tune(validation=[{"input_ids": ids, "labels": following(labels)}])
    close(own.predict(ids).probs, by_hand.predict(ids).probs, 1e-5)


@pytest.mark.parametrize("length", [5, 3], ids=["as long as the source", "shorter"])
@pytest.mark.parametrize("kind", ENCODER_DECODERS)
def test_a_decoder_is_fed_the_labels(kind, length):
    model, labels = shared_model(kind), tokens(length=length, seed=1)
    labels[0, -1] = -100
    batch = {"input_ids": IDS, "labels": labels}
    laplace = classify(model, [batch])
    close(laplace.predict(batch).mean, model(**batch).logits)
    given = batch | {"decoder_input_ids": model.prepare_decoder_input_ids_from_labels(labels)}
    close(laplace.predict(batch).variance, classify(model, [given]).predict(given).variance)


@pytest.mark.parametrize("kind", ENCODER_DECODERS)
def test_given_decoder_inputs_are_kept_and_a_prediction_needs_them_or_labels(kind):
    model = shared_model(kind)
    batch = {"input_ids": IDS, "decoder_input_ids": tokens(seed=2), "labels": OTHER}
    laplace = classify(model, [batch])
    assert fitted_loss(laplace) == like(own_loss(model, batch, False))
    for inputs in ({"input_ids": IDS}, IDS):
        with pytest.raises(BnnError, match="decoder_input_ids"):
            laplace.predict(inputs)


@pytest.mark.parametrize("beside", [{}, {"labels": IDS}], ids=["alone", "beside labels"])
@pytest.mark.parametrize("kind", CAUSAL)
def test_a_batchs_own_shift_labels_are_the_aligned_targets(kind, beside):
    model = shared_model(kind)
    laplace = classify(model, [{"input_ids": IDS, "shift_labels": OTHER} | beside])
    assert fitted_loss(laplace) == like(summed_loss(model(IDS).logits, OTHER))


@pytest.mark.parametrize(
    ("ids", "labels"),
    [(IDS, following(IDS)), (IDS[:, :-1], IDS[:, 1:])],
    ids=["the last is ignored", "cut from a longer text"],
)
def test_next_tokens_for_a_model_that_shifts_are_refused(ids, labels):
    with pytest.raises(BnnError, match="shift_labels"):
        classify(shared_model("gpt2"), [{"input_ids": ids, "labels": labels}])
    laplace = classify(shared_model("gpt2"), [{"input_ids": ids, "labels": ids}])
    with pytest.raises(BnnError, match="next tokens"):
        laplace.update([(ids, labels)])
    with pytest.raises(BnnError, match="next tokens"):
        laplace.predict(ids).log_prob(labels)


@pytest.mark.parametrize("causal", [True, False])
@pytest.mark.parametrize("form", ["tuple", "dict", "ignored prompt"])
def test_tokens_as_labels_of_a_model_without_a_loss_are_refused(form, causal):
    ids = IDS % 7
    batch = {
        "tuple": (ids, ids),
        "dict": {"input_ids": ids, "labels": ids},
        "ignored prompt": (ids, ids.where(torch.arange(5) > 1, -100)),
    }[form]
    with pytest.raises(BnnError, match="shift_labels"):
        classify(seeded(Language, causal), [batch])


@pytest.mark.parametrize("labels", [following(IDS % 7), OTHER % 7], ids=["next tokens", "tags"])
def test_other_labels_of_a_model_without_a_loss_stay_in_place(labels):
    model, ids = seeded(Language), IDS % 7
    laplace = classify(model, [(ids, labels)])
    assert fitted_loss(laplace) == like(summed_loss(model(ids), labels))
    # The fit has decided, so labels that later happen to be the tokens stay in place too.
    assert score(laplace, ids, ids) == like(summed_loss(model(ids), ids) / ids.numel())


@pytest.mark.parametrize("shift", [False, True])
@pytest.mark.parametrize("labels", [IDS % 7, following(IDS % 7)], ids=["tokens", "next tokens"])
@pytest.mark.parametrize("shifts", [None, False, True], ids=["no loss", "in place", "shifting"])
def test_the_argument_always_decides(shifts, labels, shift):
    model, ids = seeded(Language) if shifts is None else seeded(WithLoss, shifts), IDS % 7
    logits, aligned = getattr(model(ids), "logits", model(ids)), labels
    if shift:
        aligned = following(labels)
    laplace = classify(model, [{"input_ids": ids, "labels": labels}], shift_labels=shift)
    assert fitted_loss(laplace) == like(summed_loss(logits, aligned))
    wanted = summed_loss(logits, aligned) / (aligned != -100).sum().item()
    assert score(laplace, {"input_ids": ids}, labels) == like(wanted)


def test_tokens_as_labels_need_the_argument_in_jax(jax):
    table, head, ids = randn(WORDS, 4), randn(4, WORDS, seed=1), IDS.numpy()
    params = {"table": jax.numpy.asarray(table), "head": jax.numpy.asarray(head)}
    logits = table[IDS].cumsum(1).tanh() @ head

    def apply(p, ids):
        return jax.numpy.tanh(p["table"][ids].cumsum(1)) @ p["head"]

    for shift, aligned in ((False, IDS), (True, following(IDS))):
        laplace = fit_jax(apply, params, [(ids, ids)], "classification", shift_labels=shift)
        assert fitted_loss(laplace) == like(summed_loss(logits, aligned))
    with pytest.raises(BnnError, match="shift_labels"):
        fit_jax(apply, params, [(ids, ids)], "classification")


@pytest.mark.parametrize("smoothing", [0.0, 0.2])
def test_one_hot_and_smoothed_labels_are_shifted_too(smoothing):
    model, ids = seeded(Language), IDS % 7
    shares = (1 - smoothing) * functional.one_hot(ids, 7).double() + smoothing / 7
    wanted = functional.cross_entropy(
        model(ids).mT, following(ids), reduction="sum", label_smoothing=smoothing
    ).item()
    with pytest.raises(BnnError, match="shift_labels"):
        classify(model, [(ids, shares)])
    laplace = classify(model, [(ids, shares)], shift_labels=True)
    assert fitted_loss(laplace) == like(wanted)
    assert -laplace.with_prior(1e14).predict(ids).log_prob(shares).sum().item() == like(wanted)


def test_weights_move_with_their_labels():
    model, ids, weight = seeded(WithLoss, True), IDS % 7, randn(3, 5).abs()
    laplace = classify(model, [{"input_ids": ids, "labels": ids, "sample_weight": weight}])
    losses = functional.cross_entropy(model(ids).logits.mT, following(ids), reduction="none")
    assert fitted_loss(laplace) == like((weight.roll(-1, 1) * losses).sum().item())


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16], ids=str)
@pytest.mark.parametrize("kind", ["llama", "masked bert", "bart"])
def test_half_precision_is_aligned_too(kind, dtype):
    model, batch = hugging_face(kind).to(dtype), {"input_ids": IDS, "labels": IDS}
    wanted = own_loss(model, batch, kind in CAUSAL)
    assert fitted_loss(classify(model, [batch])) == pytest.approx(wanted, rel=0.01)


def test_a_loss_that_is_no_plain_cross_entropy_needs_the_argument():
    model, batch = seeded(WithLoss, True), {"input_ids": IDS % 7, "labels": OTHER % 7}
    wanted = own_loss(model, batch, True)
    model.register_forward_hook(lambda _, __, result: setattr(result, "loss", result.loss + 1))
    with pytest.raises(BnnError, match="shift_labels"):
        classify(model, [batch])
    assert fitted_loss(classify(model, [batch], shift_labels=True)) == like(wanted)
