import csv
import re
from types import SimpleNamespace

import numpy as np
import pytest

from kmeans_dask.batch.tables.class_table import write_class_table
from kmeans_dask.batch.tables.measures import compute_pixel_area
from kmeans_dask.io.metadata import Georeference, Metadata, Spacing

COUNTS = np.array([3, 0, 1])
MEANS = np.array([[10, 20], [0, 0], [30, 40.5]])
DEVIATIONS = np.array([[1, 2], [0, 0], [0, 0.0]])
TRANSFORM = (8, 6, 0, 6, -8, 0)


def render_table(tmp_path, measures=None, band_names=()):
    path = tmp_path / "classes.csv"
    write_class_table(str(path), COUNTS, MEANS, DEVIATIONS, measures or {}, band_names, {})
    return path.read_text("utf-8")


def test_columns_have_band_names_and_empty_class_is_blank(tmp_path):
    assert render_table(tmp_path, {"area_m2": COUNTS * 900.0}, ("red", "é")).splitlines() == [
        "class,pixels,share,area_m2,mean_red,std_red,mean_é,std_é",
        "1,3,0.75,2700,10,1,20,2",
        "2,0,0,0,,,,",
        "3,1,0.25,900,30,0,40.5,0",
    ]


def test_columns_default_to_band_numbers_without_area(tmp_path):
    assert render_table(tmp_path).splitlines()[:2] == [
        "class,pixels,share,mean_1,std_1,mean_2,std_2",
        "1,3,0.75,10,1,20,2",
    ]


@pytest.mark.parametrize("name", ["=1+1", "a;=1+1", "a\t@b", 'a",-1', "a\r\n+1", "same"])
def test_band_names_are_distinct_and_not_formulas(tmp_path, name):
    header, *rows = render_table(tmp_path, band_names=(name, name)).splitlines()
    assert (len(set(next(csv.reader([header])))), len(rows)) == (7, 3)
    assert all(cell.lstrip('"')[0].isalpha() for cell in re.split(r"[,;\t]", header))


@pytest.mark.parametrize(
    ("metadata", "expected_area"),
    [
        ({"geo": Georeference(transform=TRANSFORM, meters_per_unit=1)}, (100, "m2")),
        ({"geo": Georeference(transform=TRANSFORM, meters_per_unit=0.5)}, (25, "m2")),
        ({"geo": Georeference(transform=TRANSFORM, epsg=4326)}, None),
        ({"geo": Georeference(transform=TRANSFORM, epsg=3857, meters_per_unit=1)}, None),
        ({"spacing": {"y": Spacing(500, "nanometer"), "x": Spacing(4, "micrometer")}}, (2, "um2")),
        ({"spacing": {"y": Spacing(1), "x": Spacing(1)}}, None),
        ({"dpi": (300, 300)}, None),
    ],
)
def test_pixel_area_follows_transform_or_spacing(metadata, expected_area):
    assert (
        compute_pixel_area(SimpleNamespace(axes=("z", "y", "x"), metadata=Metadata(**metadata)))
        == expected_area
    )
