"""`mpt audit`: reads what the GPU kernels compile to, on a machine that needs no GPU."""
