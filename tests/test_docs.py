import re
from pathlib import Path

import pytest

import rnn_jax as rnn

ROOT = Path(__file__).parents[1]
PAGES = [
    page for page in [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))] if "```python" in page.read_text("utf-8")
]


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_a_pages_code_runs(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(rnn, "use_all_cores", lambda: 1)
    blocks = re.findall(r"```python\n(.*?)```", page.read_text("utf-8"), re.DOTALL)
    assert blocks
    if any("import torch" in block for block in blocks):
        pytest.importorskip("torch")
    exec(compile("\n".join(blocks), page.name, "exec"), {"__name__": "__main__"})
