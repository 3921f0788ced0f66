"""Runs the PTX that Triton compiles for sm_90 on CPU tensors. See docs/kernel-checks.md."""
