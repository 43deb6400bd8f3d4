import re
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]


@pytest.mark.parametrize(
    "page",
    [
        "README.md",
        "docs/global-tensors.md",
        "docs/graphs.md",
        "docs/cuda.md",
        "docs/dry-run.md",
        "docs/memory.md",
        "docs/plans.md",
        "docs/arrays.md",
        "docs/data.md",
        "docs/seeing-a-layout.md",
    ],
)
def test_the_programs_in_the_docs_run(launch, page):
    programs = re.findall(r"```python\n(.*?)```", (ROOT / page).read_text(), re.DOTALL)
    assert programs
    for program in programs:
        job = launch(program, 2)
        assert job.stdout
        assert not job.stderr
