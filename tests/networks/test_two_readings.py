"""Batches and outputs that can be read in two ways are refused, and those with one way are not."""

import pytest
import torch
from at_defaults import assert_exact, fit, fit_jax, fitted_loss, randn
from positions import Language, seeded, sentences
from torch import nn
from torch.nn import functional
from torch_models import Custom

from bnn_adapters.torch import fit_laplace
from bnncore import BnnError

pytestmark = pytest.mark.filterwarnings("error::bnncore.BnnWarning")
X, Y, COUNTS = randn(12, 3), randn(12, 2, seed=1), torch.arange(12) % 3 + 1


def linear(then=lambda z: z, outputs=2):
    torch.manual_seed(0)
    return Custom(lambda m, x: then(m.a(x)), a=nn.Linear(3, outputs)).double()


@pytest.mark.parametrize("dtype", [torch.int64, torch.int32, torch.uint8], ids=str)
@pytest.mark.parametrize("kind", [tuple, list])
def test_a_third_item_of_whole_numbers_is_refused_with_both_other_forms(kind, dtype):
    with pytest.raises(BnnError, match="sample_weight") as refusal:
        fit(linear(), [kind((X, Y, COUNTS.to(dtype)))])
    assert "((" in str(refusal.value)  # as in ((x, mask), y)


def test_tokens_a_mask_and_labels_are_not_taken_for_labels_and_weights():
    with pytest.raises(BnnError, match="sample_weight"):
        fit(seeded(Language), [tuple(sentences((5, 5), classes=7).values())], "classification")


@pytest.mark.parametrize(
    "call",
    [
        lambda laplace, data: laplace.update(data),
        lambda laplace, data: laplace.tune(validation=data),
        lambda laplace, data: laplace.gauss_newton(data) @ laplace.mean,
    ],
    ids=["update", "tune", "gauss_newton"],
)
def test_later_batches_are_read_by_the_same_rule(call):
    laplace = fit(linear(), [(X, Y)])
    with pytest.raises(BnnError, match="sample_weight"):
        call(laplace, [(X, Y, COUNTS)])


@pytest.mark.parametrize(
    "batch",
    [(X, Y, COUNTS.double()), {"x": X, "y": Y, "sample_weight": COUNTS}],
    ids=["floats in a tuple", "whole numbers in a dict"],
)
def test_weights_with_one_reading_count(batch):
    model, names = linear(), ["a.weight", "a.bias"]
    assert_exact(fit(model, [batch]), model, X, 2 * X, names, weights=COUNTS[:, None])


@pytest.mark.parametrize("keys", [("labels", "label"), ("y", "target"), ("targets", "labels")])
def test_two_label_keys_are_refused(keys):
    model = Custom(lambda m, batch: m.a(batch["x"]), a=nn.Linear(3, 2)).double()
    with pytest.raises(BnnError) as refusal:
        fit(model, [{"x": X, "extra": X, keys[0]: Y, keys[1]: -Y}])
    assert all(f"'{key}'" in str(refusal.value).replace('"', "'") for key in keys)


def square(shape):
    outputs = torch.Size(shape).numel()
    return linear(lambda z: 3 * z.unflatten(1, shape), outputs)


def labels_for(*shape):
    return torch.randint(3, (12, *shape), generator=torch.Generator().manual_seed(0))


@pytest.mark.parametrize("shape", [(3, 3), (3, 3, 3), (2, 3, 3)], ids=str)
def test_labels_that_fit_two_axes_are_refused(shape):
    with pytest.raises(BnnError, match="class_axis"):
        fit(square(shape), [(X, labels_for(*shape[:-1]))], "classification")


@pytest.mark.parametrize("axis", [1, 2, -1])
def test_a_given_class_axis_decides(axis):
    model, labels = square((3, 3)), labels_for(3)
    laplace = fit(model, [(X, labels)], "classification", class_axis=axis)
    wanted = functional.cross_entropy(model(X).movedim(axis, 1), labels, reduction="sum")
    assert fitted_loss(laplace) == pytest.approx(wanted.item())


def test_a_square_batch_is_fine_once_another_has_shown_the_axis():
    model = seeded(nn.Linear, 2, 3)
    data = [(randn(12, length, 2), labels_for(length)) for length in (5, 3)]
    wanted = sum(functional.cross_entropy(model(x).mT, y, reduction="sum") for x, y in data)
    assert fitted_loss(fit(model, data, "classification")) == pytest.approx(wanted.item())


PROBABILITIES = {
    "a sigmoid by hand": ("binary", lambda z: 1 / (1 + (-z).exp())),
    "a ratio of exponentials": ("binary", lambda z: z.exp() / (1 + z.exp())),
    "a scaled tanh": ("binary", lambda z: (z.tanh() + 1) / 2),
    "a probit": ("binary", torch.special.ndtr),
    "a clamped sigmoid": ("binary", lambda z: z.sigmoid().clamp(1e-6, 1 - 1e-6)),
    "the mean of two sigmoids": ("binary", lambda z: (z.sigmoid() + (2 * z).sigmoid()) / 2),
    "one column of a softmax": ("binary", lambda z: z.softmax(1)[:, :1]),
    "a softmax by hand": ("classification", lambda z: z.exp() / z.exp().sum(1, keepdim=True)),
    "a smoothed softmax": ("classification", lambda z: z.softmax(1) + 1e-3),
    "a sigmoid for each class": ("classification", lambda z: 1 / (1 + (-z).exp())),
}
LOGITS = {
    "small ones between 0 and 1": ("binary", lambda z: 0.5 + z / 20),
    "the logit of a sigmoid": ("binary", lambda z: z.sigmoid().logit()),
    "gated ones": ("binary", lambda z: z * z.sigmoid()),
    "softly capped ones": ("classification", lambda z: 30 * (z / 30).tanh()),
    "log probabilities": ("classification", lambda z: z.log_softmax(1)),
}


def fit_classifier(likelihood, then):
    model = linear(then)
    labels = (randn(*model(X).shape) > 0).double() if likelihood == "binary" else COUNTS % 2
    return model, fit(model, [(X, labels)], likelihood, structure="full")


@pytest.mark.parametrize("name", PROBABILITIES)
def test_probabilities_are_refused_however_they_are_written(name):
    with pytest.raises(BnnError, match="logits"):
        fit_classifier(*PROBABILITIES[name])


@pytest.mark.parametrize("name", LOGITS)
def test_logits_are_not_taken_for_probabilities(name):
    model, laplace = fit_classifier(*LOGITS[name])
    assert_exact(laplace, model, X, 2 * X, ["a.weight", "a.bias"], likelihood=LOGITS[name][0])


@pytest.mark.parametrize("name", ["third item", "two keys", "two axes", "probabilities"])
def test_two_readings_are_refused_in_jax(jax, name):
    x, y, jnp = X.numpy(), randn(12, 9).numpy(), jax.numpy
    then, batch, likelihood, words = {
        "third item": (lambda z: z, (x, y, COUNTS.numpy()), "regression", "sample_weight"),
        "two keys": (lambda z: z, {"x": x, "labels": y, "target": -y}, "regression", "target"),
        "two axes": (
            lambda z: z.reshape(-1, 3, 3),
            (x, labels_for(3).numpy()),
            "classification",
            "class_axis",
        ),
        "probabilities": (lambda z: (jnp.tanh(z) + 1) / 2, (x, 1.0 * (y > 0)), "binary", "logits"),
    }[name]

    def apply(p, x):
        return then((x["x"] if isinstance(x, dict) else x) @ p["w"])

    with pytest.raises(BnnError, match=words):
        fit_jax(apply, {"w": jnp.asarray(randn(3, 9))}, [batch], likelihood)


@pytest.mark.parametrize("name", ["structur", "sample"])
def test_an_unknown_option_is_refused_by_name(name):
    with pytest.raises(TypeError, match=f"no option '{name}'. It has structure, "):
        fit(nn.Linear(2, 1).double(), [(randn(4, 2), randn(4, 1))], **{name: "full"})


@pytest.mark.parametrize("wants_dict", [False, True])
def test_a_dict_of_one_input_reaches_the_model_in_the_form_that_it_takes(wants_dict):
    class Whole(nn.Linear):
        def forward(self, sample):
            return super().forward(sample["features"])

    class Value(nn.Linear):
        def forward(self, batch):
            return super().forward(batch)

    model, x = (Whole if wants_dict else Value)(2, 1, bias=False), torch.tensor([[1.0, 2.0]] * 3)
    given = {"likelihood": "regression", "prior_precision": 1.0, "noise_variance": 1.0}
    laplace = fit_laplace(model, [{"features": x, "y": x[:, 0]}], **given)
    assert laplace.predict({"features": x}).variance[0].item() == pytest.approx(5 / 16)
