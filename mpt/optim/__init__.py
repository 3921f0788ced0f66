"""The `torch.optim` protocol on top of the engine."""
