"""Mistakes in how the optimizer is set up and driven."""

from torch import nn, optim
from torch.nn import functional as F
from torch.optim import lr_scheduler
from torch.utils.data import DataLoader, TensorDataset

from benchmarks.diagnosis.held_out import data, models
from benchmarks.diagnosis.held_out.loops import adam, fit, pretrained, sgd
from benchmarks.diagnosis.programs import faulty


@faulty("not_updating", layer="head")
def head_replaced_after_optimizer(seed, recorder):
    """The new head is attached after the optimizer has collected the parameters."""
    model = pretrained(models.ConvNet(), data.gratings)
    optimizer = adam(model, 3e-4)
    model.head = nn.Linear(32, 2)
    task = data.mapped(data.gratings, lambda x, y: (x, y % 2))
    return fit(recorder, model, optimizer, task, steps=120)


@faulty("not_updating", layer="rnn")
def hidden_state_detached_too_early(seed, recorder):
    """The state is detached before the head reads it, which cuts the LSTM off from the loss."""

    class Detaching(models.Forecaster):
        def forward(self, x):
            _, (hidden, _) = self.rnn(x)
            return self.head(hidden.detach()[-1])

    model = Detaching(nn.LSTM)
    return fit(recorder, model, adam(model, 1e-2), data.waves, F.mse_loss, tag="train/mse")


@faulty("not_updating", layer="embed")
def embedding_in_no_parameter_group(seed, recorder):
    """The embedding is filtered out of the weight-decay group and put in no other."""
    model = models.CharTransformer()
    parameters = [(n, p) for n, p in model.named_parameters() if not n.startswith("embed")]
    groups = [
        {"params": [p for _, p in parameters if p.ndim > 1], "weight_decay": 0.1},
        {"params": [p for _, p in parameters if p.ndim == 1], "weight_decay": 0.0},
    ]
    optimizer = optim.AdamW(groups, lr=3e-3)
    return fit(recorder, model, optimizer, data.prose(), steps=100, batch=16, clear=model.zero_grad)


@faulty("gradient_accumulating")
def zero_grad_forgotten(seed, recorder):
    """Nothing ever clears the gradients."""
    model = models.resnet()
    optimizer = adam(model, 1e-3)
    recorder.watch(model, optimizer)
    for _ in range(120):
        images, labels = data.gratings(32)
        loss = F.cross_entropy(model(images), labels)
        loss.backward()
        optimizer.step()
        recorder.log({"train/loss": loss})


@faulty("gradient_accumulating")
def zero_grad_once_an_epoch(seed, recorder):
    """The call to zero_grad is indented under the loop over epochs, not batches."""
    model = models.Tabular()
    optimizer = sgd(model, 0.01, 0)
    loader = DataLoader(TensorDataset(*data.clusters()(1280)), batch_size=32, shuffle=True)
    recorder.watch(model, optimizer)
    for epoch in range(5):
        optimizer.zero_grad()
        for inputs, labels in loader:
            loss = F.cross_entropy(model(inputs), labels)
            loss.backward()
            optimizer.step()
            recorder.log({"batch_loss": loss.item(), "epoch": epoch})


@faulty("gradient_accumulating", layer="head")
def only_encoder_cleared(seed, recorder):
    """The encoder's gradients are cleared, and the head's are not."""
    model = models.Forecaster()
    return fit(
        recorder, model, adam(model), data.waves, F.mse_loss, steps=150, clear=model.rnn.zero_grad
    )


@faulty("update_ratio")
def adam_rate_given_to_sgd(seed, recorder):
    """A fine-tuning rate for Adam is used to train from scratch with plain SGD."""
    model = models.ConvNet()
    return fit(recorder, model, sgd(model, 2e-5, 0), data.gratings)


@faulty("update_ratio")
def sgd_rate_given_to_adam(seed, recorder):
    """A transformer is trained by Adam at a rate of 0.3."""
    model = models.CharTransformer(norm_first=False)
    return fit(recorder, model, adam(model, 0.3), data.prose(), steps=120, batch=16)


@faulty("update_ratio")
def schedule_returns_rate_not_factor(seed, recorder):
    """LambdaLR is given the rate in place of a multiplier, so the rate is squared."""
    model = models.Tabular(1, activation=F.gelu)
    optimizer = optim.AdamW(model.parameters(), lr=5e-4)
    schedule = lr_scheduler.LambdaLR(optimizer, lambda step: 5e-4 * min(1, (step + 1) / 10))
    return fit(recorder, model, optimizer, data.surface(), F.mse_loss, schedule=schedule)
