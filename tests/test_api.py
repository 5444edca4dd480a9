"""The public API is discoverable: signatures, docstrings, static types and result types."""

import doctest
import inspect
import subprocess
import sys

import numpy as np
import pytest

import kmeans_dask as kd
from kmeans_dask import api
from kmeans_dask.cli import main
from kmeans_dask.settings import OPTION_NAMES, Settings
from tests.end_to_end.samples import make_photo, save_image
from tests.generated_files import API_METHODS, REPOSITORY_ROOT, parse_entries, split_docstring

FUNCTIONS = [kd.fit, kd.quantize, kd.segment, kd.open_image]
FUNCTIONS += [kd.Palette.predict, kd.Palette.save, kd.Palette.load]
TYPED_PROGRAM = """\
from pathlib import Path
from typing import assert_type

import numpy as np

import kmeans_dask as kd

image = np.zeros((4, 4, 3), np.uint8)
palette = kd.fit(image, 4, init=image[0], bands=[3, 2, 1], keep="#fff", mask=Path("mask.tif"))
assert_type(palette, kd.Palette)
palette.predict(image, nodata=0, workers=2)
summary = kd.quantize("in", Path("out"), palette=palette, dither="ordered")
assert_type(summary.n_iter, int | None)
assert_type(summary.palette, kd.Palette | None)
assert_type(kd.segment("in", "out", majority=3, dry_run=True), kd.DryRun)
kd.fit(image, max_iters=3)  # error
kd.fit(image, max_iter="3")  # error
kd.fit(image, dither="ordered")  # error
kd.quantize("in", "out", dither="random")  # error
kd.quantize("in", "out", majority=3)  # error
kd.segment("in", "out", paint="even")  # error
palette.predict(image, seed=1)  # error
kd.open_image("a.tif", masked=True, bands="1-3", chunk_size=512)
kd.open_image("a.tif", workers=2)  # error
"""


def get_option_parameters(function):
    parameters = inspect.signature(function).parameters
    return {name: parameters[name] for name in parameters if name in OPTION_NAMES}


def get_documented_names(value, section_title):
    _, sections = split_docstring(inspect.getdoc(value))
    return [name for name, _, _ in parse_entries(sections[section_title])]


@pytest.fixture
def input_directory(tmp_path):
    for seed in range(2):
        save_image(tmp_path / "in" / f"{seed}.png", make_photo(seed=seed))
    return tmp_path / "in"


@pytest.mark.parametrize(
    ("name", "command_only_options"),
    [
        ("quantize", set()),
        ("segment", set()),
        ("fit", {"overwrite", "dry_run", "report", "per_image"}),
    ],
)
def test_signature_has_the_options_of_the_command(name, command_only_options):
    command_options = {option.name for option in main.commands[name].params} & set(OPTION_NAMES)
    assert set(get_option_parameters(getattr(kd, name))) == command_options - command_only_options


def test_predict_accepts_exactly_the_options_in_its_signature():
    palette = kd.fit(image := make_photo(), 2)
    parameters = get_option_parameters(palette.predict)
    assert {"bands", "nodata", "workers"} <= parameters.keys()
    palette.predict(image, **{name: parameter.default for name, parameter in parameters.items()})
    for name in set(OPTION_NAMES) - parameters.keys():
        with pytest.raises(kd.UsageError, match=f"predict has no option '{name}'"):
            palette.predict(image, **{name: getattr(Settings(), name)})


@pytest.mark.parametrize("function", FUNCTIONS)
def test_every_parameter_has_a_type_a_description_and_the_default_of_settings(function):
    parameters = dict(inspect.signature(function).parameters)
    parameters.pop("self", None)
    assert get_documented_names(function, "Parameters") == list(parameters)
    for parameter in parameters.values():
        assert parameter.kind != parameter.VAR_KEYWORD
        assert parameter.annotation is not parameter.empty
    for name, parameter in get_option_parameters(function).items():
        assert parameter.default == getattr(Settings(), name)


def test_reference_page_covers_all_public_names():
    assert set(API_METHODS) == set(dir(kd)) - {"__version__"}


def test_docstring_examples_pass():
    result = doctest.testmod(api)
    assert result.attempted > 0
    assert result.failed == 0


@pytest.mark.slow
def test_mypy_accepts_valid_keywords_and_rejects_invalid_ones(tmp_path):
    (program := tmp_path / "program.py").write_text(TYPED_PROGRAM)
    command = [sys.executable, "-m", "mypy", "--follow-imports=silent", program]
    output = subprocess.run(command, cwd=REPOSITORY_ROOT, capture_output=True, text=True).stdout
    error_lines = {int(line.split(":")[1]) for line in output.splitlines() if ": error:" in line}
    lines = enumerate(TYPED_PROGRAM.splitlines(), start=1)
    assert error_lines == {number for number, line in lines if line.endswith("# error")}, output


def test_summary_has_every_json_key_as_a_documented_attribute(input_directory, tmp_path):
    summary = kd.quantize(input_directory, tmp_path / "out", 4, bands=[1], init="forgy")
    assert isinstance(summary, kd.Summary)
    fields = summary.to_dict()
    assert fields.keys() | {"palette", "exit_status"} == set(
        get_documented_names(kd.Summary, "Attributes")
    )
    assert (fields.pop("failures"), summary.failures) == ([], {})
    for name, value in fields.items():
        assert np.array_equal(getattr(summary, name), value), name
    palette = kd.fit(input_directory, 4, bands=[1], init="forgy")
    assert (summary.n_iter, summary.errors) == (palette.n_iter, palette.errors)
    assert summary.stop_reason == palette.stop_reason


def test_summary_without_shared_palette_has_no_fit_attributes(input_directory, tmp_path):
    summary = kd.quantize(input_directory, tmp_path / "out", per_image=True)
    assert (summary.n_iter, summary.errors, summary.stop_reason) == (None, None, None)
    assert "Palette: per image" in str(summary).splitlines()


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({"tol": 0.9}, "Converged after 2 iterations (relative error change below 0.9)"),
        ({"max_iter": 1}, "Stopped after 1 iteration (`max_iter` reached)"),
        ({"min_shift": 999}, "Converged after 1 iteration (no centre moved further than 999)"),
    ],
)
def test_summary_text_names_the_stopping_criterion(tmp_path, options, expected):
    summary = kd.quantize(make_photo(), tmp_path / "a.png", init="macqueen", **options)
    assert expected in str(summary).splitlines()


def test_summary_text_omits_the_fit_of_a_given_palette(input_directory, tmp_path):
    palette = kd.fit(input_directory, init="macqueen", tol=0.9)
    for source, output in ((input_directory, "out"), (make_photo(), "a.png")):
        assert "iteration" not in str(kd.quantize(source, tmp_path / output, palette=palette))


def test_summary_text_separates_finished_inputs_from_omitted_outputs(input_directory, tmp_path):
    noise = np.random.default_rng(0).integers(0, 256, (200, 200, 3), np.uint8)
    save_image(input_directory / "noise.jpg", noise, quality=5)
    for expected in ("2 done, 1 larger than its input", "2 already done, 1 larger than its input"):
        summary = kd.quantize(input_directory, tmp_path / "out", skip_if_larger=True)
        assert f": {expected} in " in str(summary)


def test_dry_run_returns_its_own_type(input_directory, tmp_path):
    result = kd.segment(input_directory, tmp_path / "out", dry_run=True)
    assert isinstance(result, kd.DryRun)
    assert not isinstance(result, kd.Summary)
    documented_names = get_documented_names(kd.DryRun, "Attributes")
    fields = {name: getattr(result, name) for name in documented_names}
    assert result.to_dict() == fields | {"dry_run": True, "done": 0}
    assert result.files == 2


@pytest.mark.parametrize("init", ["forgy", [[0, 0, 0], [9, 9, 9]]])
def test_init_with_palette_is_rejected(tmp_path, init):
    image, palette = np.zeros((2, 2, 3), "uint8"), [[0, 0, 0], [255, 255, 255]]
    with pytest.raises(kd.UsageError, match="`init` has no effect with `palette`"):
        kd.quantize(image, tmp_path / "a.png", palette=palette, init=init)
