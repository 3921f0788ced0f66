"""Turns lists of tensors into kernel tables, and runs the three phases: measure, decide, update."""
