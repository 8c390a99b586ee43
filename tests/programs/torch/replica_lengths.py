"""Each DataParallel replica trims its slice to its own longest row; the mask keeps the full width."""

import torch


class Attention(torch.nn.Module):
    def forward(self, scores, keep, lengths):
        longest = int(lengths.cpu().max())
        scores = scores[:, :, :longest, :longest].exp()
        return scores.masked_fill(keep == 0, -1e9)  # fault


lengths = torch.full((150,), 40)
lengths[10], lengths[140] = 54, 61
model = torch.nn.DataParallel(Attention().cuda())
model(torch.zeros(150, 8, 61, 61).cuda(), torch.ones(150, 1, 1, 61).cuda(), lengths.cuda())
