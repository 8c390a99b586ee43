"""A job of Transformers' Trainer for torchrun. Its argument names the fault."""

import os
import sys

import torch
import transformers

fault = sys.argv[1]
rank = int(os.environ["RANK"])


class Model(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.net = torch.nn.Linear(8, 8)

    def forward(self, rows):
        return {"loss": self.net(rows).sum()}


def dataset(size):
    return [{"rows": torch.ones(8)}] * size


class Trainer(transformers.Trainer):
    def get_train_dataloader(self):
        return torch.utils.data.DataLoader(dataset(7 if (fault, rank) == ("uneven", 1) else 6))


class Callback(transformers.TrainerCallback):
    def on_step_end(self, args, state, control, **_):
        if (fault, state.global_step) == ("metric", 4) and state.is_world_process_zero:
            print(trainer.accelerator.gather_for_metrics(torch.ones(3, device="cuda")).sum())  # at: metric
        if (fault, state.global_step) == ("save", 4) and state.is_world_process_zero:
            trainer.save_model("saved")  # at: save


# Saving gathers nothing unless the model is sharded.
sharding = {"fsdp": "full_shard"} if fault == "save" else {}
arguments = transformers.TrainingArguments(
    "out", num_train_epochs=1, save_strategy="no", report_to=[], disable_tqdm=True, optim="sgd", **sharding
)
trainer = Trainer(Model(), arguments, train_dataset=dataset(6), callbacks=[Callback()])
trainer.train()  # at: uneven
