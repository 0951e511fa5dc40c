"""Each rank fits its shard, and all get the same posterior.

torchrun --nproc-per-node 2 --master-addr 127.0.0.1 examples/torchrun_laplace.py
"""

import torch
import torch.distributed as dist
from sklearn.datasets import load_digits
from torch import nn

from bnn_adapters.torch import fit_laplace

dist.init_process_group("gloo")
rank, size = dist.get_rank(), dist.get_world_size()
images, labels = load_digits(return_X_y=True)
x, y = torch.tensor(images / 16, dtype=torch.float32), torch.tensor(labels)

model = nn.Sequential(nn.Linear(64, 32), nn.ReLU(), nn.Linear(32, 10))
if rank == 0:  # in practice, every rank loads the same checkpoint
    optimizer = torch.optim.Adam(model.parameters(), 0.01)
    for _ in range(100):
        optimizer.zero_grad()
        nn.functional.cross_entropy(model(x), y).backward()
        optimizer.step()
for parameter in model.parameters():
    dist.broadcast(parameter.detach(), 0)

# Not a DistributedSampler: it pads the shards with repeated rows, which would count twice.
shard = zip(x[rank::size].split(256), y[rank::size].split(256), strict=True)
laplace = fit_laplace(
    model, shard, likelihood="classification", subset="all", group=dist.group.WORLD
)
print(f"rank {rank}: prior precision {laplace.prior_precision:.5f}\n", end="")
dist.destroy_process_group()
