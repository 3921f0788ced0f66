"""An optimizer's state: from a rule's slots to the tensors in `state[p]`, and to and from checkpoints.

`formats` says which tensors hold the slots, `allocation` makes them, and `watch` notices when they change.
"""
