"""A model that the script has built is passed to a trainer for prediction only."""

import logging
import warnings

import lightning as L
import torch

import coexist

logging.getLogger("lightning.pytorch").setLevel(logging.ERROR)
warnings.filterwarnings("ignore", module="lightning")


class Classifier(L.LightningModule):
    def __init__(self, width):
        super().__init__()
        self.save_hyperparameters()
        self.layer = torch.nn.Linear(2, width)

    def forward(self, x):
        return self.layer(x).softmax(dim=-1)


@coexist.task
def predict(model, rows):
    trainer = L.Trainer(logger=False, enable_progress_bar=False)
    return trainer.predict(model, torch.utils.data.DataLoader(rows, batch_size=2)), dict(model.hparams)


def main():
    L.seed_everything(0, verbose=False)
    predict(Classifier(3), torch.rand(3, 2))


if __name__ == "__main__":
    main()
