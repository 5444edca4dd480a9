"""Messages name existing options: as keywords in Python, and as flags on the command line."""

import ast
import json
import re
import subprocess
import sys

import numpy as np
import pytest
from click.testing import CliRunner

import kmeans_dask as kd
from kmeans_dask.cli import main
from kmeans_dask.settings import OPTION_NAMES, describe_settings, format_as_flags
from tests.end_to_end.samples import make_photo, save_image
from tests.generated_files import REPOSITORY_ROOT

PACKAGE_DIRECTORY = REPOSITORY_ROOT / "kmeans_dask"
FLAG = re.compile(r"(?<![\w-])(?:--[a-z][a-z-]*|-k\b)")
DASK_COMMAND = re.compile(r"'dask [^']*'")
BACKTICKED_NAME = re.compile(r"`([a-z_]+)(?:=([^`]+))?`")
SETTING_FLAGS = {"-k", *(f"--{name.replace('_', '-')}" for name in OPTION_NAMES)}
ALL_FLAGS = {
    flag for command in main.commands.values() for option in command.params for flag in option.opts
}


def iter_message_literals():
    """Yield (location, text) of each string in the package, other than docstrings.

    The replacement fields of an f-string become "{}".
    """
    for path in sorted(PACKAGE_DIRECTORY.rglob("*.py")):
        nodes = list(ast.walk(ast.parse(path.read_text())))
        excluded = {node.value for node in nodes if isinstance(node, ast.Expr)}
        for node in nodes:
            if isinstance(node, ast.JoinedStr):
                excluded.update(node.values)
                parts = (p.value if isinstance(p, ast.Constant) else "{}" for p in node.values)
                text = "".join(parts)
            elif isinstance(node, ast.Constant) and node not in excluded:
                text = node.value
            else:
                continue
            if isinstance(text, str):
                yield f"{path.relative_to(PACKAGE_DIRECTORY)}:{node.lineno}", text


@pytest.fixture(scope="module")
def messages():
    return list(iter_message_literals())


def run_command(*arguments, cwd):
    command = [sys.executable, "-m", "kmeans_dask", *arguments]
    return subprocess.run(command, cwd=cwd, capture_output=True, text=True)


def test_backticked_names_are_options_with_valid_choices(messages):
    choices = {spec.name: spec.choices for spec in describe_settings()}
    mentions = [
        (location, name, value.strip("'"))
        for location, text in messages
        for name, value in BACKTICKED_NAME.findall(text)
    ]
    assert len(mentions) > 30
    assert [
        (location, name, value)
        for location, name, value in mentions
        if name not in choices or (choices[name] and value not in ("", "{}", *choices[name]))
    ] == []


def test_flags_outside_cli_are_command_line_only_options(messages):
    mentions = [
        (location, flag)
        for location, text in messages
        if " " in text and not location.startswith("cli/")  # One word is a program's argument.
        for flag in FLAG.findall(DASK_COMMAND.sub("", text))
    ]
    assert mentions
    assert [mention for mention in mentions if mention[1] not in ALL_FLAGS - SETTING_FLAGS] == []


@pytest.mark.parametrize(
    ("message", "expected"),
    [
        ("Pass `overwrite=True`.", "Pass --overwrite."),
        ("Reduce `chunk_size` (now 8).", "Reduce --chunk-size (now 8)."),
        ("`bands=4,3,2` or `dither='ordered'`", "--bands 4,3,2 or --dither ordered"),
        ("The key `class` is missing.", "The key `class` is missing."),
    ],
)
def test_format_as_flags_rewrites_only_options(message, expected):
    assert format_as_flags(message) == expected


def test_error_names_keyword_in_python_and_flag_on_command_line(tmp_path):
    with pytest.raises(kd.UsageError, match=r"^`chunk_size` is 0"):
        kd.quantize("in.png", "out.png", chunk_size=0)
    process = run_command("quantize", "in.png", "-o", "out.png", "--chunk-size=0", cwd=tmp_path)
    assert process.stderr.startswith("Error: --chunk-size is 0")


def test_value_of_wrong_type_lists_the_choices():
    with pytest.raises(kd.UsageError, match="is True: expected one of floyd-steinberg, ordered"):
        kd.quantize("in.png", "out.png", dither=True)


def test_array_without_output_names_the_missing_argument():
    with pytest.raises(kd.UsageError, match=r"^No output was given"):
        kd.segment(np.zeros((2, 2)))


@pytest.mark.slow
def test_summary_names_keywords_in_python_and_flags_on_command_line(tmp_path):
    noise = np.random.default_rng(0).integers(0, 256, (200, 200, 3), np.uint8)
    source = save_image(tmp_path / "noise.jpg", noise, quality=5)
    summary = kd.quantize(source, tmp_path / "a.png")
    assert "in a new job, add `skip_if_larger=True`." in str(summary)
    process = run_command("quantize", source, "-o", "b.png", "--overwrite", "--json", cwd=tmp_path)
    assert "add --skip-if-larger." in process.stderr
    assert json.loads(process.stdout)["notes"][0].endswith("add --skip-if-larger.")


@pytest.mark.slow
def test_log_status_and_dry_run_print_flags_and_json_keeps_keywords(tmp_path):
    save_image(tmp_path / "in/color.png", make_photo())
    save_image(tmp_path / "in/gray.png", make_photo()[..., 0])
    arguments = ["quantize", "in", "-o", "out", "--bands", "3", "--per-image"]
    dry_run = run_command(*arguments, "--dry-run", cwd=tmp_path)
    job = run_command(*arguments, "--json", cwd=tmp_path)
    status = run_command("status", "out", cwd=tmp_path)
    (failure,) = json.loads(job.stdout)["failures"]
    assert "`bands" in failure["cause"]
    for text in (dry_run.stdout, job.stderr, status.stdout):
        assert "--bands" in text
        assert "`" not in text


@pytest.mark.parametrize("name", [name for name in main.commands if name != "drive"])
def test_help_starts_with_examples_that_parse(name):
    help_text = CliRunner().invoke(main, [name, "--help"]).output
    assert "`" not in help_text
    headings = re.findall(r"^ *([A-Z][a-z ]+):$", help_text, re.MULTILINE)
    assert headings[0] == "Examples"
    assert headings[1] == "Common options" or name in ("status", "stop")
    examples = re.findall(rf"^ +kmeans-dask {name} (.*)", help_text, re.MULTILINE)
    assert examples
    for example in examples:
        main.commands[name].make_context(name, example.split())  # Raises on invalid arguments.


def test_modules_use_the_package_logger():
    """The filters that redact credentials and record warnings do not apply to a child logger."""
    paths = PACKAGE_DIRECTORY.rglob("*.py")
    assert [path for path in paths if "getLogger(__name__)" in path.read_text()] == []
