"""Fine-tuning the top of distilgpt2 on Python's reference manual."""

import torch
from torch.optim import AdamW

from benchmarks.diagnosis.development import data
from benchmarks.diagnosis.programs import faulty, healthy

NAME = "distilbert/distilgpt2"


def load(seed):
    """The model, with all but its last block frozen, and a task for it."""
    from transformers import AutoModelForCausalLM, AutoTokenizer

    tokens = AutoTokenizer.from_pretrained(NAME)(data.prose()[:3000], verbose=False).input_ids
    model = AutoModelForCausalLM.from_pretrained(NAME).train().requires_grad_(False)
    model.transformer.h[5].requires_grad_(True)
    return model, data.windows(seed, torch.tensor(tokens), 16)


def trainable(model):
    return [parameter for parameter in model.parameters() if parameter.requires_grad]


def fine_tune(recorder, model, optimizer, task):
    recorder.watch(model, optimizer)
    for _ in range(36):
        tokens, _ = task(4)
        loss = model(input_ids=tokens, labels=tokens, use_cache=False).loss
        loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        model.zero_grad()
        recorder.log({"train/loss": loss})


@healthy(needs="transformers")
def distilgpt2_last_block(seed, recorder):
    """Trained weights have uneven scales and outlying activations, and most are frozen."""
    model, task = load(seed)
    fine_tune(recorder, model, AdamW(trainable(model), 2e-4), task)


PARTS = [
    "ln_1",
    "attn",
    "attn.c_attn",
    "attn.c_proj",
    "ln_2",
    "mlp",
    "mlp.c_fc",
    "mlp.c_proj",
]
FIFTH_BLOCK = ["transformer.h.4", *(f"transformer.h.4.{part}" for part in PARTS)]


@faulty("not_updating", layer=FIFTH_BLOCK, needs="transformers")
def distilgpt2_unfrozen_too_late(seed, recorder):
    """One more block is unfrozen after the optimizer has been built."""
    model, task = load(seed)
    optimizer = AdamW(trainable(model), 2e-4)
    model.transformer.h[4].requires_grad_(True)
    fine_tune(recorder, model, optimizer, task)
