"""Tiny random language models, whose logits are large enough for a wrong alignment to show."""

import functools
from types import SimpleNamespace

import pytest
import torch
from positions import Language
from torch.nn import functional

WORDS = 9
_TOKENS = {"vocab_size": WORDS, "pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2}
_LAYERS = {"hidden_size": 4, "num_hidden_layers": 1, "num_attention_heads": 2}
_LAYERS |= {"intermediate_size": 6, "max_position_embeddings": 64, "initializer_range": 0.5}
_BART = {"d_model": 4, "max_position_embeddings": 16, "init_std": 0.5}
for _side in ("encoder", "decoder"):
    _BART |= {f"{_side}_layers": 1, f"{_side}_attention_heads": 2, f"{_side}_ffn_dim": 6}
_T5 = {"d_model": 4, "d_kv": 2, "d_ff": 6, "num_layers": 1, "num_heads": 2}
KINDS = {
    "gpt2": ("gpt2", "CausalLM", _LAYERS),
    "llama": ("llama", "CausalLM", _LAYERS),
    "masked bert": ("bert", "MaskedLM", _LAYERS),
    "tagging bert": ("bert", "TokenClassification", _LAYERS | {"num_labels": WORDS}),
    "bart": ("bart", "Seq2SeqLM", _BART),
    "t5": ("t5", "Seq2SeqLM", _T5 | {"decoder_start_token_id": 0}),
}
CAUSAL, ENCODER_DECODERS = ("gpt2", "llama"), ("bart", "t5")


def head_of(model):
    return model.get_output_embeddings() or model.classifier


def hugging_face(kind, seed=0):
    """A model in float64 and eval mode, with a head of its own."""
    transformers = pytest.importorskip("transformers")
    family, task, sizes = KINDS[kind]
    config = transformers.AutoConfig.for_model(family, **_TOKENS, **sizes)
    torch.manual_seed(seed)
    model = getattr(transformers, f"AutoModelFor{task}").from_config(config)
    head = head_of(model)
    head.weight = torch.nn.Parameter(0.7 * torch.randn_like(head.weight))
    return model.double().eval()


shared_model = functools.cache(hugging_face)


class WithLoss(Language):
    """A causal model, not from Hugging Face, whose own loss may or may not shift the labels."""

    def __init__(self, shifts):
        super().__init__(classes=7)
        self.shifts = shifts

    def forward(self, input_ids, attention_mask=None, labels=None):
        logits, loss = 3 * super().forward(input_ids, attention_mask), None
        if labels is not None:
            loss = functional.cross_entropy(logits.mT, following(labels) if self.shifts else labels)
        return SimpleNamespace(logits=logits, loss=loss)


def tokens(rows=3, length=5, seed=0, words=WORDS):
    """Tokens that are not special ones."""
    return torch.randint(3, words, (rows, length), generator=torch.Generator().manual_seed(seed))


def following(labels):
    """The label of each next position."""
    return functional.pad(labels[:, 1:], (0, 1), value=-100)


def summed_loss(logits, aligned):
    return functional.cross_entropy(logits.mT, aligned, reduction="sum").item()


def own_loss(model, batch, shifts):
    """The model's own loss, as a sum over the labels that it scores."""
    scored = following(batch["labels"]) if shifts else batch["labels"]
    return model(**batch).loss.item() * (scored != -100).sum().item()
