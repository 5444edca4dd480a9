import csv
import json
import subprocess
import sys

import click
import numpy as np
import pytest
import tifffile
from PIL import Image
from sklearn.metrics import calinski_harabasz_score, davies_bouldin_score

import kmeans_dask as kd
from kmeans_dask.cli.options import parse_integer_list
from kmeans_dask.compare.command import run_comparison
from kmeans_dask.compare.results import suggest_n_clusters
from kmeans_dask.core.initialization.registry import INIT_METHODS
from kmeans_dask.io.formats.image.reader import ImageRaster


def make_photo(seed=0, shape=(90, 120)):
    rng = np.random.default_rng(seed)
    gradient = Image.fromarray(rng.integers(0, 256, (4, 5, 3), np.uint8)).resize(shape[::-1])
    return (np.asarray(gradient) + rng.integers(-9, 9, (*shape, 3))).clip(0, 255).astype(np.uint8)


@pytest.fixture(scope="module")
def input_directory(tmp_path_factory):
    directory = tmp_path_factory.mktemp("inputs")
    (directory / "archive").mkdir()
    for index in range(3):
        Image.fromarray(make_photo(index)).save(directory / "archive" / f"{index}.png")
    Image.fromarray(make_photo()).save(directory / "photo.png")
    Image.fromarray(make_photo()).save(directory / "photo.jpg")
    Image.fromarray(np.dstack([make_photo(), np.full((90, 120), 255, "u1")])).save(
        directory / "alpha.png"
    )
    tifffile.imwrite(directory / "tiled.tif", make_photo(), tile=(32, 32))
    scene = np.concatenate([make_photo(1), make_photo(2)], axis=2).astype(np.float32) / 7
    scene[:9, :30] = np.nan
    tifffile.imwrite(
        directory / "scene.tif", scene, planarconfig="contig", photometric="minisblack"
    )
    return directory


def run_compare_command(*arguments):
    command = [sys.executable, "-m", "kmeans_dask", "compare", *map(str, arguments)]
    return subprocess.run(command, capture_output=True, text=True)


def assert_matches_quantize(source, options, directory, inits=("auto", "bradley-fayyad"), **kwargs):
    comparison = run_comparison(
        [str(source)], options, cluster_counts=[3, 6], inits=inits, **kwargs
    )
    assert len(comparison.trials) == 2 * len(inits) * kwargs.get("repeat_count", 1)
    for index, trial in enumerate(comparison.trials):
        trial_options = {"init": trial.init, "seed": trial.seed}
        summary = kd.quantize(
            source, directory / str(index), trial.n_clusters, **options | trial_options
        )
        row = trial.to_dict()
        assert (row["mse"], row["psnr"]) == pytest.approx((summary.mse, summary.psnr), rel=1e-9)
        if kwargs.get("measure_sizes", True):
            assert (row["bytes_in"], row["bytes_out"]) == (summary.bytes_in, summary.bytes_out)
        if summary.palette:
            assert row["n_iter"] == summary.palette.n_iter


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("photo.png", {"space": "lab", "dither": "ordered"}),
        ("photo.jpg", {"chunk_size": 40, "keep": "#ff0000"}),
        ("alpha.png", {"strategy": "blockwise"}),
        ("tiled.tif", {"chunk_size": 64}),
        ("tiled.tif", {"chunk_size": 64, "cache": 0, "format": "tif"}),
        ("scene.tif", {"standardize": True}),
        ("archive", {}),
        ("archive", {"cache": 0, "chunk_size": 64}),
        ("archive", {"per_image": True}),
        ("photo.png", {"format": "zarr"}),
        ("photo.png", {"target_psnr": 17}),
    ],
)
def test_metrics_match_quantize(input_directory, tmp_path, name, options):
    assert_matches_quantize(input_directory / name, options, tmp_path)


@pytest.mark.parametrize("options", [{}, {"space": "oklab", "strategy": "blockwise"}])
def test_errors_match_quantize_for_each_seed_without_sizes(input_directory, tmp_path, options):
    inits = ("forgy", "kmeans++")
    assert_matches_quantize(
        input_directory / "archive", options, tmp_path, inits, repeat_count=2, measure_sizes=False
    )


@pytest.mark.slow
@pytest.mark.parametrize("strategy", ["histogram", "blockwise"])
@pytest.mark.parametrize("name", ["photo.jpg", "tiled.tif", "archive"])
def test_metrics_match_quantize_on_cluster(input_directory, tmp_path, dask_cluster, name, strategy):
    options = {"scheduler": dask_cluster.address, "chunk_size": 64, "strategy": strategy}
    assert_matches_quantize(input_directory / name, options, tmp_path)


def test_metrics_match_output_pixels_and_size(input_directory, tmp_path):
    source, result = input_directory / "photo.png", tmp_path / "result.png"
    kd.quantize(source, result, 5, init="maximin")
    mse = np.square(np.asarray(Image.open(result).convert("RGB"), float) - make_photo()).mean() * 3
    (row,) = run_comparison([str(source)], {}, cluster_counts=[5], inits=["maximin"]).to_dict()[
        "results"
    ]
    assert row["mse"] == pytest.approx(mse)
    assert row["psnr"] == pytest.approx(10 * np.log10(3 * 255**2 / mse))
    assert row["saving"] == 1 - result.stat().st_size / source.stat().st_size


def test_all_init_methods_share_one_read(input_directory, monkeypatch):
    read_paths, original_read = [], ImageRaster.read
    monkeypatch.setattr(
        ImageRaster, "read", lambda *args: read_paths.append(args[0].name) or original_read(*args)
    )
    comparison = run_comparison([str(input_directory / "archive")], {}, cluster_counts=[2, 4])
    assert list(comparison.group_metrics()) == [(init, k) for k in (2, 4) for init in INIT_METHODS]
    assert sorted(read_paths) == sorted(map(str, (input_directory / "archive").iterdir()))
    read_paths.clear()
    inits = sorted(INIT_METHODS.keys() - {"bradley-fayyad"})  # That method rereads the chunks.
    run_comparison(
        [str(input_directory / "archive")],
        {"cache": 0},
        inits=inits,
        repeat_count=2,
        measure_sizes=False,
    )
    assert len(read_paths) == 3


def test_suggestion_is_true_color_count(tmp_path):
    rng = np.random.default_rng(0)
    colors = np.array([[20, 20, 20], [230, 230, 230], [200, 30, 30], [30, 30, 200], [90, 40, 40]])
    pixels = colors[rng.integers(5, size=(60, 60))]
    for noise, rule in ((rng.integers(-6, 7, pixels.shape), "elbow"), (0, "lossless")):
        Image.fromarray((pixels + noise).astype(np.uint8)).save(source := tmp_path / "five.png")
        suggestion = run_comparison(
            [str(source)], {}, cluster_counts=range(2, 12), inits=["auto"]
        ).suggestion
        assert suggestion.n_clusters == 5
        assert suggestion.rule.startswith(rule)
    assert suggest_n_clusters({4: 9.0, 8: 3.0}) is None


def test_command_prints_table_and_writes_files(input_directory, tmp_path):
    csv_path, json_path, plot_path = (
        tmp_path / f"out.{extension}" for extension in ("csv", "json", "svg")
    )
    arguments = "-k", "2,4,8", "--init", "auto, k-means++", "--repeats", 2, "--seed", 7
    process = run_compare_command(
        input_directory / "photo.png",
        *arguments,
        "-o",
        csv_path,
        "-o",
        json_path,
        "--plot",
        plot_path,
    )
    assert process.returncode == 0, process.stderr
    json_result, lines = json.loads(json_path.read_text()), process.stdout.splitlines()
    rows = list(csv.DictReader(csv_path.read_text().splitlines()))
    assert [float(row["mse"]) for row in rows] == [row["mse"] for row in json_result["results"]]
    assert [row["seed"] for row in rows] == ["7", "8"] * 6
    last_row = dict(zip(lines[0].split(), lines[6].replace(" s ", " ").split(), strict=False))
    assert (last_row["init"], last_row["k"]) == ("k-means++", "8")
    mean = np.mean([row["mse"] for row in json_result["results"][-2:]])
    assert float(last_row["MSE"]) == pytest.approx(mean, rel=1e-4)
    assert (
        lines[-1]
        == f"Suggested k: {json_result['suggested_k']} ({json_result['suggestion_rule']})."
    )
    svg_text = plot_path.read_text()
    assert f"suggested k = {json_result['suggested_k']}" in svg_text
    assert svg_text.count("<image") == 8


def test_truncated_input_does_not_affect_other_inputs(input_directory, tmp_path):
    (tmp_path / "truncated.png").write_bytes((input_directory / "photo.png").read_bytes()[:3000])
    process = run_compare_command(
        tmp_path, input_directory / "photo.jpg", "--init", "auto", "--json"
    )
    result = json.loads(process.stdout)
    assert (process.returncode, result["done"], result["failed"]) == (3, 1, 1)
    assert "truncated.png" in process.stderr
    for options in ({}, {"cache": 0}, {"per_image": True}):
        comparison = run_comparison(
            [str(tmp_path), str(input_directory / "photo.jpg")], options, inits=["auto"]
        )
        assert comparison.trials[0].metrics.mse == result["results"][0]["mse"]
        assert list(comparison.failures) == [str(tmp_path / "truncated.png")]
        with pytest.raises(kd.InputError, match=r"truncated\.png"):
            run_comparison([str(tmp_path)], options, inits=["auto"])


def test_existing_files_are_not_overwritten(tmp_path):
    source, csv_path, init_path = (
        tmp_path / name for name in ("in.png", "existing.csv", "init.json")
    )
    Image.fromarray(make_photo()).save(source)
    csv_path.write_text("user data")
    kd.fit(source, 3).save(init_path)
    original_contents = {path: path.read_bytes() for path in tmp_path.iterdir()}
    for options, kwargs in (
        ({}, {"table_paths": [str(csv_path)]}),
        ({"overwrite": True}, {"plot_path": str(source)}),
        ({"overwrite": True}, {"table_paths": [str(init_path)]}),
    ):
        with pytest.raises(kd.OutputError):
            run_comparison([str(source)], options, inits=["auto", str(init_path)], **kwargs)
    assert {path: path.read_bytes() for path in tmp_path.iterdir()} == original_contents
    run_comparison(
        [str(source)], {"overwrite": True}, inits=[str(init_path)], table_paths=[str(csv_path)]
    )
    assert csv_path.read_text().splitlines()[1].startswith(f"{init_path},3,")


@pytest.mark.parametrize(
    ("options", "kwargs", "message"),
    [
        ({}, {"inits": ["forgey"]}, "forgy"),
        ({}, {"cluster_counts": [0, 4]}, "`n_clusters` is 0"),
        ({}, {"table_paths": ["table.xlsx"]}, r"\.csv or \.json"),
        ({}, {"plot_path": "plot.bmp"}, r"\.png"),
        ({"dither": "ordered"}, {"measure_sizes": False}, "--no-sizes"),
    ],
)
def test_invalid_arguments_raise_usage_error(input_directory, options, kwargs, message):
    with pytest.raises(kd.UsageError, match=message):
        run_comparison([str(input_directory / "photo.png")], options, **kwargs)


@pytest.mark.parametrize(
    ("name", "options"),
    [("photo.png", {}), ("scene.tif", {"standardize": True, "strategy": "blockwise"})],
)
def test_validity_indices_match_scikit_learn(input_directory, name, options):
    path = input_directory / name
    values = tifffile.imread(path) if name == "scene.tif" else np.asarray(Image.open(path))
    options = options | {"chunk_size": 64}
    comparison = run_comparison([str(path)], options, cluster_counts=[1, 5], inits=["auto"])
    single_cluster_row, row = (trial.to_dict() for trial in comparison.trials)
    labels = kd.fit(path, 5, **options).predict(path)
    points, labels = values[labels >= 0].astype(float), labels[labels >= 0]
    points /= points.std(axis=0) if "standardize" in options else 1
    assert row["calinski_harabasz"] == pytest.approx(calinski_harabasz_score(points, labels))
    assert row["davies_bouldin"] == pytest.approx(davies_bouldin_score(points, labels))
    assert single_cluster_row["calinski_harabasz"] is single_cluster_row["davies_bouldin"] is None


@pytest.mark.parametrize("options", [{"normalize": "l2"}, {"min_bands": 2, "nodata": 100}])
def test_options_that_quantize_lacks_are_compared_without_outputs(input_directory, options):
    path = input_directory / "photo.png"
    comparison = run_comparison([str(path)], options, cluster_counts=[4], inits=["auto"])
    row, palette = comparison.trials[0].to_dict(), kd.fit(path, 4, **options)
    labels = palette.predict(path, nodata=options.get("nodata"))
    points = np.asarray(Image.open(path), float)
    if "normalize" in options:
        points /= np.linalg.norm(points, axis=-1, keepdims=True)
    else:
        points[points == 100] = np.nan
    expected = np.nansum(np.square(points - palette.centers[labels])[labels >= 0])
    assert row["sse"] == pytest.approx(expected, rel=1e-4)
    assert 10 < row["psnr"] < 60


def test_cluster_counts_accept_ascending_ranges():
    assert parse_integer_list("2-4, 8 10 - 11") == (2, 3, 4, 8, 10, 11)
    for text in ("12-2", "2-", "2-4-6", "two"):
        with pytest.raises(click.BadParameter, match="2-12"):
            parse_integer_list(text)
