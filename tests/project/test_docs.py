"""The generated pages are current, and the documented examples do what the pages show."""

import re
import shlex
import shutil

import generate_docs
import pytest
from helpers import ROOT

from onnxfix._targets.settings import CONDITION_KEYS, REMARKS, SETTINGS, USAGE_KEYS

PAGES = [ROOT / "README.md", ROOT / "CHANGELOG.md", *sorted((ROOT / "docs").glob("*.md"))]
# `sh` blocks need other hardware or a fresh clone; `python title="..."` blocks are excerpts or need torch.
BLOCK = re.compile(r"^```(console|python|toml)\n(.*?)^```", re.MULTILINE | re.DOTALL)


@pytest.mark.parametrize(("path", "text"), generate_docs.pages().items(), ids=lambda value: getattr(value, "name", ""))
def test_a_generated_page_is_current(path, text):
    assert path.read_text() == text, "run `make docs`"


def without_errors(text):
    """The last digits of an error depend on the processor."""
    return " ".join(re.sub(r"error [\d.e-]+", "error N", text).split())


@pytest.mark.parametrize("page", [page for page in PAGES if BLOCK.search(page.read_text())], ids=lambda page: page.name)
def test_the_examples_on_a_page(page, cli, tmp_path):
    # What `make demo` built there would count among the folder's models.
    shutil.copytree(ROOT / "models", tmp_path / "models", ignore=shutil.ignore_patterns("*.*.onnx*"))
    scope = {}
    for language, code in BLOCK.findall(page.read_text()):
        if language == "python":
            exec(code, scope)
        elif language == "toml":
            (tmp_path / code.splitlines()[0].removeprefix("# ")).write_text(code)
        for example in code.split("$ onnxfix ")[1:] if language == "console" else ():
            command, _, shown = example.partition("\n")
            status, said = cli(*shlex.split(command))
            assert status == 0 or (status == 1 and shown), said
            for excerpt in shown.split("...\n"):
                assert without_errors(excerpt) in without_errors(said), said


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for file, anchor in re.findall(r"\]\(([^)#:]*)(?:#([^)]*))?\)", re.sub(r"(?s)```.*?```", "", page.read_text())):
        path = page.parent / file if file else page
        assert path.exists(), file
        headings = re.findall(r"(?m)^#+ (.*)", path.read_text()) if anchor else []
        assert not anchor or anchor in [re.sub(r"[^\w -]", "", each.lower()).replace(" ", "-") for each in headings], (
            anchor
        )


def test_every_key_of_a_target_file_is_described():
    text = (ROOT / "docs" / "target-files.md").read_text()
    assert [name for name in (*SETTINGS, *USAGE_KEYS, *REMARKS, *CONDITION_KEYS) if f"`{name}`" not in text] == []


def test_the_readmes_figures_stand_on_their_pages():
    rows = re.findall(
        r"(?m)^\|[^|]*\|(.*)$", (ROOT / "README.md").read_text().partition("## Figures")[2].partition("##")[0]
    )
    pages = "".join((ROOT / "docs" / name).read_text() for name in ("coverage.md", "performance.md")).replace(",", "")
    figures = re.findall(r"\d[\d.]*\d", " ".join(rows).replace(",", ""))
    assert figures and [figure for figure in figures if figure not in pages] == []
