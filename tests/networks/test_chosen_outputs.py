"""A fit that keeps only one position or some classes."""

import pytest
import torch
from positions import (
    Language,
    assert_fits,
    covariance,
    dense,
    fit,
    jacobian,
    seeded,
    sentences,
    token_loss,
)
from torch.testing import assert_close

import bnncore
from bnn_adapters.torch import attach
from bnncore import InvalidValueError, ShapeError

pytestmark = pytest.mark.filterwarnings("error::bnncore.BnnWarning")
SUBSETS = pytest.mark.parametrize("subset", ["last_layer", "all"])


@SUBSETS
@pytest.mark.parametrize(
    ("position", "classes"), [("last", None), ("last", [5, 0, 2]), (1, [6, 3]), (None, [4, 1])]
)
def test_chosen_outputs_are_those_of_a_model_that_gives_only_them(
    position, classes, subset, tmp_path
):
    model, batch = seeded(Language), sentences()
    index = {"last": torch.tensor([4, 1, 3]), 1: torch.tensor([1, 1, 1])}.get(position)

    def choose(x):
        x = x if position is None else x[torch.arange(3), index][:, None]
        return x if classes is None else x[:, :, classes]

    labels = torch.randint(2, (3, 1 if position else 5))
    batch["labels"] = labels[:, 0] if position else labels
    options = {"output_position": position, "output_classes": classes}
    laplace = fit(model, [batch], subset=subset, **options)
    assert_fits(laplace, model, batch, lambda logits: token_loss(labels)(choose(logits)))
    assert_close(laplace.gauss_newton([batch]) @ laplace.mean, laplace.curvature @ laplace.mean)
    assert_close(dense(laplace.update([batch])), 2 * dense(laplace))

    bnncore.save(tmp_path / "posterior", laplace)
    again = attach(bnncore.load(tmp_path / "posterior"), model)
    values, joint = covariance(laplace, model, batch, choose)
    for own in laplace, again, bnncore.convert(laplace, dtype=torch.float64):
        prediction = own.predict(batch, joint=True)
        assert_close(prediction.mean, values.squeeze(1))
        assert_close(prediction.covariance, joint)
        assert_close(own.predict(batch).variance.flatten(), joint.diagonal())
    change = (laplace.sample(2, rng=0) - laplace.mean).T
    wanted = values[..., None] + choose(jacobian(model, batch, laplace.structures)[1]) @ change
    assert_close(laplace.sample_functions(2, rng=0)(batch), wanted.squeeze(1).movedim(-1, 0))


def test_the_last_token_is_found_under_padding_at_the_start():
    model, batch = seeded(Language), {key: x.flip(1) for key, x in sentences().items()}
    batch["labels"] = torch.tensor([1, 2, 3])
    forms = (fit(model, [batch], output_position=own) for own in ("last", -1))
    assert_close(*map(dense, forms))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"output_position": "last"}, "attention_mask.*output_position=-1"),
        ({"output_position": "first"}, '"last" or an integer'),
        ({"output_position": 5}, "there are 5 positions"),
        ({"output_position": 0, "output_classes": [5, 6]}, "an index into that list"),
        ({"output_classes": [1, 7]}, "has the index 7"),
        ({"output_classes": [1, 1]}, "an index twice"),
        ({"output_classes": ["yes", "no"]}, "a list of indices"),
        ({"output_position": 0, "class_weight": [1, 2]}, "2 entries, but there are 7"),
        ({"class_weight": {0: 1}}, "one number per class"),
        ({"class_axis": 3}, "class_axis is 3"),
        ({"class_axis": 0}, "axis of the rows"),
        ({"shift_labels": "yes"}, "True, False or None"),
        ({"output_position": 0, "shift_labels": True}, "shift_labels needs outputs"),
    ],
)
def test_options_that_do_not_fit_are_refused_by_name(options, message):
    batch = sentences()["input_ids"], torch.tensor([5, 6, 5])
    with pytest.raises((InvalidValueError, ShapeError), match=message):
        fit(seeded(Language), [batch], **options)


def test_a_weight_of_another_shape_is_refused_with_the_shapes_that_fit():
    with pytest.raises(ShapeError, match=r"\(3,\) for each row or \(3, 5\) for each position"):
        fit(seeded(Language), [sentences() | {"sample_weight": torch.ones(5)}])
