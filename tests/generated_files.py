"""Generators of the files that derive from `Settings` and from the public docstrings."""

import dataclasses
import inspect
import re
from pathlib import Path
from typing import get_type_hints

import kmeans_dask as kd
from kmeans_dask.settings import ExecutionOptions, Settings, describe_settings, format_as_flags
from kmeans_dask.signatures import format_annotation

REPOSITORY_ROOT = Path(__file__).parent.parent
OPTIONS_MARKER = "<!-- settings -->\n"
KEYWORDS_HEADER = '''\
"""The keyword arguments of the public functions, for editors and type checkers.

Do not edit: `python -m tests.test_docs` generates this file from `Settings`.
"""

import os
from collections.abc import Sequence
from typing import Literal, TypedDict

from numpy.typing import ArrayLike

from kmeans_dask.core.palette import BasePalette

type StrPath = str | os.PathLike[str]
type PaletteLike = StrPath | BasePalette | ArrayLike
'''
KEYWORD_CLASS_BASES = {
    "ReadKeywords": "TypedDict",
    "OpenKeywords": "ReadKeywords",
    "PredictKeywords": "ReadKeywords",
    "FitKeywords": "PredictKeywords",
    "OutputKeywords": "FitKeywords",
    "QuantizeKeywords": "OutputKeywords",
    "SegmentKeywords": "OutputKeywords",
}
# The functions accept more types than `Settings` stores, and convert them.
ACCEPTED_TYPES = {
    "init": "PaletteLike",
    "palette": "PaletteLike | None",
    "keep": "str | Sequence[str]",
    "exclude": "str | Sequence[str]",
    "mask_values": "int | str | Sequence[int]",
    "bands": "str | Sequence[int | str]",
}
API_HEADER = """\
# API reference

<!-- Do not edit: `python -m tests.test_docs` generates this page from the docstrings. -->

All names are attributes of `kmeans_dask`. The [Python guide](python.md) has examples.

| Type name | Meaning |
|---|---|
| `StrPath` | A `str` or an `os.PathLike`: a local path or an fsspec URL |
| `PaletteLike` | A palette file, a `Palette`, or an array with one row per centre. For `init`, \
also the name of a method. |
| `ProgressCallback` | A function of `(stage: str, done: int, total: int \\| None, unit: str)` |
"""
API_METHODS = {
    "fit": "",
    "fit_per_image": "",
    "quantize": "",
    "segment": "",
    "open_image": "",
    "verify": "",
    "Palette": "predict save load",
    "Summary": "to_dict",
    "DryRun": "to_dict",
    "Verification": "to_dict",
    "KMeans": "fit fit_predict fit_transform predict transform score",
    "KMeansDaskError": "",
    "UsageError": "",
    "InputError": "",
    "OutputError": "",
    "ClusterError": "",
}


def get_keywords_class_name(spec):
    """Return the most basic `TypedDict` that has the option `spec`."""
    if spec.name == "exclude":
        return "FitKeywords"
    if spec.group == "read" and spec.name != "min_bands":
        return "ReadKeywords"
    if spec.name in ("workers", "min_bands"):
        return "PredictKeywords"
    if spec.group in ("fit", "quantize", "segment"):
        return f"{spec.group.title()}Keywords"
    execution_names = {field.name for field in dataclasses.fields(ExecutionOptions)}
    return "FitKeywords" if spec.name in execution_names else "OutputKeywords"


def generate_keywords_module():
    stored_types = get_type_hints(Settings)
    classes = {
        name: f"class {name}({base}, total=False):\n" for name, base in KEYWORD_CLASS_BASES.items()
    }
    for spec in describe_settings():
        if spec.name in ("n_clusters", "dry_run"):  # These are explicit parameters.
            continue
        annotation = format_annotation(stored_types[spec.name]).replace("'", '"')
        if spec.metavar == "FILE":
            annotation = annotation.replace("str", "StrPath")
        annotation = ACCEPTED_TYPES.get(spec.name, annotation)
        classes[get_keywords_class_name(spec)] += f"    {spec.name}: {annotation}\n"
        if spec.name == "chunk_size":
            classes["OpenKeywords"] += f"    {spec.name}: {annotation}\n"
    return "\n\n".join([KEYWORDS_HEADER, *classes.values()])


def generate_options_page():
    rows = ["| Option | Default | Meaning |", "|---|---|---|"]
    for spec in describe_settings():
        value = spec.metavar or "|".join(spec.choices)
        flag = f"--{spec.name.replace('_', '-')} {value}".strip().replace("|", r"\|")
        flag = "-k, " * (spec.name == "n_clusters") + flag
        description, _, stated_default = spec.description.partition("  [default: ")
        description = re.sub(r"`\w+`", lambda name: f"`{format_as_flags(name[0])}`", description)
        has_default = spec.default not in (None, ()) and spec.kind != "bool"
        default = spec.default if has_default else stated_default.removesuffix("]")
        scope = f" Only for `{spec.group}`." * (spec.group in ("quantize", "segment"))
        rows.append(f"| `{flag}` | {default} | {description}{scope} |")
    introduction = (REPOSITORY_ROOT / "docs/options.md").read_text().partition(OPTIONS_MARKER)[0]
    return introduction + OPTIONS_MARKER + "\n".join(rows) + "\n"


def split_docstring(docstring):
    """Return the description of a numpydoc docstring, and its sections by title."""
    description, *parts = re.split(r"\n\n([\w ]+)\n-{3,}\n", docstring)
    return description, dict(zip(parts[::2], parts[1::2], strict=True))


def parse_entries(section):
    """Return (name, type, description) of each entry in a section such as Parameters."""
    entries = re.findall(r"^(\S.*?)(?: : (.*))?$((?:\n+    .*)*)", section, re.MULTILINE)
    return [
        (name, type_text, " ".join(body.replace("\n    - ", "<br>- ").split()))
        for name, type_text, body in entries
    ]


def render_section(title, section):
    if title == "Examples":
        return f"```pycon\n{section}\n```"
    if title in ("Notes", "References"):
        return section
    entries = parse_entries(section)
    if title == "See Also":  # Here the text after the colon is a description.
        entries = [(name, "", f"{text} {rest}".strip()) for name, text, rest in entries]
    has_types = any(type_text for _, type_text, _ in entries)
    rows = [[title, *["Type"] * has_types, "Description"], ["---"] * (2 + has_types)]
    for name, type_text, description in entries:
        rows.append([f"`{name}`", *[type_text and f"`{type_text}`"] * has_types, description])
    return "\n".join(f"| {' | '.join(cell.replace('|', r'\|') for cell in row)} |" for row in rows)


def render_signature(name, function):
    """Return a call of `function` with its positional parameters."""
    parameters = [
        parameter.replace(annotation=parameter.empty)
        for parameter in inspect.signature(function).parameters.values()
        if parameter.name != "self"
    ]
    shown = [str(parameter) for parameter in parameters if parameter.kind != parameter.KEYWORD_ONLY]
    keywords = ["*, ..."] * (len(shown) < len(parameters))
    return f"`{name}({', '.join(shown + keywords)})`"


def render_object(name, value, heading):
    description, sections = split_docstring(inspect.getdoc(value))
    signature = [render_signature(name, value)] if inspect.isroutine(value) else []
    tables = [render_section(title, section) for title, section in sections.items()]
    return "\n\n".join([f"{heading} `{name}`", *signature, description, *tables]) + "\n"


def generate_api_page():
    parts = [API_HEADER]
    for name, methods in API_METHODS.items():
        parts.append(render_object(name, value := getattr(kd, name), "##"))
        for method in methods.split():
            parts.append(render_object(f"{name}.{method}", getattr(value, method), "###"))
    return "\n".join(parts)


# The API page comes last: it imports the keywords module.
GENERATORS = {
    "kmeans_dask/keywords.py": generate_keywords_module,
    "docs/options.md": generate_options_page,
    "docs/api.md": generate_api_page,
}
