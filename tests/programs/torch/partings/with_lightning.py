"""A Lightning job for torchrun. Its argument names the fault."""

import os
import sys

import lightning
import torch
import torchmetrics

fault = sys.argv[1]
rank = int(os.environ["RANK"])


class Stream(torch.utils.data.IterableDataset):
    def __iter__(self):
        return iter(torch.ones(7 if (fault, rank) == ("uneven", 1) else 6, 8))


class Model(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.net = torch.nn.Linear(8, 8)
        self.mean = torchmetrics.MeanSquaredError()

    def training_step(self, batch, index):
        output = self.net(batch)
        self.mean.update(output.detach(), batch)
        return output.sum()

    def on_train_batch_end(self, outputs, batch, index):
        if (fault, index) == ("save", 3) and self.trainer.is_global_zero:
            self.trainer.save_checkpoint("last.ckpt")  # at: save
        if (fault, index) == ("metric", 3) and self.trainer.is_global_zero:
            print(self.mean.compute())  # at: metric

    def on_train_epoch_end(self):
        self.log("error", self.mean.compute(), sync_dist=True)

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=0.1)


class Strategy(lightning.pytorch.strategies.DDPStrategy):
    def broadcast(self, obj, src=0):
        """Unpacking an object takes arithmetic on the GPU, which a simulated one does not do."""
        return obj


quiet = {"logger": False, "enable_checkpointing": False, "enable_progress_bar": False, "enable_model_summary": False}
trainer = lightning.Trainer(accelerator="cuda", devices=2, strategy=Strategy(), max_epochs=1, **quiet)
trainer.fit(Model(), torch.utils.data.DataLoader(Stream()))  # at: uneven
