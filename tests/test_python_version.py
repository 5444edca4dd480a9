"""The container image uses the Python version that `.python-version` names."""

from pathlib import Path

REPOSITORY_ROOT = Path(__file__).parent.parent


def test_dockerfile_uses_the_pinned_python_version():
    version = (REPOSITORY_ROOT / ".python-version").read_text().strip()
    dockerfile = (REPOSITORY_ROOT / "cluster-configs" / "Dockerfile").read_text()
    assert f"\nFROM python:{version}-slim\n" in dockerfile
