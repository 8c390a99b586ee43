"""DataParallel halves the batch; the recurrent state is still built for the whole batch."""

import torch

torch.backends.cudnn.enabled = False


class Context(torch.nn.Module):
    def __init__(self, batch):
        super().__init__()
        self.batch = batch
        self.rnn = torch.nn.LSTM(20, 300, batch_first=True)

    def forward(self, turns):
        state = torch.zeros(1, self.batch, 300, device=turns.device)
        return self.rnn(turns, (state, state))[0]  # fault


torch.nn.DataParallel(Context(128).cuda(), device_ids=[0, 1])(torch.zeros(128, 5, 20).cuda())
