"""Write the files that users store, with the installed release: `python generate.py`.

The result goes to a subdirectory named after the release's version. Never regenerate an old one.
"""

import contextlib
import json
import os
import pickle
import shutil
import time
from pathlib import Path

import numpy as np
import tifffile
from PIL import Image

import kmeans_dask as kd

RECORDED_ROOT = Path("/tmp/kmeans-dask-release")
INPUT_MTIME_NS = 1_700_000_000 * 10**9
FIT_OPTIONS = {"strategy": "blockwise", "init": "random", "max_iter": 4, "tol": 0}
SCENE_OPTIONS = {"n_clusters": 4, "chunk_size": 32, "workers": 1}


class Interruption(Exception):
    pass


def write_inputs():
    rng = np.random.default_rng(0)
    Path("inputs/photos/roll").mkdir(parents=True)
    for width, name in enumerate(("a.png", "b.png", "roll/c.png"), start=8):
        pixels = rng.integers(0, 256, (8, width, 3), np.uint8)
        Image.fromarray(pixels).save(f"inputs/photos/{name}")
    Path("inputs/photos/truncated.png").write_bytes(Path("inputs/photos/a.png").read_bytes()[:60])
    coarse = rng.integers(0, 10_000, (16, 8, 2), np.uint16)
    scene = coarse.repeat(12, axis=0).repeat(12, axis=1)
    tifffile.imwrite(
        "inputs/scene.tif", scene, tile=(32, 32), compression="zlib", planarconfig="contig"
    )
    for path in Path("inputs").rglob("*"):
        os.utime(path, ns=(INPUT_MTIME_NS, INPUT_MTIME_NS))


def run_interrupted_job(output, is_saved, **options):
    def interrupt_once_saved(stage, done, total, unit):
        if is_saved():
            raise Interruption
        time.sleep(0.3)  # Checkpoints are at least a second apart.

    with contextlib.suppress(Interruption):
        kd.segment("inputs/scene.tif", output, progress=interrupt_once_saved, **options)
        raise AssertionError(f"{output} finished before it saved any state.")


def write_jobs():
    kd.quantize("inputs/photos", "finished/shared", 4, report=True)
    kd.quantize("inputs/photos", "finished/per_image", 4, per_image=True)
    colors = [[0, 0, 0], [255, 136, 0]]
    kd.quantize("inputs/photos", "finished/given_palette", palette=colors)
    kd.segment("inputs/scene.tif", "finished/classes.tif", **SCENE_OPTIONS)
    checkpoint = Path("interrupted_fit/.classes.tif.kmeans-dask/blobs/fit")
    run_interrupted_job(
        "interrupted_fit/classes.tif", checkpoint.exists, **SCENE_OPTIONS, **FIT_OPTIONS
    )
    run_interrupted_job(
        "interrupted_write/classes.png",
        lambda: any(Path("interrupted_write").glob(".*.partial/pieces/*/0")),
        **SCENE_OPTIONS,
    )
    for path in Path().rglob("runs/*.json"):
        heartbeat = json.loads(path.read_text()) | {"host": "other-host", "pid_space": ""}
        path.write_text(json.dumps(heartbeat))


def write_palettes():
    Path("palettes").mkdir()
    expected = {}
    for name, source, options in (
        ("photo", "inputs/photos/a.png", {"space": "lab"}),
        ("scene", "inputs/scene.tif", {"bands": (2, 1), "standardize": True}),
    ):
        palette = kd.fit(source, 4, **options)
        for suffix in ("json", "gpl", "hex", "png") if name == "photo" else ("json",):
            palette.save(f"palettes/{name}.{suffix}")
        Path(f"palettes/{name}.pickle").write_bytes(pickle.dumps(palette))
        expected |= {f"{name}_labels": palette.predict(source), f"{name}_colors": palette.colors}
    table = np.random.default_rng(0).normal(size=(40, 3))
    estimator = kd.KMeans(3, random_state=0).fit(table)
    Path("palettes/estimator.pickle").write_bytes(pickle.dumps(estimator))
    expected |= {"table": table, "table_labels": estimator.labels_, "inertia": estimator.inertia_}
    np.savez_compressed("palettes/expected.npz", **expected)


if __name__ == "__main__":
    destination = Path(__file__).resolve().with_name(kd.__version__)
    RECORDED_ROOT.mkdir()
    with contextlib.chdir(RECORDED_ROOT):
        write_inputs()
        write_jobs()
        write_palettes()
    shutil.move(RECORDED_ROOT, destination)
