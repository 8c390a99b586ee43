"""A correct DataParallel training loop whose last batch is short and splits unevenly."""

import torch

net = torch.nn.Sequential(torch.nn.Linear(32, 64), torch.nn.LayerNorm(64), torch.nn.GELU(), torch.nn.Linear(64, 4))
model = torch.nn.DataParallel(net.cuda())
optimizer = torch.optim.Adam(model.parameters())
for rows in [64] * 9 + [37]:
    model(torch.randn(rows, 32).cuda()).square().mean().backward()
    optimizer.step()
    optimizer.zero_grad()
torch.cuda.synchronize()
