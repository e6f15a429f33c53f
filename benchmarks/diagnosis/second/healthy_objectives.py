"""Sound training on objectives whose losses do not fall like a classifier's."""

import torch
from torch import nn
from torch.nn import functional as F
from torch.optim import Adam

from benchmarks.diagnosis.programs import healthy
from benchmarks.diagnosis.second.data import (
    clusters,
    mapped,
    stream,
    surface,
    textures,
)
from benchmarks.diagnosis.second.loops import cross_entropy, descend, fit
from benchmarks.diagnosis.second.models import (
    Perceptron,
    mlp,
)


def adversarial(recorder, tags):
    """Train a GAN on a shifted Gaussian, logging the two losses under ``tags``."""
    generator, critic = mlp(4, 32, 2), mlp(2, 32, 32, 1, activation=lambda: nn.LeakyReLU(0.2))
    for_generator = Adam(generator.parameters(), 1e-3, betas=(0.5, 0.999))
    for_critic = Adam(critic.parameters(), 2e-3, betas=(0.5, 0.999))
    recorder.watch(generator, for_generator)
    recorder.watch(critic, for_critic)
    centre = torch.tensor([1.0, -1.0])
    for _ in range(300):
        real, fake = centre + 0.5 * torch.randn(64, 2), generator(torch.randn(64, 4))
        judged = F.softplus(-critic(real)).mean() + F.softplus(critic(fake.detach())).mean()
        descend(for_critic, judged)
        fooled = descend(for_generator, F.softplus(-critic(fake)).mean())
        recorder.log({tags[0]: fooled, tags[1]: judged})


@healthy()
def gan_at_equilibrium(seed, recorder):
    """Neither loss falls, and the generator's pass leaves gradients on the critic."""
    adversarial(recorder, ("loss/generator", "loss/discriminator"))


@healthy()
def gan_under_plain_tag(seed, recorder):
    """The generator's loss, which is not meant to fall, is logged as plain loss."""
    adversarial(recorder, ("loss", "d_loss"))


@healthy()
def policy_gradient(seed, recorder):
    """REINFORCE's loss wanders around zero, under the plain tag, while the reward rises."""
    policy, task, losses = mlp(20, 32, 5, activation=nn.Tanh), clusters(), []
    optimizer = Adam(policy.parameters(), 3e-3)
    recorder.watch(policy, optimizer)
    for states, best in stream(task, 300):
        choice = torch.distributions.Categorical(logits=policy(states))
        actions = choice.sample()
        rewards = (actions == best).float()
        loss = -(choice.log_prob(actions) * (rewards - rewards.mean())).mean()
        losses.append(descend(optimizer, loss - 0.01 * choice.entropy().mean()))
        recorder.log({"loss": losses[-1], "reward": rewards.mean()})
    return losses


@healthy()
def q_learning_in_a_corridor(seed, recorder):
    """The temporal-difference loss jumps whenever the target network is refreshed."""
    online, target, cells, losses = mlp(8, 48, 2), mlp(8, 48, 2), torch.eye(8), []
    optimizer = Adam(online.parameters(), 3e-3)
    recorder.watch(online, optimizer)
    for step in range(400):
        if step % 40 == 0:
            target.load_state_dict(online.state_dict())
        here, move = torch.randint(7, (32,)), torch.randint(2, (32,))
        there = (here + 2 * move - 1).clamp(min=0)
        with torch.no_grad():
            value = torch.where(there == 7, 1.0, 0.9 * target(cells[there]).amax(1))
            correct = online(cells[:7]).argmax(1).float().mean()
        q = online(cells[here]).gather(1, move[:, None]).squeeze(1)
        losses.append(descend(optimizer, F.smooth_l1_loss(q, value)))
        recorder.log({"td_loss": losses[-1], "optimal_actions": correct})
    return losses


@healthy()
def tasks_that_take_turns(seed, recorder):
    """Each step trains one of two heads, so the other has no gradient and the loss alternates."""
    model = nn.ModuleDict(
        {"body": mlp(20, 64, 32), "kind": nn.Linear(32, 5), "size": nn.Linear(32, 1)}
    )
    optimizer, losses = Adam(model.parameters(), 2e-3), []
    recorder.watch(model, optimizer)
    for step, (x, y) in enumerate(stream(clusters(), 300)):
        shared = F.relu(model["body"](x))
        if step % 2:
            name, loss = "kind", cross_entropy(model["kind"](shared), y)
        else:
            name, loss = "size", F.mse_loss(model["size"](shared), x[:, :4].sum(1, keepdim=True))
        losses.append(descend(optimizer, loss))
        recorder.log({"loss": loss, f"loss/{name}": loss})
    return losses


@healthy()
def autoencoder_of_binary_images(seed, recorder):
    """The output sigmoid is meant to saturate, since every pixel is zero or one."""
    model = mlp(64, 48, 8, 48, 64, activation=nn.ELU).append(nn.Sigmoid())
    task = mapped(textures(0.1), lambda x, y: ((x > 0).float().flatten(1),) * 2)
    optimizer = Adam(model.parameters(), 3e-3)
    return fit(recorder, model, optimizer, stream(task, 300), F.binary_cross_entropy)


@healthy()
def vae_with_annealed_prior(seed, recorder):
    """The KL term rises from zero and gains weight, while the reconstruction improves."""
    model = nn.ModuleDict({"encoder": mlp(20, 48, 8), "decoder": mlp(4, 48, 20)})
    optimizer, losses = Adam(model.parameters(), 3e-3), []
    recorder.watch(model, optimizer)
    for step, (x, _) in enumerate(stream(clusters(spread=0.5), 300)):
        mean, log_variance = model["encoder"](x).chunk(2, 1)
        code = mean + torch.randn_like(mean) * (log_variance / 2).exp()
        error = (model["decoder"](code) - x).square().sum(1).mean()
        kl = (mean.square() + log_variance.exp() - log_variance - 1).sum(1).mean() / 2
        losses.append(descend(optimizer, error + min(1, step / 200) * kl))
        recorder.log({"loss": losses[-1], "recon_loss": error, "kl_loss": kl})
    return losses


@healthy()
def likelihood_below_zero(seed, recorder):
    """A Gaussian negative log-likelihood crosses zero, and gradients grow as the fit sharpens."""

    def criterion(outputs, y):
        return F.gaussian_nll_loss(outputs[:, :1], y, F.softplus(outputs[:, 1:]) + 1e-3)

    model = Perceptron(10, 2, activation=torch.tanh)
    return fit(
        recorder, model, Adam(model.parameters(), 2e-3), stream(surface(), 350, 64), criterion
    )
