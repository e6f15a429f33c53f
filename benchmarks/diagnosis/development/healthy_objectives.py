"""Healthy programs whose losses do not simply fall towards zero."""

import copy

import torch
from torch import nn
from torch.nn import functional as F
from torch.optim import Adam, AdamW

from benchmarks.diagnosis.development import data, models
from benchmarks.diagnosis.development.loops import fit
from benchmarks.diagnosis.programs import healthy


@healthy()
def gan(seed, recorder):
    """Neither loss falls, and the generator's backward pass also reaches the critic."""
    generator = models.mlp(8, 48, 48, 2)
    critic = models.mlp(2, 48, 48, 1, activation=lambda: nn.LeakyReLU(0.2))
    critic_optimizer = Adam(critic.parameters(), 1e-3, betas=(0.5, 0.999))
    generator_optimizer = Adam(generator.parameters(), 3e-4, betas=(0.5, 0.999))
    recorder.watch(critic, critic_optimizer)
    recorder.watch(generator, generator_optimizer)
    for _ in range(350):
        real = torch.tensor([1.0, -0.5]) + 0.6 * torch.randn(64, 2)
        fake = generator(torch.randn(64, 8))
        critic_optimizer.zero_grad()
        d_loss = F.softplus(-critic(real)).mean() + F.softplus(critic(fake.detach())).mean()
        d_loss.backward()
        critic_optimizer.step()
        generator_optimizer.zero_grad()
        g_loss = F.softplus(-critic(fake)).mean()
        g_loss.backward()
        generator_optimizer.step()
        distance = torch.dist(real.mean(0), fake.mean(0))
        recorder.log({"d_loss": d_loss, "g_loss": g_loss, "distance_of_means": distance})


@healthy()
def policy_gradient(seed, recorder):
    """The surrogate loss wanders about zero while the reward rises."""
    task, policy = data.table(seed, clusters=2), models.mlp(20, 64, 5, activation=nn.Tanh)
    optimizer = Adam(policy.parameters(), 2e-3)
    recorder.watch(policy, optimizer)
    for _ in range(350):
        states, best = task(32)
        choices = torch.distributions.Categorical(logits=policy(states))
        actions = choices.sample()
        rewards = (actions == best).float()
        loss = -(choices.log_prob(actions) * (rewards - rewards.mean())).mean()
        optimizer.zero_grad()
        (loss - 0.01 * choices.entropy().mean()).backward()
        optimizer.step()
        recorder.log({"loss": loss, "reward": rewards.mean()})


@healthy()
def q_learning(seed, recorder):
    """The temporal-difference loss jumps whenever the target network is refreshed."""
    online = models.mlp(8, 64, 2)
    target = copy.deepcopy(online).requires_grad_(False)
    optimizer = Adam(online.parameters(), 2e-3)
    recorder.watch(online, optimizer)
    cells = torch.eye(8)
    for step in range(400):
        states, actions = torch.randint(8, (64,)), torch.randint(2, (64,))
        reached = (states + 2 * actions - 1).clamp(0, 7)
        rewards = (reached == 7) + 0.1 * torch.randn(64)
        returns = rewards + 0.9 * target(cells[reached]).amax(1)
        values = online(cells[states]).gather(1, actions[:, None])[:, 0]
        loss = F.smooth_l1_loss(values, returns)
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        if step % 40 == 39:
            target.load_state_dict(online.state_dict())
        with torch.no_grad():
            towards_goal = online(cells).argmax(1).float().mean()
        recorder.log({"losses/td_loss": loss, "q_values": values.mean(), "optimal": towards_goal})


class VAE(nn.Module):
    def __init__(self):
        super().__init__()
        self.encoder = models.mlp(144, 64, 16)
        self.decoder = models.mlp(8, 64, 144)

    def forward(self, flat):
        mean, log_variance = self.encoder(flat).chunk(2, dim=1)
        code = mean + torch.randn_like(mean) * (log_variance / 2).exp()
        divergence = (mean.square() + log_variance.exp() - 1 - log_variance).sum(1).mean() / 2
        return self.decoder(code), divergence


@healthy()
def variational_autoencoder(seed, recorder):
    """The summed loss is in the hundreds, and its KL term rises as the code comes into use."""
    task, model = data.images(seed, noise=0.1), VAE()
    optimizer = Adam(model.parameters(), 1e-3)
    recorder.watch(model, optimizer)
    for _ in range(300):
        flat = task(48)[0].flatten(1)
        rebuilt, divergence = model(flat)
        error = 4 * (rebuilt - flat).square().sum(1).mean()
        loss = error + divergence
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        recorder.log({"loss": loss, "recon_loss": error, "kl_loss": divergence})


@healthy()
def negative_log_likelihood(seed, recorder):
    """A Gaussian likelihood's loss falls through zero, and its gradients grow as it does."""

    def criterion(output, targets):
        mean, spread = output.chunk(2, dim=1)
        return F.gaussian_nll_loss(mean, targets, F.softplus(spread))

    task, model = data.regression(seed), models.mlp(20, 64, 64, 2, activation=nn.SiLU)
    optimizer = AdamW(model.parameters(), 2e-3)
    batches = data.stream(task, 64)
    return fit(recorder, model, optimizer, batches, 400, criterion=criterion, validation=task(512))


@healthy()
def denoising_diffusion(seed, recorder):
    """Each batch draws its own noise level, so the loss swings widely as it falls."""

    def draw(n):
        rows, level = task(n)[0], 0.1 + 0.8 * torch.rand(())
        noise = torch.randn_like(rows)
        noisy = (1 - level).sqrt() * rows + level.sqrt() * noise
        return torch.cat([noisy, level.expand(n, 1)], dim=1), noise

    task = data.table(seed, noise=0.3, clusters=1)
    model = models.mlp(21, 96, 96, 20, activation=nn.SiLU)
    optimizer = AdamW(model.parameters(), 1e-3)
    return fit(recorder, model, optimizer, data.stream(draw, 64), 300, criterion=F.mse_loss)
