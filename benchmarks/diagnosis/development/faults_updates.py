"""Mistakes between the gradient and the weights."""

import copy

from torch import nn
from torch.nn import functional as F
from torch.optim import SGD, Adam, AdamW, RMSprop, lr_scheduler

from benchmarks.diagnosis.development import data, models
from benchmarks.diagnosis.development.loops import fit
from benchmarks.diagnosis.programs import faulty


@faulty("not_updating", layer="fc")
def head_replaced_after_optimizer(seed, recorder):
    """The optimizer was built before the new head was attached."""
    model = models.ResNet(classes=100)
    optimizer = SGD(model.parameters(), 0.05, momentum=0.9)
    model.fc = nn.Linear(16, 10)
    return fit(recorder, model, optimizer, data.stream(data.images(seed)), 150, tag="train_loss")


class DetachedFeatures(models.ConvNet):
    def forward(self, images):
        features = self.features(images).detach()
        return self.classifier(features.flatten(1))


@faulty("not_updating", layer={"features", "features.0", "features.3"})
def features_detached(seed, recorder):
    """A detach() left over from debugging cuts the convolutions off from the loss."""
    model = DetachedFeatures()
    optimizer = Adam(model.parameters(), 2e-3)
    return fit(recorder, model, optimizer, data.stream(data.images(seed)), 200, log="before")


@faulty("not_updating", layer="position")
def parameter_group_forgotten(seed, recorder):
    """The parameter groups list every part of the model but the position embedding."""
    model = models.GPT()
    groups = [
        {"params": [*model.blocks.parameters(), *model.head.parameters()], "weight_decay": 0.1},
        {"params": [*model.embedding.parameters(), *model.norm.parameters()], "weight_decay": 0},
    ]
    batches = data.stream(data.text(seed), 8)
    return fit(recorder, model, AdamW(groups, 3e-3), batches, 150, tag="train/loss", log_every=10)


@faulty("not_updating")
def model_copied_after_optimizer(seed, recorder):
    """The optimizer holds the parameters of the model that this one was copied from."""
    template = models.Recurrent(nn.GRU)
    optimizer = Adam(template.parameters(), 3e-3)
    return fit(recorder, copy.deepcopy(template), optimizer, data.stream(data.waves(seed)), 150)


@faulty("gradient_accumulating")
def no_zero_grad_sgd(seed, recorder):
    """zero_grad is never called, with plain SGD."""
    model = models.mlp(20, 64, 64, 5)
    batches = data.stream(data.table(seed))
    return fit(recorder, model, SGD(model.parameters(), 0.02), batches, 250, zero_grad=None)


@faulty("gradient_accumulating")
def no_zero_grad_clipped(seed, recorder):
    """zero_grad is never called, and clipping keeps the sum from growing."""
    model = models.GPT()
    optimizer = AdamW(model.parameters(), 2e-3)
    batches = data.stream(data.text(seed), 8)
    return fit(recorder, model, optimizer, batches, 150, zero_grad=None, clip=1.0, tag="train/loss")


@faulty("gradient_accumulating")
def zero_grad_once_an_epoch(seed, recorder):
    """zero_grad sits in the loop over epochs, not the one over batches."""

    def begin(step):
        if step % 40 == 0:
            optimizer.zero_grad()

    model = models.ConvNet()
    optimizer = Adam(model.parameters(), 1e-3)
    batches = data.epochs(data.images(seed)(40 * 32))
    return fit(recorder, model, optimizer, batches, 200, zero_grad=None, before_step=begin)


@faulty("gradient_accumulating", layer="head")
def only_encoder_cleared(seed, recorder):
    """The loop clears the gradients of the encoder and forgets the head."""
    model = models.Recurrent()
    optimizer = RMSprop(model.parameters(), 2e-3)
    options = {"zero_grad": None, "before_step": lambda _: model.rnn.zero_grad(), "log_every": 5}
    return fit(recorder, model, optimizer, data.stream(data.waves(seed)), 200, **options)


@faulty("update_ratio")
def adam_at_sgd_rate(seed, recorder):
    """Adam is given a rate of 0.5; batch norm keeps it from diverging."""
    model = models.ResNet()
    return fit(recorder, model, Adam(model.parameters(), 0.5), data.stream(data.images(seed)), 150)


@faulty("update_ratio")
def recurrent_rate_too_high(seed, recorder):
    """The rate is 3e-1 for 3e-3, so the language model thrashes at a poor loss."""
    model = models.RecurrentLM()
    optimizer = AdamW(model.parameters(), 3e-1)
    batches = data.stream(data.text(seed), 16)
    return fit(recorder, model, optimizer, batches, 200, tag="train/loss", clip=1.0)


@faulty("update_ratio")
def sgd_at_fine_tuning_rate(seed, recorder):
    """Plain SGD trains from scratch at 2e-5, a rate copied from an Adam fine-tuning recipe."""
    model = models.ConvNet()
    optimizer = SGD(model.parameters(), 2e-5)
    return fit(recorder, model, optimizer, data.stream(data.images(seed)), 250, zero_grad="last")


@faulty("update_ratio")
def rate_applied_twice(seed, recorder):
    """LambdaLR is given the rate itself, not a factor, so Adam runs at its square."""
    model = models.residual_mlp(1)
    optimizer = Adam(model.parameters(), 3e-4)
    scheduler = lr_scheduler.LambdaLR(optimizer, lambda step: 3e-4 * (1 - step / 600))
    options = {"criterion": F.mse_loss, "scheduler": scheduler, "tag": "training_loss"}
    return fit(recorder, model, optimizer, data.stream(data.regression(seed)), 300, **options)
