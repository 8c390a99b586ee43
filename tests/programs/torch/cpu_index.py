"""The model is on the GPU; the batch was left on the CPU."""

import torch


class Encoder(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.table = torch.nn.Embedding(100, 16)

    def forward(self, token_ids):
        return self.table(token_ids)  # fault


encoder = Encoder().cuda()
batch = torch.randint(0, 100, (8, 12))
encoder(batch)
