"""A script for the audit: two steps of flashoptim's AdamW, called as on a GPU."""

import flashoptim
import torch

model = torch.nn.Linear(1024, 1024, device="cuda", dtype=torch.bfloat16)
optimizer = flashoptim.FlashAdamW(model.parameters(), lr=1e-3)
for _ in range(2):
    model(torch.randn(8, 1024, device="cuda", dtype=torch.bfloat16)).square().mean().backward()
    optimizer.step()
    optimizer.zero_grad()
