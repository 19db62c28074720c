"""A `LightningModule` is fitted with a logger, a checkpoint and early stopping, and its metrics come back."""

# varies: *.ckpt
import logging
import warnings

import lightning as L
import torch
from lightning.pytorch.callbacks import EarlyStopping, ModelCheckpoint
from lightning.pytorch.loggers import CSVLogger
from torch.utils.data import DataLoader, TensorDataset

import coexist

logging.getLogger("lightning.pytorch").setLevel(logging.ERROR)
warnings.filterwarnings("ignore", module="lightning")


class Regressor(L.LightningModule):
    def __init__(self, rate):
        super().__init__()
        self.save_hyperparameters()
        self.layer = torch.nn.Linear(2, 1)

    def training_step(self, batch, _index):
        loss = torch.nn.functional.mse_loss(self.layer(batch[0]), batch[1])
        self.log("loss", loss)
        return loss

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), self.hparams.rate)


@coexist.task
def fit(rate, loader):
    L.seed_everything(0, verbose=False)
    checkpoint = ModelCheckpoint(monitor="loss")
    trainer = L.Trainer(
        max_epochs=2,
        logger=CSVLogger("logs"),
        log_every_n_steps=1,
        callbacks=[checkpoint, EarlyStopping("loss")],
        enable_progress_bar=False,
        enable_model_summary=False,
    )
    trainer.fit(Regressor(rate), loader)
    return trainer.callback_metrics, checkpoint.best_model_path


def main():
    _, path = fit(0.1, DataLoader(TensorDataset(torch.eye(2), torch.ones(2, 1))))
    model = Regressor.load_from_checkpoint(path)
    print(model.hparams, model.layer.weight.tolist())


if __name__ == "__main__":
    main()
