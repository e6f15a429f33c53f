"""Healthy training with loops and objectives of other shapes."""

import torch
from torch import nn, optim
from torch.nn import functional as F
from torch.utils.data import DataLoader, TensorDataset

from benchmarks.diagnosis.held_out import data, models
from benchmarks.diagnosis.held_out.loops import adam, cross_entropy, evaluate, pretrained
from benchmarks.diagnosis.programs import healthy


def descend(optimizer, loss):
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()


@healthy()
def four_micro_batches(seed, recorder):
    """Gradients add up over four backward passes on purpose."""
    model, task = models.CharTransformer(depth=1), data.prose()
    optimizer = adam(model)
    recorder.watch(model, optimizer)
    for _ in range(80):
        total = 0.0
        for _ in range(4):
            tokens, following = task(4)
            loss = cross_entropy(model(tokens), following) / 4
            loss.backward()
            total += loss.item()
        optimizer.step()
        optimizer.zero_grad(set_to_none=False)
        recorder.log({"train/loss": total})


@healthy()
def bfloat16_autocast(seed, recorder):
    """Activations have only eight bits of precision."""
    model, task = models.Tabular(activation=F.gelu), data.clusters()
    optimizer = adam(model)
    recorder.watch(model, optimizer)
    for _ in range(150):
        inputs, labels = task(32)
        with torch.autocast("cpu", torch.bfloat16):
            loss = F.cross_entropy(model(inputs), labels)
        descend(optimizer, loss)
        recorder.log({"loss": loss})


@healthy()
def float16_with_loss_scaling(seed, recorder):
    """Scaled gradients are huge, and overflow until the scaler backs off."""
    model, task = models.mlp(20, 32, 1), data.surface()
    optimizer, scaler = adam(model), torch.amp.GradScaler("cpu", init_scale=2.0**18)
    recorder.watch(model, optimizer, scaler=scaler)
    for _ in range(200):
        inputs, targets = task(32)
        with torch.autocast("cpu", torch.float16):
            loss = F.mse_loss(model(inputs), targets)
        optimizer.zero_grad()
        scaler.scale(loss).backward()
        scaler.step(optimizer)
        scaler.update()
        recorder.log({"loss": loss, "loss_scale": scaler.get_scale()})


@healthy()
def epochs_with_a_short_last_batch(seed, recorder):
    """Each epoch ends on three rows, and validation is logged once an epoch."""
    model, task = models.Tabular(1, width=32), data.surface(0.2)
    optimizer, held_back = adam(model), task(256)
    loader = DataLoader(TensorDataset(*task(1603)), batch_size=32, shuffle=True)
    recorder.watch(model, optimizer)
    for epoch in range(6):
        for inputs, targets in loader:
            loss = F.smooth_l1_loss(model(inputs), targets)
            descend(optimizer, loss)
            recorder.log({"train_loss": loss})
        recorder.log({"val_loss": evaluate(model, held_back, F.smooth_l1_loss), "epoch": epoch})


@healthy()
def gradual_unfreezing(seed, recorder):
    """The backbone is frozen at first, and starts to move halfway."""
    model = pretrained(models.Tabular(), data.clusters()).requires_grad_(False)
    model.out = nn.Linear(64, 5)
    optimizer, task = adam(model, 2e-3), data.clusters()
    recorder.watch(model, optimizer)
    for step in range(200):
        if step == 100:
            model.requires_grad_(True)
        inputs, labels = task(32)
        loss = F.cross_entropy(model(inputs), labels)
        descend(optimizer, loss)
        recorder.log({"loss": loss})


@healthy()
def adversarial_pair(seed, recorder):
    """Neither loss of a GAN falls while its samples improve."""
    generator = models.mlp(4, 32, 32, 2, activation=nn.LeakyReLU)
    critic = models.mlp(2, 48, 48, 1, activation=lambda: nn.LeakyReLU(0.2))
    g_optimizer = optim.Adam(generator.parameters(), lr=5e-4, betas=(0.5, 0.999))
    d_optimizer = optim.Adam(critic.parameters(), lr=2e-3, betas=(0.5, 0.999))
    recorder.watch(generator, g_optimizer)
    recorder.watch(critic, d_optimizer)
    centre = torch.tensor([1.0, -0.5])
    for _ in range(300):
        real, fake = centre + 0.6 * torch.randn(64, 2), generator(torch.randn(64, 4))
        d_loss = F.softplus(-critic(real)).mean() + F.softplus(critic(fake.detach())).mean()
        descend(d_optimizer, d_loss)
        g_loss = F.softplus(-critic(fake)).mean()
        descend(g_optimizer, g_loss)
        recorder.log(
            {"d_loss": d_loss, "g_loss": g_loss, "mean_error": (fake.mean(0) - centre).norm()}
        )


@healthy()
def policy_gradient(seed, recorder):
    """The loss wanders around zero while the reward rises."""
    policy, task = models.mlp(20, 32, 5, activation=nn.Tanh), data.clusters()
    optimizer = adam(policy)
    recorder.watch(policy, optimizer)
    for _ in range(300):
        states, best = task(64)
        choice = torch.distributions.Categorical(logits=policy(states))
        actions = choice.sample()
        rewards = (actions == best).float()
        loss = -(choice.log_prob(actions) * (rewards - rewards.mean())).mean()
        descend(optimizer, loss - 0.01 * choice.entropy().mean())
        recorder.log({"policy_loss": loss, "reward": rewards.mean()})


@healthy()
def q_learning_in_a_corridor(seed, recorder):
    """The loss jumps whenever the target network is refreshed."""
    online, target, cells = models.mlp(8, 48, 2), models.mlp(8, 48, 2), torch.eye(8)
    optimizer = adam(online)
    recorder.watch(online, optimizer)
    for step in range(400):
        if step % 40 == 0:
            target.load_state_dict(online.state_dict())
        here, actions = torch.randint(7, (32,)), torch.randint(2, (32,))
        there = (here + 2 * actions - 1).clamp(min=0)
        with torch.no_grad():
            returns = torch.where(there == 7, 1.0, 0.9 * target(cells[there]).amax(1))
            optimal = online(cells[:7]).argmax(1).float().mean()
        loss = F.smooth_l1_loss(online(cells[here])[torch.arange(32), actions], returns)
        descend(optimizer, loss)
        recorder.log({"td_loss": loss, "optimal_actions": optimal})


@healthy()
def variational_autoencoder(seed, recorder):
    """The KL term rises as the code comes into use, and its weight is annealed upwards."""
    model = nn.ModuleDict({"encoder": models.mlp(20, 48, 8), "decoder": models.mlp(4, 48, 20)})
    optimizer, task = adam(model), data.clusters(0.5)
    recorder.watch(model, optimizer)
    for step in range(300):
        inputs, _ = task(64)
        mean, log_variance = model.encoder(inputs).chunk(2, 1)
        code = mean + (log_variance / 2).exp() * torch.randn_like(mean)
        error = (model.decoder(code) - inputs).square().sum(1).mean()
        kl = (mean.square() + log_variance.exp() - 1 - log_variance).sum(1).mean() / 2
        loss = error + min(1, step / 150) * kl
        descend(optimizer, loss)
        recorder.log({"loss": loss, "recon_loss": error, "kl_loss": kl})
