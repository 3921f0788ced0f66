"""From an update rule in plain torch to the shared code that both back ends compile.

`tracing` runs the rule on `tracers` and records a `graph`, which `plain_run` checks against real tensors. `schedule`
orders the graph's passes, `codegen` writes a function for each, and `codings` chooses how its state may be stored.
"""
