import re
import runpy
from pathlib import Path

import pytest

import rnn_jax as rnn

ROOT = Path(__file__).parents[1]
PAGES = [
    page for page in [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))] if "```python" in page.read_text("utf-8")
]


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_a_pages_code_runs(page, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(rnn, "use_all_cores", lambda: 1)
    blocks = re.findall(r"```python\n(.*?)```", page.read_text("utf-8"), re.DOTALL)
    assert blocks
    if any("import torch" in block for block in blocks):
        pytest.importorskip("torch")
    exec(compile("\n".join(blocks), page.name, "exec"), {"__name__": "__main__"})
    promised = re.findall(r"print\(diagnosis\)(?:  # ([\w -]+))?", "".join(blocks))
    printed = re.findall(r"^(No findings|[a-z-]+(?=: .*\n  Fix: (?!Mend)))", capsys.readouterr().out, re.MULTILINE)
    assert printed == promised, "a comment after print(diagnosis) names the finding that the example shows"


def test_every_public_name_is_in_the_manual():
    manual = "".join(page.read_text("utf-8") for page in ROOT.glob("docs/*.md"))
    assert [name for name in rnn.__all__ if not re.search(rf"[`.]{name}\b", manual)] == []


def test_every_public_name_is_in_the_reference():
    lines = [line for page in ROOT.glob("docs/reference/*.md") for line in page.read_text("utf-8").splitlines()]
    assert [name for name in rnn.__all__ if f"::: rnn_jax.{name}" not in lines] == []


def test_the_links_lead_somewhere():
    for page in [*ROOT.glob("*.md"), *ROOT.glob("docs/**/*.md")]:
        for path, anchor in re.findall(r"\]\(([^)#]+)#?([^)]*)\)", page.read_text("utf-8")):
            assert (page.parent / path).exists(), f"{page.name} links to {path}"
            if anchor:
                headings = re.findall(r"^#+ (.*)", (page.parent / path).read_text("utf-8"), re.MULTILINE)
                assert anchor in [re.sub(r"[^\w -]", "", text).lower().replace(" ", "-") for text in headings]


def test_the_experiments_tables_are_those_of_the_stored_results():
    render = runpy.run_path(str(ROOT / "experiments/render.py"))
    for page in render["PAGES"]:
        assert render["refreshed"](page) == page.read_text("utf-8"), "run python experiments/render.py"


@pytest.mark.parametrize(
    ("seeds", "shown"),
    [
        ([7.468e-16, 6.9e-16, 8.5e-16], "7.5e-16 (6.9e-16 to 8.5e-16)"),
        ([1.4281, 1.4199, 1.4352], "1.43 (1.42 to 1.44)"),
        ([1500, 1200, 1600], "1,500 (1,200 to 1,600)"),
        ([500, 450, None], "500 (450 to never)"),
        ([114.43], "114.4"),
    ],
)
def test_a_figure_has_the_digits_that_its_seeds_support(seeds, shown):
    cell = runpy.run_path(str(ROOT / "experiments/render.py"))["cell"]
    assert cell({"median": seeds[0], "seeds": seeds}) == shown
