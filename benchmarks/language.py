"""Language models, a tagger and a U-Net: padded batches, many outputs and maps of uncertainty.

The sentences are SST-2's, from the folder ``sst2`` in ``BNNCORE_DATA``.
"""

import argparse
import os
import runpy
import sys
from pathlib import Path

import peft
import torch
import transformers
from common import isolated, once, peak_memory, race, show
from scipy.optimize import minimize_scalar
from torch import nn

from bnn_adapters.torch import fit_laplace
from bnncore import metrics

DATA = Path(os.environ.get("BNNCORE_DATA", "")) / "sst2"
MODELS = {"distilgpt2": "distilbert/distilgpt2", "SmolLM2": "HuggingFaceTB/SmolLM2-135M-Instruct"}
CLASSES = {"likelihood": "classification", "prior_precision": 1.0, "progress": False}


def texts(count):
    lines = (DATA / "train.tsv").read_text(encoding="utf-8").splitlines()
    return [line.split("\t")[0] for line in lines[:count]]


def log_likelihood(laplace):
    summary = laplace.posterior.summary
    return float(summary.likelihood.log_likelihood(summary.totals, True))


def causal(name, subset):
    tokenizer = transformers.AutoTokenizer.from_pretrained(MODELS[name])
    tokenizer.pad_token = tokenizer.pad_token or tokenizer.eos_token
    collator = transformers.DataCollatorForLanguageModeling(tokenizer, mlm=False)
    rows = [tokenizer(text) for text in texts(32)]
    batches = list(torch.utils.data.DataLoader(rows, 8, collate_fn=collator))
    model = transformers.AutoModelForCausalLM.from_pretrained(MODELS[name], dtype=torch.float32)
    what = f"{name}, {'LoRA' if subset == 'all' else 'tied head'}"
    if subset == "all":
        torch.manual_seed(0)
        config = peft.LoraConfig(r=8, init_lora_weights=False, fan_in_fan_out=name == "distilgpt2")
        model = peft.get_peft_model(model, config).eval()
    seconds, laplace = once(
        lambda: fit_laplace(model, batches, subset=subset, output_samples=1, **CLASSES).tune(
            method="evidence"
        )
    )
    with torch.no_grad():
        own = sum(model(**b).loss.item() * int((b["labels"][:, 1:] != -100).sum()) for b in batches)
    kinds = ", ".join(sorted(set(laplace.structures.values())))
    show(f"{what}: fit and tune {len(laplace.mean):,} weights", f"{seconds:.1f} s; {kinds}")
    show(
        f"{what}: log-likelihood over its own loss, less 1",
        f"{-log_likelihood(laplace) / own - 1:.1e}",
    )
    x = {key: batches[0][key] for key in ("input_ids", "attention_mask")}
    ours, plain = race(
        lambda: laplace.predict(x, weight_samples=8, rng=0).variance,
        torch.no_grad()(lambda: model(**x).logits),
        rounds=3 if subset == "all" else 1,
    )
    found = f"{ours / plain:.1f} forward passes ({ours:.1f} s)"
    show(
        f"{what}: all variances, {tuple(x['input_ids'].shape)} tokens",
        found,
        "30" * (subset == "all"),
    )
    show(f"{what}: peak memory", f"{peak_memory() / 1e9:.1f} GB", "6")


def tagger():
    name = "dslim/bert-base-NER"
    tokenizer = transformers.AutoTokenizer.from_pretrained(name)
    model = transformers.AutoModelForTokenClassification.from_pretrained(name).double()
    rows = [dict(tokenizer(text)) for text in sorted(texts(40), key=len)[:12:3]]
    for row in rows:  # the model's own tags, and none for the tokens that open and close a row
        tags = model(torch.tensor([row["input_ids"]])).logits[0].argmax(1).tolist()
        row["labels"] = [-100, *tags[1:-1], -100]
    collator = transformers.DataCollatorForTokenClassification(tokenizer)
    for subset in (
        "last_layer",
        ["classifier", "bert.encoder.layer.11", "bert.encoder.layer.0.attention"],
    ):
        padded, apart = (
            fit_laplace(model, batches, subset=subset, **CLASSES)
            for batches in ([collator(rows)], [collator([row]) for row in rows])
        )
        vector = torch.randn(len(padded.mean), generator=torch.Generator().manual_seed(0)).double()
        first, second = padded.curvature @ vector, apart.curvature @ vector
        gaps = (
            (first - second).norm() / second.norm(),
            log_likelihood(padded) / log_likelihood(apart) - 1,
        )
        show(
            f"bert-base-NER, {len(padded.mean):,} weights: padded against unpadded",
            "curvature {:.0e}, log-likelihood {:.0e}".format(*gaps),
            "rounding",
        )


class UNet(nn.Module):
    def __init__(self, classes=4):
        super().__init__()

        def block(inputs, outputs):
            layers = nn.Conv2d(inputs, outputs, 3, padding=1), nn.BatchNorm2d(outputs), nn.ReLU()
            return nn.Sequential(*layers, nn.Conv2d(outputs, outputs, 3, padding=1), nn.ReLU())

        self.down = nn.ModuleList([block(3, 16), block(16, 32), block(32, 64)])
        self.widen = nn.ModuleList(nn.ConvTranspose2d(2 * k, k, 2, 2) for k in (32, 16))
        self.up = nn.ModuleList([block(64, 32), block(32, 16)])
        self.head = nn.Conv2d(16, classes, 1)

    def forward(self, x):
        skips = [self.down[0](x)]
        for layer in self.down[1:]:
            skips.append(layer(nn.functional.max_pool2d(skips[-1], 2)))
        x = skips.pop()
        for widen, layer in zip(self.widen, self.up, strict=True):
            x = layer(torch.cat([widen(x), skips.pop()], 1))
        return self.head(x)


def unet():
    torch.manual_seed(0)
    model, x, labels = UNet().eval(), torch.randn(8, 3, 128, 128), torch.randint(4, (8, 128, 128))
    for subset, draws in ("last_layer", None), ("all", 8):
        seconds, laplace = once(
            lambda subset=subset: fit_laplace(
                model, [(x, labels)], subset=subset, class_axis=1, output_samples=1, **CLASSES
            )
        )
        ours, plain = race(
            lambda own=laplace, draws=draws: (
                own.predict(x[:1], weight_samples=draws, rng=0).entropy
            ),
            torch.no_grad()(lambda: model(x[:1])),
        )
        found = f"{ours / plain:.1f} forward passes; fit {seconds:.1f} s"
        show(f"U-Net, {subset}, {draws or 'no'} draws: a map of 128 x 128", found, "30")


class Answers(nn.Module):
    """What laplace-torch needs: a module that takes a dict, and gives the answers' logits."""

    def __init__(self, model, answers):
        super().__init__()
        self.model, self.answers = model, answers

    def forward(self, batch):
        mask = batch["attention_mask"]
        logits = self.model(batch["input_ids"], attention_mask=mask).logits
        return logits[range(len(mask)), mask.sum(1) - 1][:, self.answers]


class Batches(list):
    """A list of batches with the ``dataset`` whose length laplace-torch reads."""

    @property
    def dataset(self):
        return range(sum(len(batch["labels"]) for batch in self))


def sentiment():
    import laplace

    sys.argv[1:] = [str(DATA)]
    own = runpy.run_path(str(Path(__file__).parents[1] / "examples" / "lora_sentiment.py"))
    model, labels = Answers(own["model"], own["answers"]).eval(), own["labels"]
    held_out, test = Batches(own["held_out"]), own["test"]

    def report(what, probs, target=""):
        loss, gap = metrics.log_loss(probs, labels), metrics.calibration_error(probs, labels)
        cut = 1 - loss / metrics.log_loss(own["results"]["LoRA"], labels)
        show(f"SST-2, {what}", f"loss {loss:.3f} (cut {cut:.0%}), calibration {gap:.3f}", target)

    report("bnncore, at its defaults", own["results"]["Default"])
    report("bnncore, with held-out rows", own["results"]["Held-out"], "a cut of 20%")
    with torch.no_grad():
        logits = torch.cat([model(batch) for batch in held_out])
    truth = torch.cat([batch["labels"] for batch in held_out])
    heat = min(
        torch.logspace(-1, 2, 301), key=lambda t: nn.functional.cross_entropy(logits / t, truth)
    )
    report(
        "temperature scaling", (torch.cat([p.mean for p in own["predictions"]]) / heat).softmax(1)
    )

    peer = laplace.Laplace(
        model, "classification", "all", "kron", backend=laplace.curvature.AsdlGGN
    )
    peer.fit(Batches(own["train"]))
    # Its own grid search takes the Jacobians anew for each prior, so they are taken once here.
    jacobians = [peer.backend.jacobians(batch)[0].detach() for batch in held_out]

    def loss(decades):
        peer.prior_precision = 10.0 ** float(decades)
        spread = torch.cat([peer.functional_variance(j).diagonal(0, 1, 2) for j in jacobians])
        shrunk = logits / (1 + torch.pi / 8 * spread).sqrt()
        return nn.functional.cross_entropy(shrunk, truth).item()

    # Each prior takes half a minute, which rules out a fine grid.
    best = minimize_scalar(loss, bounds=(-4, 6), method="bounded", options={"xatol": 0.1})
    peer.prior_precision = 10.0 ** float(best.x)
    report("laplace-torch", torch.cat([peer(batch) for batch in test]))


CASES = {
    **{f"{name}-lora": (causal, name, "all") for name in MODELS},
    **{f"{name}-head": (causal, name, "last_layer") for name in MODELS},
    "tagger": (tagger,),
    "unet": (unet,),
    "sentiment": (sentiment,),
}

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("cases", nargs="*", help=f"any of {list(CASES)}; the default is all")
    for case in parser.parse_args().cases or CASES:
        if case == "unet" or DATA.is_dir():
            isolated(*CASES[case])
        else:
            show(case, "skipped: BNNCORE_DATA has no folder sst2")
