"""Tiny random Hugging Face models, on padded batches and against their own losses."""

import pytest
import torch
from positions import dense, log_likelihood, seeded, sentences, unpadded
from torch.testing import assert_close
from unit_level import fit_torch as fit_laplace

from bnn_adapters.torch.tap.interface import TorchTap

transformers, peft = pytest.importorskip("transformers"), pytest.importorskip("peft")
SIZES = {"vocab_size": 7, "hidden_size": 4, "num_hidden_layers": 1, "num_attention_heads": 2}
SIZES |= {"max_position_embeddings": 6, "bos_token_id": 0, "eos_token_id": 0}


def make(kind, task="CausalLM", **options):
    config = transformers.AutoConfig.for_model(kind, initializer_range=0.5, **SIZES, **options)
    return seeded(getattr(transformers, f"AutoModelFor{task}").from_config, config).eval()


def gauss_newton(model, batch, names):
    """From each labelled position's own gradients, with the labels where the model has them."""
    parameters = [p for name, p in model.named_parameters() if name in names]
    logits = model(**batch).logits[:, :-1][batch["labels"][:, 1:] != -100]
    total = 0
    for row in logits:
        rows = [torch.autograd.grad(x, parameters, retain_graph=True) for x in row]
        matrix = torch.stack([torch.cat([x.flatten() for x in own]) for own in rows])
        p = row.detach().softmax(0)
        total = total + matrix.T @ (p.diag() - p.outer(p)) @ matrix
    return total


@pytest.fixture(autouse=True)
def no_row_goes_alone(monkeypatch):
    monkeypatch.setattr(TorchTap, "_row_by_row", None)


@pytest.mark.filterwarnings("ignore:fan_in_fan_out")
@pytest.mark.parametrize("lora", [False, True], ids=["tied head", "LoRA"])
@pytest.mark.parametrize("kind", ["gpt2", "llama"])
def test_a_causal_model(kind, lora):
    model, batch = make(kind, tie_word_embeddings=True, intermediate_size=6), sentences()
    if lora:
        model = peft.get_peft_model(model, peft.LoraConfig(r=2, init_lora_weights=False)).double()
    options = {"likelihood": "classification", "subset": "all" if lora else "last_layer"}
    laplace = fit_laplace(model.eval(), [batch], structure="full", **options)
    # Llama's norms, and every model's loss, are computed in float32.
    assert_close(-log_likelihood(laplace) / 8, model(**batch).loss.double(), rtol=1e-6, atol=0)
    wanted = gauss_newton(model, batch, laplace.structures)
    assert_close(dense(laplace), wanted, rtol=0, atol=1e-5 * wanted.max())
    padded, apart = (
        fit_laplace(model, own, structure="kron", **options) for own in ([batch], unpadded(batch))
    )
    assert set(padded.structures.values()) == {"kron"}
    assert_close(dense(padded), dense(apart), rtol=0, atol=1e-5 * wanted.max())
    drawn = padded.predict(batch, weight_samples=2000, rng=0)
    assert_close(drawn.variance, padded.predict(batch).variance, rtol=0.15, atol=0)


@pytest.mark.parametrize(("task", "classes"), [("TokenClassification", 2), ("MaskedLM", None)])
def test_an_encoder_is_not_shifted_and_equals_its_unpadded_rows(task, classes):
    model, batch = make("bert", task, intermediate_size=6), sentences(classes=classes)
    padded, apart = (
        fit_laplace(model, own, likelihood="classification", subset="all")
        for own in ([batch], unpadded(batch))
    )
    assert_close(-log_likelihood(padded) / 11, model(**batch).loss)
    assert_close(dense(padded), dense(apart))
