import re
import runpy
from pathlib import Path

import pytest
from helpers import import_nnx

ROOT = Path(__file__).parents[1]
PAGES = sorted([ROOT / "README.md", *(ROOT / "docs").rglob("*.md")])


def examples(page):
    return re.findall(r"^```python\n(.*?)^```", page.read_text(encoding="utf-8"), re.M | re.S)


@pytest.mark.parametrize("page", list(filter(examples, PAGES)), ids=lambda page: page.name)
def test_examples_run(page, h100s):
    """They hold their own assertions. A failing pass warns, which is an error here."""
    scope = {"__name__": "__main__"}
    for example in examples(page):
        if "offline_devices" in example:
            h100s()
        if "nnx" in example:
            import_nnx()
        exec(compile(example, str(page), "exec"), scope)
    assert "jaxfuse" in "".join(examples(page))


def test_links_lead_to_files():
    for page in PAGES:
        for target in re.findall(r"\]\((?!https:)([^)#]+)", page.read_text(encoding="utf-8")):
            assert (page.parent / target).exists(), f"{page.name} links to {target}"


def test_the_reference_is_current():
    script = runpy.run_path(str(ROOT / "docs" / "make_reference.py"))
    assert script["PAGE"].read_text(encoding="utf-8") == script["render"]()
