"""The examples in the docs run, their links resolve, and the generated files are current."""

import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from tests.generated_files import GENERATORS, REPOSITORY_ROOT

PAGES = sorted([*REPOSITORY_ROOT.glob("*.md"), *REPOSITORY_ROOT.glob("docs/*.md")])


def extract_code_blocks(page, language):
    return re.findall(rf"^```{language}\n(.*?)^```", page.read_text(), re.DOTALL | re.MULTILINE)


@pytest.mark.parametrize("path", GENERATORS)
def test_generated_file_is_current(path):
    expected = GENERATORS[path]()
    assert (REPOSITORY_ROOT / path).read_text() == expected, "run python -m tests.test_docs"


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_relative_links_resolve(page):
    def target_exists(target, heading):
        path = page.parent / target if target else page
        if not heading:
            return path.exists()
        headings = re.findall(r"^#+ (.*)", path.read_text(), re.MULTILINE)
        return heading in [
            re.sub(r"[^\w -]", "", title).lower().replace(" ", "-") for title in headings
        ]

    links = re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", page.read_text())
    assert [link for link in links if not target_exists(*link)] == []


@pytest.fixture(scope="module")
def demo_directory(tmp_path_factory):
    directory = tmp_path_factory.mktemp("checkout")
    shutil.copytree(
        REPOSITORY_ROOT / "jobs", directory / "jobs", ignore=shutil.ignore_patterns("samples")
    )
    shutil.copytree(REPOSITORY_ROOT / "cluster-configs", directory / "cluster-configs")
    (directory / "demo-output").mkdir()
    subprocess.run([sys.executable, directory / "jobs" / "make_samples.py"], check=True)
    return directory


@pytest.mark.slow
@pytest.mark.parametrize(
    ("page", "language"),
    [
        (page, language)
        for page in PAGES
        for language in ("sh", "python")
        if extract_code_blocks(page, language)
    ],
    ids=lambda value: getattr(value, "name", value),
)
def test_examples_exit_with_status_0(demo_directory, tmp_path, page, language):
    directory = shutil.copytree(demo_directory, tmp_path / "checkout")
    interpreter = ["bash", "-euo", "pipefail"] if language == "sh" else [sys.executable]
    path = os.pathsep.join([str(Path(sys.executable).parent), os.environ["PATH"]])
    process = subprocess.run(
        [*interpreter, "-c", "\n".join(extract_code_blocks(page, language))],
        cwd=directory,
        env=os.environ | {"PATH": path},
        capture_output=True,
        text=True,
    )
    assert process.returncode == 0, process.stderr


if __name__ == "__main__":
    for path, generate_text in GENERATORS.items():
        (REPOSITORY_ROOT / path).write_text(generate_text())
