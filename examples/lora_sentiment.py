"""Calibrate distilgpt2 after LoRA has overfitted it to sentiment. Needs transformers and peft."""

import argparse
from pathlib import Path

import peft
import torch
import transformers

from bnn_adapters.torch import fit_laplace
from bnncore import metrics

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("folder", type=Path, help="train.tsv and dev.tsv: a sentence, a tab, 0 or 1")
folder, name = parser.parse_args().folder, "distilbert/distilgpt2"
tokenizer = transformers.AutoTokenizer.from_pretrained(name, pad_token="<|endoftext|>")
answers = [token for (token,) in tokenizer([" bad", " good"]).input_ids]


def batches(file, start=0, stop=None):
    lines = (folder / file).read_text(encoding="utf-8").splitlines()
    chosen = torch.randperm(len(lines), generator=torch.Generator().manual_seed(0))[start:stop]
    rows = sorted((lines[k].split("\t") for k in chosen), key=lambda row: len(row[0]))
    for k in range(0, len(rows), 8):
        prompts = [f"{text} In short, the film is" for text, _ in rows[k : k + 8]]
        labels = torch.tensor([int(label) for _, label in rows[k : k + 8]])
        yield {**tokenizer(prompts, padding=True, return_tensors="pt"), "labels": labels}


train, held_out = list(batches("train.tsv", 0, 320)), list(batches("train.tsv", 320, 520))
torch.manual_seed(0)
lora = peft.LoraConfig(r=8, target_modules=["c_attn"], fan_in_fan_out=True)
model = peft.get_peft_model(transformers.AutoModelForCausalLM.from_pretrained(name), lora)
optimizer = torch.optim.Adam([p for p in model.parameters() if p.requires_grad], 2e-3)
for batch in (train[k] for _ in range(6) for k in torch.randperm(len(train))):
    logits = model(batch["input_ids"], attention_mask=batch["attention_mask"]).logits
    last = logits[range(len(logits)), batch["attention_mask"].sum(1) - 1][:, answers]
    optimizer.zero_grad()
    torch.nn.functional.cross_entropy(last, batch["labels"]).backward()
    optimizer.step()

outputs = {"output_position": "last", "output_classes": answers}
laplace = fit_laplace(model, train, likelihood="classification", subset="all", **outputs)
tuned = laplace.tune(validation=held_out)

test = list(batches("dev.tsv"))
labels = torch.cat([batch["labels"] for batch in test])
predictions = [laplace.predict(batch) for batch in test]
results = {
    "LoRA": torch.cat([own.mean for own in predictions]).softmax(1),
    "Default": torch.cat([own.probs for own in predictions]),
    "Held-out": torch.cat([tuned.predict(batch).probs for batch in test]),
}
for title, probs in results.items():
    loss, gap = metrics.log_loss(probs, labels), metrics.calibration_error(probs, labels)
    accuracy = (probs.argmax(1) == labels).float().mean()
    print(f"{title:8} log loss {loss:.3f}, calibration error {gap:.3f}, accuracy {accuracy:.3f}")
