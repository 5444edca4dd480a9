"""An OME-Zarr plate is an archive of its fields."""

import shutil

import numpy as np
import pytest
import zarr
from ome_zarr_models.v05.hcs import HCS
from ome_zarr_models.v05.image import Image

import kmeans_dask as kd
from kmeans_dask.batch.state.status import read_status
from kmeans_dask.errors import OutputError, UsageError
from tests.end_to_end.readers import find_nearest_centers, read_labels
from tests.end_to_end.samples import snapshot_directory
from tests.io.zarr_stores import write_ome_zarr

FIELDS = ("A/1/0", "A/1/1", "B/1/0")


def write_plate(path, version="0.5"):
    """Write a plate with two wells, and return the (y, x, channel) values of each field."""

    def write_group(name, **attributes):
        if version == "0.5":
            attributes = {"ome": {"version": version, **attributes}} if attributes else {}
        zarr.create_group(path / name, zarr_format=2 + (version == "0.5"), attributes=attributes)

    wells = [{"path": f"{row}/1", "rowIndex": i, "columnIndex": 0} for i, row in enumerate("AB")]
    layout = {"rows": [{"name": "A"}, {"name": "B"}], "columns": [{"name": "1"}]}
    write_group("", plate={"version": version, "wells": wells, **layout})
    for row, names in {"A": "01", "B": "0"}.items():
        write_group(row)
        write_group(f"{row}/1", well={"images": [{"path": name} for name in names]})
    return {
        field: np.moveaxis(
            write_ome_zarr(path / field, version, (2, 12 + 2 * index, 16), "cyx", levels=2)[0],
            0,
            -1,
        )
        for index, field in enumerate(FIELDS)
    }


def assert_attached_labels(plate, name, fields, centers):
    for field, values in fields.items():
        labels = zarr.open_array(plate / field / "labels" / name / "0", mode="r")[0]
        np.testing.assert_array_equal(labels, find_nearest_centers(values, centers) + 1)


@pytest.mark.parametrize("version", ["0.4", "0.5"])
def test_fields_share_one_fit_and_have_one_result_each(tmp_path, version):
    fields = write_plate(tmp_path / "plate.ome.zarr", version)
    palette = kd.segment(tmp_path / "plate.ome.zarr", tmp_path / "out", 3).palette
    assert palette.counts.sum() == sum(values[..., 0].size for values in fields.values())
    for field, values in fields.items():
        labels = read_labels(tmp_path / "out" / f"{field}.ome.zarr")[0]
        np.testing.assert_array_equal(labels, find_nearest_centers(values, palette.centers) + 1)


@pytest.mark.filterwarnings("ignore::zarr.errors.ZarrUserWarning")
def test_attach_labels_every_field(tmp_path):
    fields = write_plate(plate := tmp_path / "plate.ome.zarr")
    before = snapshot_directory(plate)
    for name, n_clusters in {"cells": 3, "nuclei.tif": 2}.items():
        summary = kd.segment(plate, n_clusters=n_clusters, attach=name, report=True)
        assert_attached_labels(plate, name, fields, summary.palette.centers)
        assert read_status(summary.output).state == "finished"
    assert len(list(tmp_path.glob("*report.html"))) == 2
    assert before.items() <= snapshot_directory(plate).items()
    HCS.from_zarr(zarr.open_group(plate, mode="r"))
    for field in fields:
        image = Image.from_zarr(zarr.open_group(plate / field, mode="r"))
        assert image.labels.attributes.ome.labels == ["cells", "nuclei.tif"]
    assert kd.segment(plate, n_clusters=2, attach="nuclei.tif").skipped == len(fields)


@pytest.mark.filterwarnings("ignore::zarr.errors.ZarrUserWarning")
@pytest.mark.parametrize("version", ["0.4", "0.5"])
def test_attach_redoes_only_the_changed_field(tmp_path, version):
    fields = write_plate(plate := tmp_path / "plate.ome.zarr", version)
    zarr.consolidate_metadata(plate)
    summary = kd.segment(plate, n_clusters=3, attach="cells")
    consolidated = zarr.open_group(plate, mode="r", use_consolidated=True)
    assert all(f"{field}/labels/cells/1" in consolidated for field in fields)
    zarr.open_array(plate / "B/1/0/s0", mode="r+")[:, :4] = fields["B/1/0"][:4] = 1
    assert kd.verify(summary.output).stale == [str(plate / "B/1/0/labels/cells")]
    assert kd.segment(plate, n_clusters=3, attach="cells").done == 1
    assert_attached_labels(plate, "cells", fields, summary.palette.centers)
    with pytest.raises(OutputError, match="other settings"):
        kd.segment(plate, n_clusters=4, attach="cells")
    centers = kd.segment(plate, n_clusters=4, attach="cells", overwrite=True).palette.centers
    assert_attached_labels(plate, "cells", fields, centers)


def test_attach_keeps_the_labels_of_another_program(tmp_path):
    write_plate(plate := tmp_path / "plate.ome.zarr")
    write_ome_zarr(labels := plate / "B/1/0/labels/cells", shape=(16, 16), axes="yx")
    before = snapshot_directory(labels)
    with pytest.raises(OutputError, match="did not write"):
        kd.segment(plate, n_clusters=3, attach="cells", overwrite=True)
    assert snapshot_directory(labels) == before


def test_missing_well_fails_by_name(tmp_path):
    write_plate(plate := tmp_path / "plate.ome.zarr")
    shutil.rmtree(plate / "B" / "1")
    summary = kd.segment(plate, n_clusters=3, attach="cells")
    assert (summary.done, list(summary.failures)) == (2, [str(plate / "B" / "1")])


def test_directory_of_plates_with_an_excluded_row(tmp_path):
    for name in "ab":
        write_plate(tmp_path / "in" / f"{name}.ome.zarr")
    kd.segment(tmp_path / "in", tmp_path / "out", 3, format="tif", exclude="A")
    outputs = sorted(tmp_path.glob("out/**/*.tif"))
    assert outputs == [tmp_path / "out" / name / "B/1/0.tif" for name in "ab"]


def test_one_image_as_output_needs_one_field(tmp_path):
    fields = write_plate(plate := tmp_path / "plate.ome.zarr")
    with pytest.raises(UsageError, match="is a plate"):
        kd.segment(plate, tmp_path / "out.ome.zarr", 3)
    kd.segment(plate, tmp_path / "out.tif", 3, variable="A/1/1")
    assert read_labels(tmp_path / "out.tif")[0].shape == fields["A/1/1"].shape[:2]


def test_each_field_is_masked_by_its_own_labels(tmp_path):
    fields = write_plate(plate := tmp_path / "plate.ome.zarr")
    centers = kd.segment(plate, n_clusters=2, attach="cells").palette.centers
    options = {"mask": "{dir}/{stem}/labels/cells", "mask_values": 2}
    kd.segment(plate, n_clusters=3, attach="types", image_table=tmp_path / "a.csv", **options)
    for field, values in fields.items():
        labels = zarr.open_array(plate / field / "labels/types/0", mode="r")[0]
        np.testing.assert_array_equal(labels > 0, find_nearest_centers(values, centers) == 1)
        assert field in (tmp_path / "a.csv").read_text()


def test_plate_on_a_web_server(tmp_path, web_server):
    fields = write_plate(web_server.root / "plate.ome.zarr")
    palette = kd.segment(f"{web_server.url}/plate.ome.zarr", tmp_path / "out", 3).palette
    for field, values in fields.items():
        labels = read_labels(tmp_path / "out" / f"{field}.ome.zarr")[0]
        np.testing.assert_array_equal(labels, find_nearest_centers(values, palette.centers) + 1)


@pytest.mark.slow
def test_attach_on_s3(tmp_path, s3):
    fields = write_plate(tmp_path / "plate.ome.zarr")
    s3.upload_path(tmp_path / "plate.ome.zarr", "plate.ome.zarr")
    summary = kd.segment(f"{s3.url}/plate.ome.zarr", n_clusters=3, attach="cells")
    for field, values in fields.items():
        labels = zarr.open_array(f"{s3.url}/plate.ome.zarr/{field}/labels/cells/0", mode="r")[0]
        np.testing.assert_array_equal(
            labels, find_nearest_centers(values, summary.palette.centers) + 1
        )
    assert kd.segment(f"{s3.url}/plate.ome.zarr", n_clusters=3, attach="cells").skipped == 3
