"""Record a Lightning Trainer."""

import lightning
import torch
from torch import nn

import stepscope


class Regression(lightning.LightningModule):
    def __init__(self, rate):
        super().__init__()
        self.save_hyperparameters()
        self.network = nn.Sequential(nn.Linear(16, 64), nn.ReLU(), nn.Linear(64, 1))

    def training_step(self, inputs):
        loss = nn.functional.mse_loss(self.network(inputs), inputs.sin().sum(1, keepdim=True))
        self.log("train_loss", loss)
        return loss

    def configure_optimizers(self):
        return torch.optim.Adam(self.parameters(), self.hparams.rate)


torch.manual_seed(0)
callback = stepscope.callbacks.Lightning("runs/lightning")
trainer = lightning.Trainer(max_epochs=3, logger=False, callbacks=[callback])
trainer.fit(Regression(1e-2), torch.utils.data.DataLoader(torch.randn(4096, 16), 64))
