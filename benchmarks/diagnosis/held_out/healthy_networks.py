"""Healthy training of networks and inputs that look broken."""

import torch
from torch import nn, optim
from torch.nn import functional as F

from benchmarks.diagnosis.held_out import data, models
from benchmarks.diagnosis.held_out.loops import adam, fit, pretrained, sgd
from benchmarks.diagnosis.programs import healthy


def parity_of_orientation(size):
    images, labels = data.gratings(size)
    return images, labels % 2


@healthy()
def new_head_on_frozen_backbone(seed, recorder):
    """Only the head moves, though the optimizer holds every parameter."""
    model = pretrained(models.ConvNet(), data.gratings).requires_grad_(False)
    model.head = nn.Linear(32, 2)
    return fit(recorder, model, adam(model), parity_of_orientation, steps=150)


@healthy()
def gentle_backbone_fast_head(seed, recorder):
    """A pretrained backbone is tuned at a hundredth of the head's rate."""
    model = pretrained(models.resnet(), data.gratings, steps=60)
    model.fc = nn.Linear(12, 2)
    groups = [{"params": model[:-1].parameters(), "lr": 5e-5}, {"params": model.fc.parameters()}]
    return fit(recorder, model, optim.AdamW(groups, lr=5e-3), parity_of_orientation, steps=120)


@healthy()
def low_rank_adaptation(seed, recorder):
    """The base is frozen, and half of each adapter starts at zero."""
    model = pretrained(models.Tabular(), data.clusters()).requires_grad_(False)
    model.fc1, model.fc2 = models.LowRankAdapter(model.fc1), models.LowRankAdapter(model.fc2)
    optimizer = optim.AdamW([p for p in model.parameters() if p.requires_grad], lr=5e-3)
    return fit(recorder, model, optimizer, data.clusters(), tag="train/loss")


@healthy()
def language_model_adapted_to_a_chapter(seed, recorder):
    """A pretrained model starts near its final loss and improves slowly."""
    model = pretrained(models.CharTransformer(depth=1), data.prose(8000), steps=100)
    return fit(recorder, model, adam(model, 1e-3), data.prose(0, 8000), steps=150, clip=1.0)


@healthy()
def zero_initialised_residuals(seed, recorder):
    """Each block's last scale starts at zero, so its convolutions first get no gradient."""
    model = models.resnet()
    for block in (model.block1, model.block2):
        nn.init.zeros_(block.bn2.weight)
    return fit(recorder, model, sgd(model), data.gratings, steps=150)


@healthy()
def zero_initialised_output(seed, recorder):
    """The output layer starts at zero, as in diffusion models."""
    model = models.Tabular(1, activation=F.silu)
    nn.init.zeros_(model.out.weight)
    nn.init.zeros_(model.out.bias)
    return fit(recorder, model, adam(model), data.surface(), F.mse_loss)


@healthy()
def sparse_bag_of_words(seed, recorder):
    """Inputs are large integers, and a step touches few rows of the embedding."""
    bag = nn.EmbeddingBag(2000, 16, sparse=True, padding_idx=0)
    model = models.named(bag=bag, fc=nn.Linear(16, 2))
    optimizer = optim.Adagrad(model.parameters(), lr=0.2)
    return fit(recorder, model, optimizer, data.reviews(2000), steps=300, batch=64)


@healthy()
def masked_attention(seed, recorder):
    """Scores hold minus infinity on purpose, and the padding row never moves."""
    model, task = models.Sentiment(), data.reviews()
    return fit(
        recorder,
        model,
        adam(model, 1e-2),
        task,
        steps=300,
        validation=task,
        validation_tag="valid/loss",
    )


@healthy()
def tied_embeddings(seed, recorder):
    """Two layers share one small-valued matrix."""
    model = models.CharTransformer()
    nn.init.normal_(model.embed.weight, std=0.02)
    model.lm_head.weight = model.embed.weight
    return fit(recorder, model, adam(model, 2e-3), data.prose(), steps=140, batch=16, clip=1.0)


@healthy()
def autoencoder_of_binary_images(seed, recorder):
    """Pixels are 0 or 1, so a good sigmoid output sits at its limits."""
    glyphs = (torch.rand(12, 64) < 0.2).float()

    def task(size):
        clean = glyphs[torch.randint(12, (size,))]
        return clean * (torch.rand_like(clean) > 0.1), clean

    model = models.mlp(64, 48, 24, 48, 64, activation=nn.ELU).append(nn.Sigmoid())
    return fit(recorder, model, adam(model), task, F.binary_cross_entropy, steps=300, tag="recon")


@healthy()
def batch_norm_after_biased_layers(seed, recorder):
    """The biases before each batch norm get no gradient, and do no harm."""
    hidden = [
        part for n in (20, 48, 48) for part in (nn.Linear(n, 48), nn.BatchNorm1d(48), nn.ReLU())
    ]
    model = nn.Sequential(*hidden, nn.Linear(48, 5))
    return fit(recorder, model, sgd(model), data.clusters())


@healthy()
def pixels_in_unit_range(seed, recorder):
    """Images are scaled to between 0 and 1, and not centred."""
    model = models.ConvNet()
    task = data.mapped(data.gratings, lambda x, y: ((0.5 + x / 4).clamp(0, 1), y))
    return fit(recorder, model, adam(model, 2e-3), task, steps=250)


@healthy()
def deep_network_with_he_initialisation(seed, recorder):
    """Ten plain ReLU layers, scaled so that the signal survives them."""
    model = models.mlp(20, *[64] * 10, 5)
    for layer in models.linears(model):
        nn.init.kaiming_normal_(layer.weight, nonlinearity="relu")
        nn.init.zeros_(layer.bias)
    return fit(recorder, model, adam(model, 1e-3), data.clusters())
