"""Record a Hugging Face Trainer, which teaches a tiny GPT-2 to count."""

import torch
from transformers import GPT2Config, GPT2LMHeadModel, Trainer, TrainingArguments

import stepscope

torch.manual_seed(0)
model = GPT2LMHeadModel(GPT2Config(vocab_size=64, n_embd=32, n_layer=2, n_head=2))
rows = [{"input_ids": row, "labels": row} for row in torch.arange(64).unfold(0, 16, 1)]
arguments = TrainingArguments("checkpoints", max_steps=100, learning_rate=3e-3, report_to="none")

callback = stepscope.callbacks.Transformers("runs/transformers")
Trainer(model, arguments, train_dataset=rows, callbacks=[callback]).train()
