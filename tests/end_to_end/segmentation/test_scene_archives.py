"""Archives of scenes with one file for each band, and masks that differ from input to input."""

import csv
import shutil

import numpy as np
import pytest
from affine import Affine

import kmeans_dask as kd
from kmeans_dask.errors import InputError, OutputError, UsageError
from kmeans_dask.io.bands.files import describe_band_mismatch
from tests.end_to_end.readers import find_nearest_centers, read_labels
from tests.end_to_end.samples import (
    UTM_GEOREFERENCE,
    make_photo,
    run_cli_json,
    save_geotiff,
    save_image,
    snapshot_directory,
)

BANDS = ("B02", "B03", "B08")
NAMES = ("2024-05", "2024-06", "site.north")
OPTIONS = {"stack_pattern": "*_B0?.tif", "mask": "{dir}/SCL.tif", "mask_values": "4,5"}


def write_cloud_layer(directory, seed):
    """Write a 20 m layer, and return where it is valid on the 10 m grid."""
    layer = np.random.default_rng(seed).integers(3, 7, (12, 16, 1), "uint8")
    transform = UTM_GEOREFERENCE["transform"] @ Affine.scale(2)
    save_geotiff(directory / "SCL.tif", layer, transform=transform)
    return np.isin(layer[..., 0], [4, 5]).repeat(2, axis=0).repeat(2, axis=1)


def write_scene(directory, seed, bands=BANDS):
    directory.mkdir(parents=True)
    values = make_photo(24, 32, len(bands), "uint16", seed)
    for index, band in enumerate(bands):
        save_geotiff(directory / f"T33_{seed}_{band}.tif", values[..., [index]])
    return values, write_cloud_layer(directory, seed)


@pytest.fixture
def scenes(tmp_path):
    return {name: write_scene(tmp_path / "in" / name, seed) for seed, name in enumerate(NAMES)}


def assert_labels(path, values, valid, centers):
    expected = (find_nearest_centers(values, centers) + 1) * valid
    np.testing.assert_array_equal(read_labels(path)[0], expected)


@pytest.mark.parametrize("chunk_size", [2048, 8])
def test_scenes_share_one_fit_of_their_valid_pixels(tmp_path, scenes, chunk_size):
    summary = kd.segment(tmp_path / "in", tmp_path / "out", 4, chunk_size=chunk_size, **OPTIONS)
    assert (summary.done, summary.ignored) == (3, {})
    assert {path.name for path in tmp_path.glob("out/*.tif")} == {f"{n}.tif" for n in NAMES}
    pixels = np.concatenate([values[valid] for values, valid in scenes.values()])
    palette = summary.palette
    assert palette.counts.sum() == len(pixels)
    for name, (values, valid) in scenes.items():
        assert_labels(tmp_path / "out" / f"{name}.tif", values, valid, palette.centers)
    np.testing.assert_array_equal(kd.fit(tmp_path / "in", 4, **OPTIONS).centers, palette.centers)


def test_palette_remembers_the_pattern(tmp_path, scenes):
    kd.fit(tmp_path / "in", 4, **OPTIONS).save(tmp_path / "palette.json")
    palette = kd.Palette.load(tmp_path / "palette.json")
    kd.segment(tmp_path / "in", tmp_path / "out", palette=tmp_path / "palette.json")
    for name, (values, _) in scenes.items():
        assert_labels(tmp_path / "out" / f"{name}.tif", values, True, palette.centers)
    directory, expected = tmp_path / "in" / NAMES[0], read_labels(tmp_path / "out/2024-05.tif")[0]
    np.testing.assert_array_equal(palette.predict(directory) + 1, expected)
    files = [path.rename(tmp_path / path.name[-7:]) for path in sorted(directory.glob("T33*"))]
    np.testing.assert_array_equal(palette.predict(files) + 1, expected)


@pytest.mark.parametrize("bands", [(), (3, 1)])
@pytest.mark.parametrize("name", NAMES[:2])
def test_bands_of_an_array_are_matched_with_the_band_files(tmp_path, scenes, name, bands):
    pattern = {"stack_pattern": OPTIONS["stack_pattern"]}
    palette = kd.fit(tmp_path / "in", 4, bands=bands, **pattern)
    expected = palette.predict(tmp_path / "in" / name)
    image = kd.open_image(tmp_path / "in" / name, **pattern).isel(band=[2, 0, 1])
    for index, source in enumerate([image, image.to_dataset("band")]):
        np.testing.assert_array_equal(palette.predict(source), expected)
        kd.segment(source, tmp_path / f"{index}.tif", palette=palette)
        np.testing.assert_array_equal(read_labels(tmp_path / f"{index}.tif")[0], expected + 1)


def test_band_files_are_matched_with_the_bands_of_an_array(tmp_path, scenes):
    directory, pattern = tmp_path / "in" / NAMES[0], {"stack_pattern": OPTIONS["stack_pattern"]}
    image = kd.open_image(directory, **pattern).isel(band=[2, 0, 1])
    palette = kd.fit(image, 4)
    np.testing.assert_array_equal(palette.predict(directory, **pattern), palette.predict(image))


def test_one_scene_has_a_file_output_and_a_prediction(tmp_path, scenes):
    directory, (values, valid) = tmp_path / "in" / NAMES[0], scenes[NAMES[0]]
    palette = kd.segment(directory, tmp_path / "a.tif", 4, **OPTIONS).palette
    assert_labels(tmp_path / "a.tif", values, valid, palette.centers)
    labels = palette.predict(directory, **OPTIONS)
    np.testing.assert_array_equal(labels + 1, read_labels(tmp_path / "a.tif")[0])
    kd.segment(directory, tmp_path / "out", palette=palette, **OPTIONS)
    assert_labels(tmp_path / "out" / f"{NAMES[0]}.tif", values, valid, palette.centers)


def test_image_table_has_the_clear_area_of_each_scene(tmp_path, scenes):
    kd.segment(tmp_path / "in", tmp_path / "out", 4, image_table=tmp_path / "a.csv", **OPTIONS)
    rows = list(csv.DictReader((tmp_path / "a.csv").read_text("utf-8-sig").splitlines()))
    for name, (_, valid) in scenes.items():
        area = sum(float(row["area_m2"]) for row in rows if row["input"].endswith(name))
        assert area == pytest.approx(100 * valid.sum())


def test_results_of_another_job_are_not_a_scene(tmp_path, scenes):
    for name in ("out-1", "out-2"):
        options = OPTIONS | {"stack_pattern": "*.tif"}
        summary = kd.segment(tmp_path / "in", tmp_path / "in" / name, 3, **options)
        assert (summary.done, summary.failures) == (len(scenes), {})


def test_pattern_may_have_directories(tmp_path):
    for seed in range(2):
        write_scene(tmp_path / "in" / f"s{seed}" / "R10m", seed)
    kd.segment(tmp_path / "in", tmp_path / "out", 3, stack_pattern="R*m/*_B0?.tif")
    assert sorted(path.name for path in tmp_path.glob("out/*.tif")) == ["s0.tif", "s1.tif"]


def test_mask_is_not_a_band_although_it_matches(tmp_path, scenes):
    palette = kd.fit(tmp_path / "in", 3, **OPTIONS | {"stack_pattern": "*.tif"})
    assert palette.centers.shape == (3, len(BANDS))


@pytest.mark.parametrize("bands", [("B02", "B08"), ("B02", "B04", "B08")])
@pytest.mark.parametrize("palette_origin", ["fitted", "saved", "given"])
def test_scene_without_a_band_fails_by_name(tmp_path, scenes, bands, palette_origin):
    expected = kd.fit(tmp_path / "in", 4, **OPTIONS)
    inputs, options = tmp_path / "in", dict(OPTIONS)
    if palette_origin == "saved":
        kd.segment(inputs, tmp_path / "out", 4, **options)
        inputs = [inputs / "partial", inputs / "partial-2"]
        write_scene(inputs[1], 8, bands)
    elif palette_origin == "given":
        options["palette"] = expected
    write_scene(tmp_path / "in" / "partial", 7, bands)
    summary = kd.segment(inputs, tmp_path / "out", 4, **options)
    assert "partial lacks T33_0_B03" in summary.failures[str(tmp_path / "in" / "partial")]
    assert len(list(tmp_path.glob("out/*.tif"))) == len(scenes)
    np.testing.assert_array_equal(summary.palette.centers, expected.centers)


@pytest.mark.parametrize(
    ("names", "expected_names", "message"),
    [
        ("b_B1 b_B2", "a_1_B1 a_1_B2", None),
        ("B1_s2_10m B2_s2_20m", "B1_s1_10m B2_s1_20m", None),
        ("C01_c2024001 C02_c2024002", "C01_c2024107 C02_c2024109", None),
        ("B02_10m B03_10m", "B02_10m B03_10m B11_20m", "lacks B11_20m of"),
        ("B02", "B02 B03", "lacks B03 of"),
        ("B07 B08 B8A", "B07 B08", "has B8A in addition"),
        ("v_20240101 v_20240301", "v_20240101 v_20240201", "lacks v_20240201 of"),
    ],
)
def test_band_files_are_compared_without_the_scene_name(names, expected_names, message):
    mismatch = describe_band_mismatch(names.split(), expected_names.split(), "other")
    assert mismatch.startswith(message) if message else mismatch is None


@pytest.mark.parametrize("changed_file", ["band", "mask"])
def test_changed_file_redoes_only_its_scene(tmp_path, scenes, changed_file):
    def run_job():
        return kd.segment(tmp_path / "in", tmp_path / "out", 4, report=True, **OPTIONS)

    centers, directory = run_job().palette.centers, tmp_path / "in" / NAMES[1]
    (directory / "notes.txt").write_text("Not a dependency.")
    (directory / "SCL.tif").touch()
    assert (run_job().done, kd.verify(tmp_path / "out").stale) == (0, [])
    values, valid = scenes[NAMES[1]]
    if changed_file == "mask":
        valid = write_cloud_layer(directory, seed=9)
    else:
        values[..., 2] //= 2
        save_geotiff(directory / "T33_1_B08.tif", values[..., 2:])
    output = tmp_path / "out" / f"{NAMES[1]}.tif"
    assert kd.verify(tmp_path / "out").stale == [str(output)]
    assert run_job().done == 1
    assert_labels(output, values, valid, centers)


@pytest.mark.parametrize("name", ["T33_0_B03.tif", "SCL.tif"])
@pytest.mark.parametrize("options", [OPTIONS, {"stack": True}])
def test_output_cannot_replace_a_band_or_a_mask(tmp_path, scenes, name, options):
    directory = tmp_path / "in" / NAMES[0]
    before = snapshot_directory(directory)
    with pytest.raises(OutputError):
        kd.segment(directory, directory / name, 3, overwrite=True, **options)
    assert snapshot_directory(directory) == before


def test_invalid_patterns_are_rejected(tmp_path, scenes):
    with pytest.raises(InputError, match="matches none of the images"):
        kd.fit(tmp_path / "in", stack_pattern="*.TIF")
    for options in ({"stack_pattern": "../*.tif"}, {"stack_pattern": "*.tif", "stack": True}):
        with pytest.raises(UsageError, match="`stack_pattern`"):
            kd.fit(tmp_path / "in", **options)


def test_job_file_survives_a_move(tmp_path):
    project = tmp_path / "project"
    (project / "masks").mkdir(parents=True)
    for seed in range(2):
        write_scene(project / "in" / f"s{seed}", seed)
        (project / "in" / f"s{seed}" / "SCL.tif").rename(project / "masks" / f"s{seed}.tif")
    (project / "job.toml").write_text(
        "command = 'segment'\ninputs = 'in'\noutput = 'out'\nstack_pattern = '*_B*.tif'\n"
        "mask = 'masks/{stem}.tif'\nmask_values = [4, 5]\n"
    )
    assert run_cli_json("run", project / "job.toml")["done"] == 2
    shutil.move(project, tmp_path / "moved")
    assert run_cli_json("run", tmp_path / "moved" / "job.toml")["skipped"] == 2


def test_masks_among_the_inputs_are_not_inputs(tmp_path):
    masks = {name: make_photo(20, 30, 1, seed=seed) > 128 for seed, name in enumerate("ab")}
    for name in "abc":
        save_image(tmp_path / "in" / f"{name}.png", make_photo(20, 30))
    for name, mask in masks.items():
        save_image(tmp_path / "in" / f"{name}_mask.png", mask)
    summary = kd.segment(tmp_path / "in", tmp_path / "out", 3, mask="{dir}/{stem}_mask.png")
    (message,) = summary.failures.values()
    assert "c.png has no mask" in message
    assert sorted(path.stem for path in tmp_path.glob("out/*.png")) == ["a", "b"]
    for name, mask in masks.items():
        labels = read_labels(tmp_path / "out" / f"{name}.png")[0]
        np.testing.assert_array_equal(labels > 0, mask[..., 0])


def test_output_directory_cannot_replace_masks(tmp_path):
    for name in "ab":
        save_image(tmp_path / "in" / f"{name}.png", make_photo(20, 30))
        save_image(tmp_path / "masks" / f"{name}.png", np.ones((20, 30), "uint8"))
    mask = tmp_path / "masks" / "{stem}.png"
    with pytest.raises(OutputError, match="is an input"):
        kd.segment(tmp_path / "in", tmp_path / "masks", 3, mask=mask, overwrite=True)


def test_array_has_no_mask_template():
    with pytest.raises(UsageError, match="an array has no directory"):
        kd.fit(make_photo(), 3, mask="{dir}/mask.png")


@pytest.mark.slow
def test_scenes_on_s3(tmp_path, scenes, s3):
    s3.upload_path(tmp_path / "in", "in")
    summary = kd.segment(f"{s3.url}/in", tmp_path / "out", 4, **OPTIONS)
    for name, (values, valid) in scenes.items():
        assert_labels(tmp_path / "out" / f"{name}.tif", values, valid, summary.palette.centers)
    assert kd.segment(f"{s3.url}/in", tmp_path / "out", 4, **OPTIONS).skipped == len(scenes)


@pytest.mark.slow
def test_scenes_on_a_cluster(tmp_path, scenes, dask_cluster):
    options = OPTIONS | {"scheduler_file": dask_cluster.scheduler_file, "chunk_size": 8}
    centers = kd.segment(tmp_path / "in", tmp_path / "out", 4, **options).palette.centers
    np.testing.assert_array_equal(centers, kd.fit(tmp_path / "in", 4, **OPTIONS).centers)
    for name, (values, valid) in scenes.items():
        assert_labels(tmp_path / "out" / f"{name}.tif", values, valid, centers)
