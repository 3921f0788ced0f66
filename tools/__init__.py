"""Scripts for working on mpt. They are not installed with it."""
