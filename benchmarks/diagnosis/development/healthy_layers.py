"""Healthy programs whose model or inputs might look like a mistake."""

import torch
from torch import nn
from torch.nn import functional as F
from torch.optim import SGD, Adagrad, Adam, AdamW, RMSprop, SparseAdam

from benchmarks.diagnosis.development import data, models
from benchmarks.diagnosis.development.loops import fit, pretrain
from benchmarks.diagnosis.programs import healthy


def pretrained_convnet(seed):
    """Trained on other classes, and given a fresh classifier."""
    model = pretrain(models.ConvNet(), data.stream(data.images(seed + 500)), 80)
    model.classifier = models.mlp(144, 64, 10)
    return model


@healthy()
def frozen_backbone(seed, recorder):
    """The convolutions are frozen, though the optimizer is given every parameter."""
    model = pretrained_convnet(seed)
    model.features.requires_grad_(False)
    return fit(recorder, model, Adam(model.parameters(), 1e-3), data.stream(data.images(seed)), 220)


@healthy()
def gradual_unfreezing(seed, recorder):
    """The backbone joins the optimizer at step 110, at a hundredth of the head's rate."""

    def begin(step):
        if step == 110:
            model.features.requires_grad_(True)
            optimizer.add_param_group({"params": model.features.parameters(), "lr": 1e-5})

    model = pretrained_convnet(seed)
    model.features.requires_grad_(False)
    optimizer = AdamW(model.classifier.parameters(), 1e-3)
    batches = data.stream(data.images(seed))
    return fit(recorder, model, optimizer, batches, 230, before_step=begin, tag="train_loss")


class LoRA(nn.Module):
    def __init__(self, base, rank=4):
        super().__init__()
        self.base = base
        self.down = nn.Linear(base.in_features, rank, bias=False)
        self.up = nn.Linear(rank, base.out_features, bias=False)
        nn.init.zeros_(self.up.weight)

    def forward(self, x):
        return self.base(x) + 2 * self.up(self.down(x))


@healthy()
def low_rank_adapters(seed, recorder):
    """Adapters start at zero on a frozen model, and teach it reversed text."""
    task = data.text(seed)
    model = pretrain(models.GPT(), data.stream(task, 8), 100).requires_grad_(False)
    for block in model.blocks:
        block.attention.qkv, block.mlp[2] = LoRA(block.attention.qkv), LoRA(block.mlp[2])
    optimizer = AdamW([each for each in model.parameters() if each.requires_grad], 3e-3)
    backwards = ((after.flip(1), before.flip(1)) for before, after in data.stream(task, 12))
    return fit(recorder, model, optimizer, backwards, 150, tag="train/loss")


@healthy()
def zero_initialised_residuals(seed, recorder):
    """Each block's last batch norm starts at zero, so its branch has no gradient at first."""
    model = models.ResNet()
    for block in model.blocks:
        nn.init.zeros_(block.bn2.weight)
    optimizer = SGD(model.parameters(), 0.1, momentum=0.9, weight_decay=1e-4)
    return fit(recorder, model, optimizer, data.stream(data.images(seed)), 200, zero_grad="last")


@healthy()
def zero_initialised_head(seed, recorder):
    """The output layer starts at zero, so nothing else has a gradient at the first step."""
    model = models.residual_mlp(1)
    for parameter in model[-1].parameters():
        nn.init.zeros_(parameter)
    batches = data.stream(data.regression(seed), 64)
    return fit(recorder, model, Adam(model.parameters(), 5e-4), batches, 160, criterion=F.mse_loss)


@healthy()
def gpt2_initialisation(seed, recorder):
    """Weights start at a deviation of 0.02, residual outputs lower, and the head is tied."""
    model = models.GPT(width=48)
    model.head.weight = model.embedding.weight
    for name, parameter in model.named_parameters():
        if parameter.dim() == 2:
            is_residual = name.endswith(("out.weight", "mlp.2.weight"))
            nn.init.normal_(parameter, std=0.01 if is_residual else 0.02)
        elif name.endswith("bias"):
            nn.init.zeros_(parameter)
    task, optimizer = data.text(seed), AdamW(model.parameters(), 2e-3)
    options = {"validation": task(32), "tag": "train/loss", "validation_tag": "val/loss"}
    return fit(recorder, model, optimizer, data.stream(task, 12), 220, clip=1.0, **options)


@healthy()
def deep_plain_network(seed, recorder):
    """Ten ReLU layers with no skips or norms, which He initialisation keeps trainable."""
    model = models.mlp(20, *[64] * 10, 5)
    for layer in model[::2]:
        nn.init.kaiming_normal_(layer.weight)
        nn.init.zeros_(layer.bias)
    batches = data.stream(data.table(seed), 64)
    return fit(recorder, model, Adam(model.parameters(), 1e-3), batches, 220, log="before")


@healthy()
def biases_before_batch_norm(seed, recorder):
    """Batch norm cancels the biases before it, whose gradients are only rounding error."""
    model = models.mlp(20, 64, 64, 5, norm=nn.BatchNorm1d)
    optimizer = SGD(model.parameters(), 0.05, momentum=0.9)
    return fit(recorder, model, optimizer, data.stream(data.table(seed), 64), 250, log_every=10)


@healthy()
def heavy_dropout(seed, recorder):
    """Dropout zeroes most outputs, and keeps the training loss above the validation loss."""
    task, model = data.table(seed), models.mlp(20, 128, 128, 5, dropout=0.5)
    optimizer = Adam(model.parameters(), 1e-3)
    return fit(recorder, model, optimizer, data.epochs(task(2048)), 400, validation=task(512))


@healthy()
def harder_validation_set(seed, recorder):
    """Validation images are grainier, so their loss ends above training's as both fall."""
    model, validation = models.ConvNet(), data.images(seed, noise=0.27)(512)
    optimizer = Adam(model.parameters(), 1e-3)
    batches = data.stream(data.images(seed))
    return fit(
        recorder, model, optimizer, batches, 180, validation=validation, validation_tag="test_loss"
    )


@healthy()
def confident_sigmoid(seed, recorder):
    """A binary classifier on separable data ends with its output sigmoid pinned at 0 and 1."""
    model = models.mlp(20, 64, 64, 1).append(nn.Sigmoid())
    task = data.mapped(data.table(seed, classes=2, noise=0.6), targets=lambda y: y[:, None].float())
    optimizer = Adam(model.parameters(), 1e-3)
    return fit(recorder, model, optimizer, data.stream(task, 64), 320, criterion=nn.BCELoss())


@healthy()
def sparse_embeddings(seed, recorder):
    """Most rows of the table get no gradient in any one step."""
    model = nn.Sequential(nn.EmbeddingBag(20_000, 16, sparse=True), nn.Linear(16, 4))
    optimizer = Adagrad(model.parameters(), 0.1)
    with torch.sparse.check_sparse_tensor_invariants(False):
        return fit(recorder, model, optimizer, data.stream(data.documents(seed)), 250)


class Factorisation(nn.Module):
    def __init__(self, users, items):
        super().__init__()
        self.users = nn.Embedding(users, 8, sparse=True)
        self.items = nn.Embedding(items, 8, sparse=True)
        for parameter in self.parameters():
            nn.init.normal_(parameter, std=0.1)

    def forward(self, pairs):
        return (self.users(pairs[0]) * self.items(pairs[1])).sum(1)


@healthy()
def matrix_factorisation(seed, recorder):
    """Inputs are ids in the hundreds, and the loss is flat for a while before it falls."""

    def draw(n):
        pairs = torch.randint(300, (2, n))
        return pairs, ratings[pairs[0], pairs[1]] + 0.2 * torch.randn(n)

    ratings, model = torch.randn(300, 4) @ torch.randn(4, 300) / 2, Factorisation(300, 300)
    optimizer = SparseAdam(model.parameters(), 1e-2)
    return fit(recorder, model, optimizer, data.stream(draw, 256), 400, criterion=F.mse_loss)


class Experts(nn.Module):
    def __init__(self, width, count=8):
        super().__init__()
        self.router = nn.Linear(width, count)
        self.experts = nn.ModuleList(models.mlp(width, 32, width) for _ in range(count))

    def forward(self, x):
        shares = self.router(x).softmax(1)
        weight, choice = shares.max(1, keepdim=True)
        load = F.one_hot(choice[:, 0], len(self.experts)).float().mean(0)
        self.imbalance = len(self.experts) * (load * shares.mean(0)).sum()
        mixed = torch.zeros_like(x)
        for index in choice.unique().tolist():
            rows = choice[:, 0] == index
            mixed[rows] = self.experts[index](x[rows])
        return x + weight * mixed


@healthy()
def mixture_of_experts(seed, recorder):
    """An expert that no row is routed to has no gradient in that step."""

    def criterion(logits, labels):
        return F.cross_entropy(logits, labels) + 0.05 * model[1].imbalance

    model = nn.Sequential(nn.Linear(20, 32), Experts(32), nn.Linear(32, 5))
    batches = data.stream(data.table(seed), 16)
    return fit(recorder, model, AdamW(model.parameters(), 3e-3), batches, 250, criterion=criterion)


@healthy()
def stacked_lstm(seed, recorder):
    """Gates squash, and the last backward direction's recurrent weights have nothing to do."""
    model = models.Recurrent(width=24, num_layers=2, bidirectional=True)
    batches = data.stream(data.waves(seed))
    return fit(recorder, model, Adam(model.parameters(), 3e-3), batches, 180, clip=1.0)


@healthy()
def gru_language_model(seed, recorder):
    """Inputs are token ids, and the loss falls quickly and then slowly."""
    task, model = data.text(seed), models.RecurrentLM(nn.GRU)
    options = {"validation": task(64), "tag": "training_loss", "validation_tag": "validation_loss"}
    optimizer = RMSprop(model.parameters(), 3e-3)
    return fit(recorder, model, optimizer, data.stream(task, 16), 220, **options)


@healthy()
def pixels_in_unit_range(seed, recorder):
    """Images are in 0..1 and not centred."""
    model = models.ConvNet()
    batches = data.stream(data.pixels(seed))
    return fit(recorder, model, Adam(model.parameters(), 2e-3), batches, 260, zero_grad="in_place")


@healthy()
def one_hot_inputs(seed, recorder):
    """Inputs are nearly all zero, and many of their columns always are."""
    task = data.mapped(
        data.text(seed, length=4),
        inputs=lambda tokens: F.one_hot(tokens, data.VOCABULARY).flatten(1).float(),
        targets=lambda tokens: tokens[:, -1],
    )
    model = models.mlp(4 * data.VOCABULARY, 64, data.VOCABULARY, activation=nn.Tanh)
    return fit(recorder, model, Adam(model.parameters(), 3e-3), data.stream(task, 64), 300)


@healthy()
def padded_documents(seed, recorder):
    """Half of each sequence is padding, which attention masks with minus infinity."""
    task = data.mapped(data.documents(seed), inputs=lambda words: F.pad(words + 1, (0, 12)))
    model = models.TextClassifier()
    optimizer = AdamW(model.parameters(), 2e-3)
    return fit(recorder, model, optimizer, data.stream(task), 160, tag="train/loss", log_every=5)
