"""The commands of the manual's quick starts, for the tests that run them."""

import re

from tests.support import ROOT


def commands_of(page, replacements):
    """Each block of the page, with each replacement made. Those scale it down to two cores without a GPU."""
    text = (ROOT / "docs" / page).read_text()
    blocks = re.findall(r"```sh\n(.*?)```", text, re.DOTALL)
    for old, new in replacements.items():
        assert any(old in block for block in blocks), old
        blocks = [block.replace(old, new) for block in blocks]
    return [f"set -e\n{block}" for block in blocks]
