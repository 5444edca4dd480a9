"""The package works when it is installed outside the repository, without extras."""

import json
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import skimage.data
from PIL import Image

REPOSITORY_ROOT = Path(__file__).parent.parent


def run_command(*arguments, cwd):
    return subprocess.run(arguments, cwd=cwd, check=True, stdout=subprocess.PIPE).stdout


@pytest.mark.slow
@pytest.mark.parametrize(("source", "python"), [("wheel", "python3.15"), ("git", sys.executable)])
def test_installed_package_quantizes_and_segments(tmp_path, source, python):
    if not shutil.which(python):
        pytest.skip(f"requires {python}")
    run_command(python, "-m", "venv", "env", cwd=tmp_path)
    pip, executable = (tmp_path / "env" / "bin" / name for name in ("pip", "kmeans-dask"))
    if source == "wheel":
        run_command(pip, "wheel", "--quiet", "--no-deps", REPOSITORY_ROOT, cwd=tmp_path)
        (package,) = tmp_path.glob("kmeans_dask-*.whl")
    else:
        package = f"git+{REPOSITORY_ROOT.as_uri()}"
    run_command(pip, "install", "--quiet", package, cwd=tmp_path)
    (tmp_path / "in").mkdir()
    for name in ("a.png", "b.jpg", "c.tif"):
        Image.fromarray(skimage.data.coffee()).save(tmp_path / "in" / name)

    arguments = [
        "quantize",
        "in",
        "-o",
        "out",
        "-k",
        "8",
        "--chunk-size",
        "100",
        "--report",
        "--json",
    ]
    assert json.loads(run_command(executable, *arguments, cwd=tmp_path))["done"] == 3
    assert len(np.unique(Image.open(tmp_path / "out" / "b.png"))) == 8
    assert "3 files" in (tmp_path / "out" / "report.html").read_text()
    run_command(executable, "segment", "in/c.tif", "-o", "c.ome.zarr", cwd=tmp_path)
    assert (tmp_path / "c.ome.zarr" / "zarr.json").exists()
