"""examples/finetune_distilgpt2.py, on a tiny model."""

import importlib
import math

import pytest

from tests.frameworks.huggingface.common import (
    forget_accelerate,
    tiny_model,
    transformers,
)
from tests.helpers import BF16, FP32, host_logic
from tests.processes import ROOT

pytestmark = host_logic


@pytest.fixture
def example(monkeypatch, tmp_path):
    """Runs the example on a tiny model in a folder."""
    from tokenizers import Tokenizer, models, pre_tokenizers

    words = ["?", "the", "a", "of", "is", "to", "in", "and"]
    tokenizer = Tokenizer(models.WordLevel({word: index for index, word in enumerate(words)}, unk_token="?"))
    tokenizer.pre_tokenizer = pre_tokenizers.Whitespace()
    transformers.PreTrainedTokenizerFast(tokenizer_object=tokenizer).save_pretrained(tmp_path)
    tiny_model(FP32).save_pretrained(tmp_path)
    monkeypatch.syspath_prepend(ROOT / "examples")
    main = importlib.import_module("finetune_distilgpt2").main

    def run_example(*arguments):
        forget_accelerate()
        return main(["--model", str(tmp_path), "--steps", "10", "--length", "16", "--lr", "1e-2", *map(str, arguments)])

    return run_example


def test_the_example_tracks_stock_adamw(example, tmp_path, capsys):
    ours, stock = example("--save", tmp_path / "tuned"), example("--stock")
    assert ours.losses == pytest.approx(stock.losses, rel=0.01)
    assert ours.losses[-1] < 0.9 * ours.losses[0]
    assert len(ours.optimizer_seconds) == len(stock.optimizer_seconds) == 10
    assert all(0 < seconds < math.inf for seconds in ours.optimizer_seconds)
    assert capsys.readouterr().out.count("optimizer with clipping") == 2
    assert transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "tuned").dtype == BF16


def test_the_example_takes_a_file_and_explains_a_bad_one(example, tmp_path, capsys):
    text = tmp_path / "text.txt"
    with pytest.raises(SystemExit, match="2"):
        example("--text", text)
    assert "cannot read" in capsys.readouterr().err
    text.write_text("the a of")
    with pytest.raises(SystemExit, match="2"):
        example("--text", text)
    assert "3 tokens" in capsys.readouterr().err
    assert len(example("--text", text, "--length", 3, "--steps", 1).losses) == 1
