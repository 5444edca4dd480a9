"""`min_size` gives the sieve of the whole map, for every kind of input and output."""

import csv

import dask.array as da
import numpy as np
import pytest
import tifffile
from numpy.testing import assert_array_equal
from PIL import Image
from scipy import ndimage

import kmeans_dask as kd
from kmeans_dask.engine import sources
from tests.end_to_end.samples import run_cli_json

FIELD = ndimage.gaussian_filter(np.random.default_rng(0).normal(size=(530, 700)), 1.5)
VALUES = (np.digitize(FIELD, [-0.1, 0.1]) * 100 + 20).astype(np.uint8)
VALUES[250:262, 100:400] = 0
OPTIONS = {"n_clusters": 3, "nodata": 0, "min_size": 60}


def list_region_sizes(classes):
    regions = (ndimage.label(classes == number)[0] for number in range(1, classes.max() + 1))
    return np.concatenate([np.bincount(labels.ravel())[1:] for labels in regions])


@pytest.fixture(scope="module")
def expected(tmp_path_factory):
    output = tmp_path_factory.mktemp("whole") / "classes.tif"
    kd.segment(VALUES, output, **OPTIONS)
    return tifffile.imread(output)


def test_small_regions_are_merged_and_nodata_is_kept(expected):
    assert list_region_sizes((VALUES + 80) // 100).min() == 1
    assert list_region_sizes(expected).min() >= 60
    assert_array_equal(expected == 0, VALUES == 0)


@pytest.mark.parametrize("suffix", ["tif", "png"])
@pytest.mark.parametrize("kind", ["numpy", "dask", "tiles.tif", "strips.tif", "picture.png"])
def test_result_is_independent_of_chunks(tmp_path, expected, kind, suffix):
    tifffile.imwrite(tmp_path / "tiles.tif", VALUES, tile=(48, 80))
    tifffile.imwrite(tmp_path / "strips.tif", VALUES, rowsperstrip=7, compression="zlib")
    Image.fromarray(VALUES).save(tmp_path / "picture.png")
    source = {"numpy": VALUES, "dask": da.from_array(VALUES, (90, 310))}.get(kind, tmp_path / kind)
    kd.segment(source, output := tmp_path / f"out.{suffix}", chunk_size=100, **OPTIONS)
    assert_array_equal(Image.open(output), expected)


def test_sieve_follows_the_majority_filter_and_precedes_the_table(tmp_path):
    source, output, table = (tmp_path / name for name in ("in.tif", "out.tif", "classes.csv"))
    tifffile.imwrite(source, VALUES, tile=(64, 64))
    options = "-k", 3, "--nodata", 0, "--majority", 3, "--min-size", 60, "--chunk-size", 128
    run_cli_json("segment", source, "-o", output, *options, "--class-table", table)
    classes = tifffile.imread(output)
    assert list_region_sizes(classes).min() >= 60
    with table.open(encoding="utf-8-sig") as file:
        pixel_counts = [int(row["pixels"]) for row in csv.DictReader(file)]
    assert pixel_counts == np.bincount(classes.ravel())[1:].tolist()


def test_min_size_above_the_image_size_leaves_one_region(tmp_path):
    kd.segment(VALUES[:40, :50], tmp_path / "out.tif", **OPTIONS | {"min_size": 10**9})
    assert list_region_sizes(tifffile.imread(tmp_path / "out.tif")).tolist() == [2000]


def test_excessive_min_size_is_refused_before_the_fit(tmp_path):
    def fail_on_read(block):
        raise AssertionError("no pixel may be read")

    array = da.zeros((sources.MAX_UNCHUNKED_PIXELS // 4096 + 1, 4096), dtype=np.uint8)
    array = array.map_blocks(fail_on_read, meta=np.empty((0, 0), np.uint8))
    with pytest.raises(kd.InputError, match=r"`min_size` can be at most 2000 \(now 2001\)"):
        kd.segment(array, tmp_path / "out.tif", n_clusters=3, min_size=2001)
