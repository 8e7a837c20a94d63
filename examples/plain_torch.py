"""Trains a Transformer, and knows nothing of torch_sgemm. Run it both ways:

python examples/plain_torch.py
torch-sgemm run --profile --verify examples/plain_torch.py
"""

import sys
import time

import torch
from torch import nn

if not torch.cuda.is_available():
    raise SystemExit("This example needs a CUDA GPU.")
steps = int(sys.argv[1]) if sys.argv[1:] else 150
torch.manual_seed(0)
with torch.device("cuda"):
    layers = (nn.TransformerEncoderLayer(1024, 16, 4096, batch_first=True) for _ in range(4))
    model, x = nn.Sequential(*layers), torch.randn(16, 1024, 1024)
optimizer = torch.optim.AdamW(model.parameters(), lr=1e-4)

start = time.perf_counter()
for _ in range(steps):
    optimizer.zero_grad()
    loss = nn.functional.mse_loss(model(x), x.sin())
    loss.backward()
    optimizer.step()
print(f"loss {loss.item():.5f} after {steps} steps, in {time.perf_counter() - start:.1f} s")
