"""ResNet-50 and DistilBERT from Hugging Face: the cost of a prediction, and of large posteriors.

The images are noise and the sentences are put together from a few phrases: only cost is measured.
"""

import itertools

import torch
import transformers
from common import isolated, once, peak_memory, race, show
from torch import nn

from bnn_adapters.torch import fit_laplace

RESNET, DISTILBERT = (
    "microsoft/resnet-50",
    "distilbert/distilbert-base-uncased-finetuned-sst-2-english",
)


def images():
    model = transformers.AutoModelForImageClassification.from_pretrained(RESNET)
    return model, [
        {"pixel_values": torch.randn(8, 3, 224, 224), "labels": torch.randint(1000, (8,))}
        for _ in range(4)
    ]


def sentences():
    tokenizer = transformers.AutoTokenizer.from_pretrained(DISTILBERT)
    subjects = [
        "The film",
        "Its plot, for all the talk about it",
        "The acting",
        "The long second half",
    ]
    verdicts = [
        "is a delight",
        "is dull",
        "moved me more than I had thought it could",
        "never comes to life",
    ]
    endings = ["", ", and I said so to everyone that I met that week", " at times", ", I am afraid"]
    texts = [f"{s} {v}{e}." for s, e, v in itertools.product(subjects, endings, verdicts)]
    batches = [
        {
            **tokenizer(texts[k : k + 16], padding=True, return_tensors="pt"),
            "labels": torch.tensor([1, 0] * 8),
        }
        for k in range(0, 64, 16)
    ]
    return transformers.AutoModelForSequenceClassification.from_pretrained(DISTILBERT), batches


def last_layer(load):
    model, batches = load()
    laplace = fit_laplace(model, batches, likelihood="classification")
    x = {key: value for key, value in batches[0].items() if key != "labels"}
    forward = torch.no_grad()(lambda: model(**x).logits)
    torch.testing.assert_close(laplace.predict(x).mean, forward(), atol=1e-4, rtol=1e-4)
    ours, plain = race(lambda: laplace.predict(x).probs, forward, rounds=15)
    show(
        f"{type(model).__name__}: last layer, over a forward pass",
        f"{ours / plain:.2f} ({ours:.3f} s, {plain:.3f} s)",
        "1.15",
    )


def kronecker(lora):
    model, batches = sentences()
    subset = [name for name, module in model.named_modules() if isinstance(module, nn.Linear)]
    if lora:
        import peft

        config = peft.LoraConfig(r=8, target_modules=["q_lin", "v_lin"], init_lora_weights=False)
        model, subset = peft.get_peft_model(model, config), "all"
    seconds, laplace = once(
        lambda: fit_laplace(
            model,
            batches,
            likelihood="classification",
            subset=subset,
            prior_precision=1.0,
            progress=False,
        ).tune(method="evidence")
    )
    predicting, prediction = once(lambda: laplace.predict(batches[0]))
    assert set(laplace.structures.values()) == {"kron"}
    assert (prediction.variance > 0).all()
    layers = "LoRA" if lora else "all linear layers"
    what = f"DistilBERT, {layers}: {len(laplace.posterior.mean):,} parameters"
    show(
        what,
        f"{peak_memory() / 1e9:.1f} GB; fit {seconds:.1f} s; {predicting / 16:.2f} s per row",
        "fits in memory",
    )


if __name__ == "__main__":
    for load in (images, sentences):
        isolated(last_layer, load)
    for lora in (False, True):
        isolated(kronecker, lora)
