"""Staged unfreezing under DDP: torchrun --standalone --nproc-per-node 2 examples/ddp.py"""

import gc

import torch
import torch.distributed as dist
from torch import nn
from torch.nn.functional import mse_loss
from torch.nn.parallel import DistributedDataParallel

import freezable

model = nn.Sequential(nn.Linear(8, 8), nn.Tanh(), nn.Linear(8, 1))
optimizer = torch.optim.AdamW(freezable.param_groups(model), lr=0.01)
dist.init_process_group("gloo")
torch.manual_seed(dist.get_rank())
wrapped = DistributedDataParallel(model)

for stage in ("2", "*"):
    freezable.train_only(model, stage)  # on every rank; the wrapper follows
    for x in torch.randn(30, 16, 8):
        optimizer.zero_grad()
        mse_loss(wrapped(x), x[:, :1]).backward()
        optimizer.step()

    prints = [None] * dist.get_world_size()
    dist.all_gather_object(prints, freezable.fingerprint(model))
    if dist.get_rank() == 0:
        agree = all(other == prints[0] for other in prints)
        print(f"{freezable.num_trainable(model)} trainable, ranks agree: {agree}")

del wrapped
gc.collect()  # a wrapper that outlives its process group can abort the interpreter's exit
dist.destroy_process_group()
