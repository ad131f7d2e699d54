"""Runs the manual: every Python block of every page, and every example."""

import ast
import contextlib
import io
import re
import runpy
from pathlib import Path

import pytest

import fedweave as fw
from tests import needs

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/**/*.md"))]
EXAMPLES = sorted(ROOT.glob("examples/*.py"))
LORA = ROOT / "examples/06_lora_shakespeare.py"
# A Path is a public data set.
SMALL = {
    "04_flax_femnist.py": [Path("leaf/femnist_sample"), "--rounds=1", "--width=2"],
    "05_torch_resnet.py": ["--rounds=1"],
    LORA.name: [Path("shakespeare/tinyshakespeare.txt"), "--rounds=1", "--speakers=2"],
}
pytestmark = pytest.mark.usefixtures("tensorflow_may_run")


@pytest.fixture(autouse=True)
def in_an_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def run_page(page):
    """Blocks share a namespace. A comment that ends a top-level `print(...)` is its output."""
    text, namespace = page.read_text(encoding="utf-8"), {"__name__": "__main__"}
    lines = text.split("\n")
    for block in re.finditer(r"^```python\n(.*?)^```", text, re.DOTALL | re.MULTILINE):
        above = "\n" * text.count("\n", 0, block.start(1))  # so that errors name the page's line
        for statement in ast.parse(above + block[1], page).body:
            code = compile(ast.Module([statement], []), page, "exec")
            with contextlib.redirect_stdout(io.StringIO()) as printed:
                exec(code, namespace)
            _, commented, expected = lines[statement.end_lineno - 1].partition(")  # ")
            if commented and lines[statement.lineno - 1].startswith("print("):
                assert printed.getvalue().strip() == expected, f"{page}:{statement.lineno}"


@pytest.mark.parametrize("page", PAGES, ids=lambda path: path.name)
def test_a_pages_code_runs_and_prints_what_it_says(page):
    run_page(page)


def test_a_wrong_comment_is_caught(tmp_path):
    page = tmp_path / "page.md"
    page.write_text("```python\nx = 1\n```\n\n```python\nprint(x + 1)  # 3\n```\n")
    with pytest.raises(AssertionError, match=r"page\.md:6"):
        run_page(page)


def anchors(page):
    headings = re.findall(r"^#+ (.*)", page.read_text(encoding="utf-8"), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


@pytest.mark.parametrize("page", PAGES, ids=lambda path: path.name)
def test_a_pages_links_lead_somewhere(page):
    prose = re.sub(r"`+[^`]*`+", "", page.read_text(encoding="utf-8"))
    for name, anchor in re.findall(r"\]\((?!\w+:)([^)#]*)#?([^)]*)\)", prose):
        target = page.parent / name if name else page
        assert target.exists()
        assert not anchor or anchor in anchors(target), f"{name}#{anchor}"


def run_example(script, monkeypatch):
    given = SMALL.get(script.name, [])
    arguments = [needs.public_data(each) if isinstance(each, Path) else each for each in given]
    if script == LORA:
        needs.pretrained("distilbert/distilgpt2")
    monkeypatch.setattr("sys.argv", [*map(str, [script, *arguments])])
    return runpy.run_path(str(script), run_name="__main__")


@pytest.mark.parametrize("script", sorted({*EXAMPLES} - {LORA}), ids=lambda path: path.name)
def test_an_example_runs(script, monkeypatch, capsys):
    run_example(script, monkeypatch)
    assert capsys.readouterr().out


def test_lora_lowers_perplexity_and_only_its_adapters_travel(monkeypatch):
    ended = run_example(LORA, monkeypatch)
    assert ended["after"] < 0.98 * ended["before"]

    adapters = 4 * sum(
        x.numel() for name, x in ended["module"].named_parameters() if "lora" in name
    )
    [phase] = fw.explain(ended["process"]).phases
    assert sum(item.bytes for item in phase.broadcast) == adapters < 400_000
    assert max(file.stat().st_size for file in Path("runs/lora").rglob("*")) < 1.2 * adapters


def test_the_api_reference_is_current():
    """If not, run docs/api.py."""
    lines = runpy.run_path(str(ROOT / "docs/api.py"))["lines"]
    assert (ROOT / "docs/api.md").read_text(encoding="utf-8") == "\n".join(lines())
