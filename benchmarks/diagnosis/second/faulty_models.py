"""Mistakes in how a network is built, initialised or tied to its optimizer."""

from torch import nn
from torch.nn import functional as F
from torch.optim import SGD, Adam, AdamW

from benchmarks.diagnosis.programs import faulty
from benchmarks.diagnosis.second.data import (
    characters,
    clusters,
    epochs,
    mapped,
    reviews,
    stream,
    surface,
    textures,
    tones,
)
from benchmarks.diagnosis.second.loops import fit, pretrain
from benchmarks.diagnosis.second.models import (
    ConvNet,
    Perceptron,
    Recurrent,
    Transformer,
    initialise,
    mlp,
    numbered,
)


@faulty("vanishing_gradient", layer=numbered(10))
def ten_sigmoid_layers(seed, recorder):
    """A deep stack of sigmoids passes almost no gradient to its early layers."""
    model = mlp(20, *[32] * 10, 5, activation=nn.Sigmoid)
    return fit(recorder, model, SGD(model.parameters(), 0.1), stream(clusters(), 200))


@faulty("vanishing_gradient", layer=numbered(16))
def deep_cnn_without_shortcuts(seed, recorder):
    """Sixteen convolutions have neither shortcuts nor normalisation."""
    layers = [nn.Conv2d(1, 8, 3, stride=2, padding=1), nn.ReLU()]
    for _ in range(15):
        layers += [nn.Conv2d(8, 8, 3, padding=1), nn.ReLU()]
    model = nn.Sequential(*layers, nn.Flatten(), nn.Linear(128, 4))
    optimizer = SGD(model.parameters(), 0.01, momentum=0.9)
    return fit(recorder, model, optimizer, stream(textures(), 120, 16))


@faulty("dead_units", layer=["2", "3"])
def negative_bias_before_relu(seed, recorder):
    """A bias prior meant for the output is put on a hidden layer, whose ReLUs never fire."""
    model = mlp(20, 64, 64, 5)
    nn.init.constant_(model[2].bias, -4.6)
    return fit(recorder, model, Adam(model.parameters()), stream(clusters(), 200))


@faulty("dead_units", layer=["4", "5"])
def relu_on_negative_targets(seed, recorder):
    """The regression ends in a ReLU though its targets are negative, so the outputs die."""
    model = mlp(10, 48, 48, 8).append(nn.ReLU())
    task = mapped(surface(), lambda x, y: (x, -F.softplus(y + x[:, :8])))
    return fit(recorder, model, Adam(model.parameters(), 3e-3), stream(task, 200), F.mse_loss)


@faulty("saturated_activation", layer=["4", "5"])
def tanh_output_for_wide_targets(seed, recorder):
    """The network ends in a tanh though its targets lie around 20, so it pins at one."""
    model = mlp(10, 48, 48, 4).append(nn.Tanh())
    task = mapped(surface(), lambda x, y: (x, 20 + 3 * y + x[:, :4]))
    return fit(recorder, model, Adam(model.parameters(), 3e-3), stream(task, 200), F.mse_loss)


@faulty("saturated_activation", layer=["project", "squash"])
def summed_tokens_into_tanh(seed, recorder):
    """Long documents are pooled by sum instead of mean, which pins the tanh that follows."""
    model = nn.Sequential()
    model.add_module("words", nn.EmbeddingBag(1000, 32, mode="sum"))
    model.add_module("project", nn.Linear(32, 32))
    model.add_module("squash", nn.Tanh())
    model.add_module("head", nn.Linear(32, 2))
    return fit(recorder, model, Adam(model.parameters()), stream(reviews(length=400), 120, 16))


@faulty("not_updating", layer="head")
def head_replaced_after_optimizer(seed, recorder):
    """The classifier is replaced for fine-tuning after the optimizer was made."""
    model = pretrain(ConvNet(), stream(textures(), 60))
    optimizer = Adam(model.parameters())
    model.head = nn.Linear(32, 4)
    return fit(recorder, model, optimizer, stream(textures(), 150, 16))


@faulty("not_updating", layer="rnn")
def hidden_state_detached_too_early(seed, recorder):
    """The hidden state is detached before the head, not between batches."""

    class Detached(Recurrent):
        def forward(self, x):
            return self.head(self.rnn(x)[1][-1].detach())

    model = Detached(nn.GRU)
    return fit(recorder, model, Adam(model.parameters(), 5e-3), stream(tones(), 150))


@faulty("not_updating", layer="fc2")
def layer_skipped_by_typo(seed, recorder):
    """The second layer's result is assigned to a name that the head does not read."""

    class Mistyped(Perceptron):
        def forward(self, x):
            h = F.relu(self.fc1(x))
            x = F.relu(self.fc2(h))
            return self.fc3(h)

    model = Mistyped()
    return fit(recorder, model, SGD(model.parameters(), 0.05), stream(clusters(), 200))


@faulty("gradient_accumulating")
def zero_grad_forgotten(seed, recorder):
    """The loop never clears the gradients."""
    model = ConvNet()
    optimizer = Adam(model.parameters())
    return fit(recorder, model, optimizer, stream(textures(), 150, 16), clear=lambda: None)


@faulty("gradient_accumulating")
def zero_grad_once_an_epoch(seed, recorder):
    """The call to zero_grad is indented under the epoch, not the batch."""
    model, dataset, losses = Perceptron(10, 1), surface()(1280), []
    optimizer = SGD(model.parameters(), 0.005)
    recorder.watch(model, optimizer)
    for epoch in range(5):
        optimizer.zero_grad()
        for x, y in epochs(dataset, 1):
            loss = F.mse_loss(model(x), y)
            loss.backward()
            optimizer.step()
            recorder.log({"mse": loss, "epoch": epoch})
            losses.append(loss.item())
    return losses


@faulty("gradient_accumulating", layer="head")
def only_the_encoder_is_cleared(seed, recorder):
    """The encoder's zero_grad is called instead of the model's, so the head's gradients pile up."""
    model = Recurrent()
    optimizer = Adam(model.parameters(), 3e-3)
    return fit(recorder, model, optimizer, stream(tones(), 150), clear=model.rnn.zero_grad)


@faulty("poor_initialization", layer=["fc1", "fc2", "fc3"])
def standard_normal_weights(seed, recorder):
    """Weights are drawn from a unit normal, with no regard to fan-in."""
    model = initialise(Perceptron(), nn.init.normal_)
    return fit(recorder, model, Adam(model.parameters()), stream(clusters(), 200))


@faulty("poor_initialization", layer=numbered(5))
def every_weight_the_same(seed, recorder):
    """All weights start at one constant, so the units of a layer are copies of each other."""
    model = mlp(20, 48, 48, 5, activation=nn.Tanh)
    initialise(model, lambda weight: nn.init.constant_(weight, 0.01))
    return fit(recorder, model, SGD(model.parameters(), 0.05), stream(clusters(), 200))


@faulty("poor_initialization", layer=["tokens", "head"])
def head_tied_to_unit_embeddings(seed, recorder):
    """The head is tied to embeddings left at unit variance, so the first logits are huge."""
    model = Transformer(width=64, embedding_std=1.0, tied=True)
    return fit(recorder, model, AdamW(model.parameters()), stream(characters(), 100, 8))
