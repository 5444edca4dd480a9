import json

import numpy as np
import pytest
import zarr
from ome_zarr_models.v06.image import Image

import kmeans_dask as kd
from kmeans_dask.errors import InputError
from kmeans_dask.io.metadata import Spacing
from tests.io.zarr_stores import make_random_array, open_raster, read_pixels, write_ome_zarr

pytestmark = pytest.mark.filterwarnings("ignore::zarr.errors.ZarrUserWarning")


def write_version_0_6(path, version="0.6"):
    axes = [{"name": name, "type": "space", "unit": "micrometer"} for name in "yx"]
    transformation = {
        "type": "sequence",
        "input": {"path": "s0"},
        "output": {"name": "physical"},
        "transformations": [
            {"type": "scale", "scale": [1.0, 0.5, 0.25]},
            {"type": "translation", "translation": [0.0, 0.0, 7.0]},
        ],
    }
    multiscale = {
        "coordinateSystems": [
            {"name": "physical", "axes": [{"name": "c", "type": "channel"}, *axes]}
        ],
        "datasets": [{"path": "s0", "coordinateTransformations": [transformation]}],
    }
    attributes = {"ome": {"version": version, "multiscales": [multiscale]}}
    zarr.create_group(path, attributes=attributes).create_array(
        "s0", data=make_random_array((2, 8, 9)), dimension_names=list("cyx")
    )


@pytest.mark.parametrize(("version", "separator"), [("0.1", "."), ("0.2", "/"), ("0.3", ".")])
def test_omitted_chunk_key_separator_is_inferred(tmp_path, version, separator):
    multiscale = {"version": version, "datasets": [{"path": "0"}]}
    group = zarr.create_group(tmp_path, zarr_format=2, attributes={"multiscales": [multiscale]})
    image = make_random_array((1, 1, 1, 8, 9))
    group.create_array("0", data=image, chunk_key_encoding={"name": "v2", "separator": separator})
    metadata = json.loads((path := tmp_path / "0/.zarray").read_text())
    del metadata["dimension_separator"]
    path.write_text(json.dumps(metadata))
    np.testing.assert_array_equal(read_pixels(tmp_path).squeeze(), image.squeeze())


def test_version_0_6_is_read_and_gets_valid_labels(tmp_path):
    write_version_0_6(store := tmp_path / "a.ome.zarr")
    kd.segment(store, attach="classes", n_clusters=2)
    for location, band_count in ((store, 2), (store / "labels/classes", 1)):
        raster = open_raster(location)
        assert (raster.shape, raster.format.bands) == ((8, 9), band_count)
        assert raster.metadata.spacing["x"] == Spacing(0.25, "micrometer", 7)
    assert Image.from_zarr(zarr.open_group(store, mode="r")).labels.attributes.ome.labels == [
        "classes"
    ]


@pytest.mark.parametrize("version", ["0.7", "0.10", "1.0"])
def test_later_version_raises(tmp_path, version):
    write_version_0_6(tmp_path, version)
    with pytest.raises(InputError, match=f"is OME-Zarr {version}, but only"):
        open_raster(tmp_path)


@pytest.mark.parametrize("version", ["0.4", "0.5"])
@pytest.mark.parametrize("image_path", [".", "well"])
def test_attach_updates_consolidated_metadata(tmp_path, version, image_path):
    store = tmp_path / "a.zarr"
    if image_path != ".":
        zarr.create_group(store, zarr_format=3 if version == "0.5" else 2)
    write_ome_zarr(store / image_path, version)
    zarr.consolidate_metadata(store)
    for name in ("first", "second"):
        assert kd.segment(store, attach=name, n_clusters=2).done == 1
    assert kd.segment(store, attach="first", n_clusters=2).done == 0

    def read_attributes(use_consolidated):
        group = zarr.open_group(store, mode="r", use_consolidated=use_consolidated)
        return {name: dict(node.attrs) for name, node in group.members(max_depth=None)}

    assert read_attributes(True) == read_attributes(False)
