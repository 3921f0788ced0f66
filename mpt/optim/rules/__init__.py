"""The built-in optimizers, each a rule in plain torch."""
