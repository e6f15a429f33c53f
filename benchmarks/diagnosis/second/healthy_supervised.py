"""Sound supervised training that resembles a fault in some way."""

import torch
from torch import nn
from torch.nn import functional as F
from torch.optim import SGD, Adagrad, Adam, AdamW, RMSprop, lr_scheduler

from benchmarks.diagnosis.programs import healthy
from benchmarks.diagnosis.second.data import (
    characters,
    clusters,
    mapped,
    reviews,
    stream,
    surface,
    textures,
    tones,
)
from benchmarks.diagnosis.second.loops import cross_entropy, fit, pretrain
from benchmarks.diagnosis.second.models import (
    BagOfWords,
    ConvNet,
    Perceptron,
    Recurrent,
    ResNet,
    Transformer,
    initialise,
    mlp,
)


@healthy()
def frozen_backbone(seed, recorder):
    """Pretrained convolutions are frozen, yet handed to the optimizer with the rest."""
    model = pretrain(ConvNet(), stream(textures(), 60))
    model.requires_grad_(False)
    model.fc, model.head = nn.Linear(64, 32), nn.Linear(32, 4)
    return fit(recorder, model, Adam(model.parameters(), 3e-3), stream(textures(), 200))


@healthy()
def gentle_fine_tuning(seed, recorder):
    """A pretrained network adapts to a shifted sensor at a rate of 5e-5."""
    task, shift = clusters(), 0.8 * torch.randn(20)
    model = pretrain(Perceptron(), stream(task, 200))
    shifted = mapped(task, lambda x, y: (0.8 * (x + shift), y))
    optimizer = AdamW(model.parameters(), 5e-5)
    return fit(recorder, model, optimizer, stream(shifted, 400), validation=shifted(512), every=25)


@healthy()
def discriminative_rates(seed, recorder):
    """A pretrained body moves a hundred times more slowly than its new head."""
    model = pretrain(ResNet(), stream(textures(), 50, 16))
    model.head = nn.Linear(128, 4)
    body = [*model.stem.parameters(), *model.blocks.parameters()]
    optimizer = AdamW([{"params": body, "lr": 2e-5}, {"params": model.head.parameters()}], 2e-3)
    return fit(recorder, model, optimizer, stream(textures(), 140, 16))


@healthy()
def unfreezing_halfway(seed, recorder):
    """A new head is trained alone before the pretrained layers are released."""
    model, task = pretrain(Perceptron(), stream(clusters(), 100)), clusters()
    model.requires_grad_(False)
    model.fc3 = nn.Linear(64, 5)

    def batches():
        yield from stream(task, 120)
        model.requires_grad_(True)
        yield from stream(task, 150)

    return fit(recorder, model, Adam(model.parameters(), 2e-3), batches())


@healthy()
def long_warm_up_from_zero(seed, recorder):
    """The rate starts at exactly zero, rises for a third of the run and falls back to zero."""
    model = Transformer()
    optimizer = AdamW(model.parameters(), 5e-3, betas=(0.9, 0.95))
    schedule = lr_scheduler.LambdaLR(optimizer, lambda step: min(step / 50, (150 - step) / 100))
    return fit(recorder, model, optimizer, stream(characters(), 150, 8), schedule=schedule, clip=1)


@healthy()
def four_micro_batches(seed, recorder):
    """Gradients are accumulated on purpose, and every micro-batch's loss is logged."""
    model, losses = ConvNet(), []
    optimizer = Adam(model.parameters(), 2e-3)
    recorder.watch(model, optimizer)
    for count, (x, y) in enumerate(stream(textures(), 400, 8), 1):
        loss = cross_entropy(model(x), y)
        (loss / 4).backward()
        if count % 4 == 0:
            optimizer.step()
            optimizer.zero_grad(set_to_none=False)
        recorder.log({"train/loss": loss})
        losses.append(loss.item())
    return losses


@healthy()
def plateau_at_the_noise_floor(seed, recorder):
    """Training and validation loss converge early and then stay flat."""
    model, task = mlp(10, 32, 1, activation=nn.SiLU), surface(noise=0.5)
    optimizer = Adam(model.parameters(), 1e-2)
    schedule = lr_scheduler.MultiStepLR(optimizer, [200, 300])
    batches, held_out = stream(task, 400, 64), task(512)
    return fit(
        recorder, model, optimizer, batches, F.mse_loss, validation=held_out, schedule=schedule
    )


@healthy()
def one_example_at_a_time(seed, recorder):
    """Online learning gives losses that jump by orders of magnitude."""
    model = mlp(20, 32, 5)
    return fit(recorder, model, SGD(model.parameters(), 0.03), stream(clusters(), 400, 1))


@healthy()
def lstm_on_batches_of_four(seed, recorder):
    """A rare hard sequence stands far above a loss that is usually near zero."""
    model = Recurrent()
    return fit(recorder, model, Adam(model.parameters(), 5e-3), stream(tones(), 350, 4), clip=1.0)


@healthy()
def full_batch_least_squares(seed, recorder):
    """The same data gives nearly the same gradient at every step, until it shrinks to nothing."""
    model, dataset = nn.Linear(10, 1), surface(bend=torch.clone)(256)
    return fit(recorder, model, SGD(model.parameters(), 0.03), [dataset] * 300, F.mse_loss)


@healthy()
def logistic_regression_from_zero(seed, recorder):
    """A convex model starts at zero, on features that are mostly zeros with some ones."""
    model = initialise(nn.Linear(60, 1), nn.init.zeros_)
    task = mapped(clusters(60, 2), lambda x, y: ((x > 1).float(), y[:, None].float()))
    optimizer = SGD(model.parameters(), 0.3)
    return fit(recorder, model, optimizer, stream(task, 300), F.binary_cross_entropy_with_logits)


@healthy()
def zero_initialised_residuals(seed, recorder):
    """The head and each block's last scale start at zero, so early gradients are exactly zero."""
    model = ResNet()
    for layer in (model.head, *(block.bn2 for block in model.blocks)):
        nn.init.zeros_(layer.weight)
    optimizer = SGD(model.parameters(), 0.02, momentum=0.9, weight_decay=5e-4)
    return fit(recorder, model, optimizer, stream(textures(1.5), 150, 16))


@healthy()
def sparse_word_vectors(seed, recorder):
    """Most rows of the embedding get no gradient at a given step."""
    model = BagOfWords(sparse=True)
    with torch.sparse.check_sparse_tensor_invariants():
        return fit(recorder, model, Adagrad(model.parameters(), 0.2), stream(reviews(), 350))


@healthy()
def tied_embeddings(seed, recorder):
    """One small matrix serves as both embedding and head."""
    model, task = Transformer(tied=True), characters()
    optimizer = AdamW(model.parameters(), 3e-3)
    return fit(recorder, model, optimizer, stream(task, 220, 8), validation=task(32), every=20)


@healthy()
def bfloat16_autocast(seed, recorder):
    """The activations have only eight bits of precision."""

    class Mixed(Perceptron):
        def forward(self, x):
            with torch.autocast("cpu", torch.bfloat16):
                return super().forward(x)

    model = Mixed(activation=F.gelu)
    return fit(recorder, model, AdamW(model.parameters()), stream(clusters(), 200))


@healthy()
def cosine_restarts(seed, recorder):
    """The rate falls to nothing and jumps back every eighty steps, and the loss with it."""
    model = Perceptron(10, 1)
    optimizer = Adam(model.parameters(), 1e-2)
    schedule = lr_scheduler.CosineAnnealingWarmRestarts(optimizer, 80)
    return fit(recorder, model, optimizer, stream(surface(), 320), F.mse_loss, schedule=schedule)


@healthy()
def one_cycle_to_a_high_rate(seed, recorder):
    """SGD peaks at 0.2 with momentum, and ends at almost zero."""
    model = ResNet()
    optimizer = SGD(model.parameters(), 0.2, momentum=0.9, weight_decay=5e-4)
    schedule = lr_scheduler.OneCycleLR(optimizer, 0.2, total_steps=150)
    return fit(recorder, model, optimizer, stream(textures(1.5), 150), schedule=schedule, clip=1.0)


@healthy()
def twelve_relu_layers(seed, recorder):
    """A deep plain network with He initialisation has some silent units, and learns."""
    model = initialise(mlp(20, *[48] * 12, 5), nn.init.kaiming_normal_)
    return fit(recorder, model, Adam(model.parameters()), stream(clusters(), 200))


@healthy()
def eight_tanh_layers(seed, recorder):
    """A deep tanh network grows confident enough to use the ends of its range."""
    model = initialise(mlp(20, *[48] * 8, 5, activation=nn.Tanh), nn.init.xavier_uniform_)
    return fit(recorder, model, SGD(model.parameters(), 0.02, 0.9), stream(clusters(), 250))


@healthy()
def three_sigmoid_layers(seed, recorder):
    """Gradients shrink towards the input, but Adam makes up for it."""
    model = mlp(20, 48, 48, 48, 5, activation=nn.Sigmoid)
    return fit(recorder, model, Adam(model.parameters(), 5e-3), stream(clusters(), 350))


@healthy()
def bold_adam(seed, recorder):
    """Adam at 0.03 moves the weights a lot, and works."""
    model = mlp(20, 64, 5)
    return fit(recorder, model, Adam(model.parameters(), 0.03), stream(clusters(), 250, 64))


@healthy()
def rmsprop_at_its_default(seed, recorder):
    """RMSprop's first steps at 0.01 are very large, and the GRU learns all the same."""
    model = Recurrent(nn.GRU)
    return fit(recorder, model, RMSprop(model.parameters()), stream(tones(), 150), tags=["ce"])


@healthy()
def pixels_between_zero_and_one(seed, recorder):
    """Images are scaled to the unit interval without centring, and dropout inflates the loss."""
    task = mapped(textures(), lambda x, y: ((0.5 + 0.25 * x).clamp(0, 1), y))
    model = ConvNet()
    model.head = nn.Sequential(nn.Dropout(0.3), model.head)
    optimizer, tags = Adam(model.parameters(), 2e-3), ("Loss/train", "Loss/test")
    return fit(recorder, model, optimizer, stream(task, 220), validation=task(128), tags=tags)


@healthy()
def curriculum_of_noise(seed, recorder):
    """The examples get harder twice, and the loss steps up each time."""
    model, task = Perceptron(), clusters(spread=0.8)
    batches = [
        ((x + noise * torch.randn_like(x)) / (1 + noise**2) ** 0.5, y)
        for noise in (0.0, 0.7, 1.1)
        for x, y in stream(task, 100, 64)
    ]
    return fit(recorder, model, Adam(model.parameters()), batches)
