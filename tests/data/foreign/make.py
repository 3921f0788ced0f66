"""Writes checkpoints.pt: other tools' checkpoints, and the weights after those tools' own next steps.

    pip install bitsandbytes==0.51.0 lion-pytorch==0.2.5 muon-optimizer==0.1.0
    python -m tests.data.foreign.make

All of them ran on a CPU. apex needs a GPU and its extensions, so it is not here: tests/optim/test_foreign.py rebuilds
its layout from its source.
"""

from pathlib import Path

import torch

from tests.helpers import through_a_file
from tests.optim.foreign_runs import SAVED_AT, run, starts, weights_of


def record(build, shapes):
    """An 8-bit tool rounds its moments again after every step, so only its next step can be matched exactly."""
    opt = build(starts(shapes))
    run(opt, range(SAVED_AT))
    saved = {"checkpoint": through_a_file(opt.state_dict()), "before": weights_of(opt), "shapes": shapes}
    is_coded = any("qmap1" in state for state in opt.state.values())
    run(opt, range(SAVED_AT, SAVED_AT + (steps := 1 if is_coded else 3)))
    return saved | {"steps": steps, "after": weights_of(opt)}


def main():
    import lion_pytorch
    import muon
    from bitsandbytes import optim as bnb

    def with_aux_adam(params):
        groups = [{"params": params[:2], "use_muon": True}, {"params": params[2:], "use_muon": False, "lr": 0.02}]
        return muon.SingleDeviceMuonWithAuxAdam([group | {"weight_decay": 0.1} for group in groups])

    small, blocks = [(3, 4), (5,)], [(9, 31), (5,)]  # two blocks, the last one short, and a tensor left in 32 bits
    common = {"lr": 0.02, "weight_decay": 0.1}
    coded = common | {"min_8bit_size": 256}
    tools = {
        "bnb Adam": (lambda p: bnb.Adam(p, betas=(0.8, 0.9), **common), small),
        "bnb AdamW8bit": (lambda p: bnb.AdamW8bit(p, **coded), blocks),
        "bnb Lion": (lambda p: bnb.Lion(p, **common), small),
        "bnb Lion8bit": (lambda p: bnb.Lion8bit(p, **coded), blocks),
        "bnb SGD": (lambda p: bnb.SGD(p, momentum=0.8, **common), small),
        "bnb SGD8bit": (lambda p: bnb.SGD8bit(p, momentum=0.8, **coded), blocks),
        "bnb RMSprop": (lambda p: bnb.RMSprop(p, alpha=0.9, momentum=0.5, **common), small),
        "bnb RMSprop8bit": (lambda p: bnb.RMSprop8bit(p, **coded), blocks),
        "bnb LAMB": (bnb.LAMB, [(2,)]),
        "bnb LARS": (lambda p: bnb.LARS(p, 0.1, momentum=0.9), [(2,)]),
        "bnb Adagrad": (bnb.Adagrad, [(2,)]),
        "bnb AdEMAMix": (bnb.AdEMAMix, [(2,)]),
        "lion-pytorch": (lambda p: lion_pytorch.Lion(p, **common), small),
        "reference Muon": (lambda p: muon.SingleDeviceMuon(p, momentum=0.9, **common), [(12, 4), (2, 4, 6)]),
        "reference Muon with Adam": (with_aux_adam, [(12, 4), (4, 12), (5,)]),
    }
    torch.save({name: record(*tool) for name, tool in tools.items()}, Path(__file__).with_name("checkpoints.pt"))


if __name__ == "__main__":
    main()
