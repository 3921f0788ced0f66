"""The manual's self-contained snippets run, its links lead somewhere, and it names the whole interface."""

import re

import pytest
import torch

import mpt
from tests.processes import ROOT

PAGES = [ROOT / "README.md", ROOT / "CONTRIBUTING.md", *sorted((ROOT / "docs").glob("*.md"))]


@pytest.mark.parametrize(
    "page",
    [
        "README.md",
        "docs/context.md",
        "docs/muon.md",
        "docs/optimizers.md",
        "docs/policy.md",
        "docs/loss-scaling.md",
        "docs/modes.md",
        "docs/rules.md",
        "docs/recipes.md",
    ],
)
def test_snippets_run(page):
    """The other pages' snippets are recipes, which the tests of their topics run."""
    blocks = re.findall(r"```python\n(.*?)```", (ROOT / page).read_text("utf-8"), re.DOTALL)
    assert blocks
    scope = {"torch": torch, "mpt": mpt, "model": torch.nn.Linear(2, 2).bfloat16()}
    for block in blocks:
        exec(block, scope)


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_to_files_and_headings(page):
    for path, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", page.read_text("utf-8")):
        target = page.parent / path if path else page
        assert target.exists(), path
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text("utf-8"), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", each).lower().replace(" ", "-") for each in headings]


def test_the_reference_names_everything_public():
    reference = (ROOT / "docs" / "api.md").read_text("utf-8")
    assert [name for name in mpt.__all__ if not re.search(rf"\b{name}\b", reference)] == []
