import doctest
import importlib
import re
import runpy
from pathlib import Path

import pytest
from helpers import import_nnx

from jaxfuse.preparation import Programs

ROOT = Path(__file__).parents[1]
PAGES = sorted([ROOT / "README.md", *(ROOT / "docs").rglob("*.md")])


def examples(page):
    return re.findall(r"^```python\n(.*?)^```", page.read_text(encoding="utf-8"), re.M | re.S)


# For each page, what must have rewritten its examples.
APPLIED = {
    "README.md": {"donate", "SkipMasked", "TileRows"},
    "flax.md": {"donate"},
    "getting-started.md": {"donate", "TileRows"},
    "memory.md": {"donate", "memory_limit"},
    "passes.md": {"SkipMasked", "SquareByProduct"},
    "recipes.md": {"donate", "memory_limit", "SimplifyProducts"},
    "speed.md": {"memory_limit"},
}


@pytest.fixture
def applied(monkeypatch):
    """The names of all that reports a rewrite during the test."""
    names, rewrite = set(), Programs._rewrite

    def recording(*args, **kwargs):
        prepared = rewrite(*args, **kwargs)
        names.update(prepared.rewritten.passes_that("applied"))
        return prepared

    monkeypatch.setattr(Programs, "_rewrite", recording)
    return names


@pytest.mark.parametrize("page", list(filter(examples, PAGES)), ids=lambda page: page.name)
def test_examples_run_and_are_rewritten(page, h100s, applied):
    """They hold assertions of their own too. A failing pass warns, which is an error here."""
    scope = {"__name__": "__main__"}
    for example in examples(page):
        if "offline_devices" in example:
            h100s()
        if "nnx" in example:
            import_nnx()
        exec(compile(example, str(page), "exec"), scope)
    assert applied >= APPLIED[page.name]


def modules_with_examples():
    paths = sorted((ROOT / "jaxfuse").rglob("*.py"))
    found = (p.relative_to(ROOT) for p in paths if ">>> " in p.read_text(encoding="utf-8"))
    return [".".join(path.with_suffix("").parts).removesuffix(".__init__") for path in found]


@pytest.mark.parametrize("name", modules_with_examples())
def test_docstring_examples_run(name):
    results = doctest.testmod(importlib.import_module(name), verbose=False)
    assert results.attempted and not results.failed


def test_links_lead_to_files():
    for page in PAGES:
        links = re.findall(r"\]\((?!https:)([^)#]*)#?([^)]*)", page.read_text(encoding="utf-8"))
        for name, anchor in links:
            target = page.parent / (name or page.name)
            assert target.exists(), f"{page.name} links to {name}"
            headings = re.findall("^#+ (.*)", target.read_text("utf-8"), re.M) if anchor else [""]
            assert anchor in [each.lower().replace(" ", "-") for each in headings], page.name


def test_the_reference_is_current():
    script = runpy.run_path(str(ROOT / "docs" / "make_reference.py"))
    assert script["PAGE"].read_text(encoding="utf-8") == script["render"]()


def test_the_manual_is_short():
    assert sum(len(page.read_text(encoding="utf-8").split()) for page in PAGES) <= 11_000
