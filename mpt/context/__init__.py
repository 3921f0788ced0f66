"""`MixedPrecisionContext`, with its config and its flat buffers."""
