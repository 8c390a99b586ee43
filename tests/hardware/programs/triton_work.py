"""A Triton kernel on whole numbers, whose results are exact."""

import json

import torch
import triton
import triton.language as tl


@triton.jit
def scale_and_add(source, target, count, block: tl.constexpr):
    offsets = tl.program_id(0) * block + tl.arange(0, block)
    inside = offsets < count
    tl.store(target + offsets, tl.load(source + offsets, mask=inside) * 3 + 1, mask=inside)


values = torch.arange(1000.0)
source = values.cuda()
target = torch.empty_like(source)
scale_and_add[(triton.cdiv(len(values), 128),)](source, target, len(values), block=128)
result = target.cpu()
print(json.dumps({"sum": result.sum().item(), "correct": torch.equal(result, values * 3 + 1)}))
