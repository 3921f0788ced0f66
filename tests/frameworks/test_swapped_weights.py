"""Lightning saves while a validation hook holds `ema_weights()` open."""

import contextlib

import pytest
import torch

import mpt
from tests.frameworks.recipes import Net, batches
from tests.helpers import assert_same_bits, snapshot

pytestmark = pytest.mark.filterwarnings("ignore:::lightning")


def test_a_run_resumes_unbroken_from_a_checkpoint_saved_during_validation(tmp_path):
    import lightning  # takes seconds, which collection should not

    path = tmp_path / "validating.ckpt"

    class Model(lightning.LightningModule):
        def __init__(self, seed):
            super().__init__()
            self.net, self.swap = Net(seed), contextlib.ExitStack()

        def configure_optimizers(self):
            return mpt.AdamW(self.parameters(), lr=0.05, ema_decay=0.9)

        def training_step(self, batch):
            return self.net(batch)

        def validation_step(self, batch):
            return self.net(batch)

        def on_validation_start(self):
            self.swap.enter_context(self.optimizers().ema_weights())

        def on_validation_end(self):
            if not path.exists():  # where `ModelCheckpoint` saves, too
                self.trainer.save_checkpoint(path)
            self.swap.close()

    def fit(seed, ckpt_path=None):
        trainer = lightning.Trainer(
            default_root_dir=tmp_path,
            accelerator="cpu",
            max_epochs=2,
            num_sanity_val_steps=0,
            logger=False,
            enable_checkpointing=False,
            enable_progress_bar=False,
            enable_model_summary=False,
        )
        data = torch.utils.data.DataLoader(batches(overflow=False), batch_size=None)
        trainer.fit(Model(seed), data, data, ckpt_path=ckpt_path)
        return snapshot(trainer.optimizers[0])

    unbroken = fit(0)
    assert_same_bits(fit(9, path), unbroken)
