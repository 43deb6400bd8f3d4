import re
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]
README = ROOT / "README.md"
TUTORIAL = ROOT / "docs" / "tutorial.md"
PAGES = [README, *sorted((ROOT / "docs").glob("*.md"))]


def python_in(page):
    return re.findall(r"^```python\n(.*?)^```", page.read_text(), re.DOTALL | re.MULTILINE)


def prose_of(page):
    return re.sub(r"```.*?```", "", page.read_text(), flags=re.DOTALL)


def links_in(page):
    return re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", prose_of(page))


def anchors_in(page):
    headings = re.findall(r"^#+ (.*)", prose_of(page), re.MULTILINE)
    return [re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings]


@pytest.mark.parametrize(
    "page", [page for page in PAGES if page != TUTORIAL and python_in(page)], ids=lambda p: p.stem
)
def test_the_programs_run(launch, page):
    """A block that does not start with an import is a fragment, which need only parse."""
    for block in python_in(page):
        compile(block, page, "exec")
        if block.startswith(("import ", "from ")):
            job = launch(block, 2)
            assert job.stdout
            assert not job.stderr


def test_every_layout_of_the_tutorial_gives_the_loss_of_one_process(launch):
    job = launch("\n".join(python_in(TUTORIAL)), 4, flags=["--show_ranks", "0"])
    losses = dict(re.findall(r"^([a-z ]+): (\S+)$", job.stdout, re.MULTILINE))
    expected = float(losses.pop("one process"))
    assert [float(loss) for loss in losses.values()] == pytest.approx([expected] * 4, rel=1e-4)


def test_every_link_leads_to_a_file_and_a_heading():
    broken = []
    for page in PAGES:
        for path, anchor in links_in(page):
            target = page.parent / path if path else page
            if not target.exists() or (anchor and anchor not in anchors_in(target)):
                broken.append(f"{page.name}: {path}#{anchor}")
    assert not broken


def test_the_readme_links_every_page():
    assert set(PAGES) - {ROOT / path for path, _ in links_in(README)} == {README}
