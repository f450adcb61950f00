"""Trains on the CPU, with OpenMP's threads and a DataLoader's forked workers."""

import threading

import torch

torch.manual_seed(1)
torch.set_num_threads(4)
print("OpenMP" in torch.__config__.parallel_info(), torch.cuda.is_available())
model = torch.nn.Conv2d(3, 8, 3)
for batch in torch.utils.data.DataLoader(torch.randn(16, 3, 64, 64), batch_size=8, num_workers=2):
    model(batch).square().mean().backward()
worker = threading.Thread(target=lambda: print(int(torch.ones(1 << 20).sum())))
worker.start()
worker.join()
print(f"gradient {model.weight.grad.norm():.3f}")
