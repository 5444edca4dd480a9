"""Every option's name, default, range and help: the same in Python, the shell and job files."""

import dataclasses
import difflib
import math
import os
import re
import reprlib
from collections.abc import Mapping
from typing import Annotated, Any, Literal, Self

import msgspec
import numpy as np
from msgspec import Meta

from kmeans_dask.errors import UsageError

Command = Literal["fit", "quantize", "segment"]
Format = Literal["png", "tif", "zarr", "ome.zarr"]

DEFAULT_CLUSTERS = 16
MAX_CLUSTERS = 65_535  # With one more value for no data, a label still fits 16 bits.
REPEATABLE_OPTIONS = ("keep", "exclude")
"""The options that take one string or several."""
TABLE_OPTIONS = ("class_table", "image_table")
MAX_SMOOTH_SIGMA = 100  # A chunk is read with a halo of four times this many pixels.

_SIZE = re.compile(r"(\d+(?:\.\d+)?) *(?:([kmgt])(i?))?b?", re.IGNORECASE)
_BAND_RANGE = re.compile(r"(\d{1,5}) *- *(\d{1,5})")
_HEX_COLOR = re.compile(r"#?([0-9a-f]{3}){1,2}", re.IGNORECASE)


def _make_meta(group: str, description: str, metavar: str | None = None) -> Meta:
    return Meta(description=description, extra={"group": group, "metavar": metavar})


Positive = Annotated[int, Meta(ge=1)]
Natural = Annotated[int, Meta(ge=0)]
NonNegative = Annotated[float, Meta(ge=0)]


@dataclasses.dataclass(frozen=True, kw_only=True)
class _Options:
    def replace(self, **changes: Any) -> Self:
        """Return a copy with `changes` applied, without validating them."""
        if not changes.keys() <= self.__dataclass_fields__.keys():
            raise TypeError(f"{type(self).__name__} lacks one of the fields {list(changes)}.")
        copy = object.__new__(type(self))  # `dataclasses.replace` loops over all fields in Python.
        vars(copy).update(vars(self), **changes)
        return copy


@dataclasses.dataclass(frozen=True, kw_only=True)
class FitOptions(_Options):
    """Options of the k-means fit."""

    n_clusters: Annotated[
        Annotated[int, Meta(ge=1, le=MAX_CLUSTERS)] | None,
        _make_meta("fit", f"Number of colours or classes.  [default: {DEFAULT_CLUSTERS}]", "K"),
    ] = None
    init: Annotated[
        str,
        _make_meta(
            "fit",
            "Initial centres: a palette file, or one of auto, forgy, macqueen, maximin, "
            "bradley-fayyad, kmeans++, greedy-kmeans++, kmeans-parallel, pca-part, var-part, "
            "diagonal, modulo, spread or random.",
            "NAME|FILE",
        ),
    ] = "auto"
    n_init: Annotated[
        Positive, _make_meta("fit", "Run this many initializations and keep the best fit.")
    ] = 1
    seed: Annotated[
        int, Meta(ge=0, lt=2**63 - 1), _make_meta("fit", "Seed of the random number generator.")
    ] = 0
    subsets: Annotated[
        Positive, _make_meta("fit", "Number of subsets that bradley-fayyad fits.")
    ] = 10
    algorithm: Annotated[
        Literal["lloyd", "online"],
        _make_meta("fit", "Update the centres after each pass (lloyd) or each pixel (online)."),
    ] = "lloyd"
    metric: Annotated[
        Literal["l2", "l1"],
        _make_meta("fit", "Distance: squared (l2) or absolute (l1) differences."),
    ] = "l2"
    space: Annotated[
        Literal["rgb", "lab", "oklab"],
        _make_meta("fit", "Colour space for clustering and labelling."),
    ] = "rgb"
    standardize: Annotated[
        bool, _make_meta("fit", "Scale each band to unit variance before clustering.")
    ] = False
    normalize: Annotated[
        Literal["l2", "sum"] | None,
        _make_meta("fit", "Scale each pixel to length 1 (l2) or to sum 1, which removes shade."),
    ] = None
    smooth: Annotated[
        float,
        Meta(ge=0, le=MAX_SMOOTH_SIGMA),
        _make_meta("fit", "Blur each band first, with a Gaussian of this many pixels.", "SIGMA"),
    ] = 0.0
    background: Annotated[
        Literal["bright", "dark"] | None,
        _make_meta("fit", "Treat a bright or dark background, such as glass, as missing data."),
    ] = None
    keep: Annotated[
        tuple[str, ...],
        _make_meta("fit", "Colour that the palette must contain. Several may be given.", "#RRGGBB"),
    ] = ()
    target_psnr: Annotated[
        Annotated[float, Meta(gt=0)] | None,
        _make_meta(
            "fit", "Use the fewest colours that reach this PSNR, up to `n_clusters` or 256.", "DB"
        ),
    ] = None
    max_iter: Annotated[Natural, _make_meta("fit", "Maximum number of iterations.")] = 300
    tol: Annotated[
        NonNegative,
        _make_meta("fit", "Stop when the relative change of the error is below this value."),
    ] = 3e-4
    min_moved: Annotated[
        Natural, _make_meta("fit", "Stop when fewer pixels than this change cluster.")
    ] = 0
    min_shift: Annotated[
        NonNegative, _make_meta("fit", "Stop when no centre moves further than this distance.")
    ] = 0.0
    strategy: Annotated[
        Literal["auto", "histogram", "blockwise"],
        _make_meta("fit", "Iterate over distinct values (histogram) or over pixels (blockwise)."),
    ] = "auto"

    @property
    def max_clusters(self) -> int:
        """The number of clusters, or its upper limit under `target_psnr`."""
        return self.n_clusters or (DEFAULT_CLUSTERS if self.target_psnr is None else 256)

    @property
    def fixed_colors(self) -> list[tuple[int, ...]]:
        return sorted({tuple(parse_hex_color(color.lstrip("#"))) for color in self.keep})


@dataclasses.dataclass(frozen=True, kw_only=True)
class ReadOptions(_Options):
    """Options that select the pixels and the metadata of an input."""

    bands: Annotated[
        tuple[Positive | str, ...],
        _make_meta("read", "Bands to use: numbers from 1, ranges (1-100) or names.", "4,3,2"),
    ] = ()
    stack: Annotated[bool, _make_meta("read", "Read the inputs as the bands of one scene.")] = False
    stack_pattern: Annotated[
        str | None,
        _make_meta("read", "Read the matching files of each directory as one scene.", "GLOB"),
    ] = None
    nodata: Annotated[float | None, _make_meta("read", "Pixel value that marks missing data.")] = (
        None
    )
    mask: Annotated[
        str | None,
        _make_meta(
            "read",
            "Image that is 0 where data is missing, or a GeoJSON area of interest. "
            "{dir} and {stem} stand for each input's directory and name.",
            "FILE",
        ),
    ] = None
    min_bands: Annotated[
        Positive | None,
        _make_meta("read", "Classify pixels with at least N valid bands.  [default: all]", "N"),
    ] = None
    mask_values: Annotated[
        tuple[int, ...], _make_meta("read", "Values of the mask that mark valid pixels.", "4,5,6")
    ] = ()
    level: Annotated[
        Natural, _make_meta("read", "Pyramid level to read; 0 is the full resolution.")
    ] = 0
    variable: Annotated[
        str | None,
        _make_meta("read", "Array or image to read, if the input contains several.", "NAME"),
    ] = None
    channel_axis: Annotated[
        int | str | None,
        _make_meta("read", "Axis of the bands: an index, a name, or 'none'.", "AXIS"),
    ] = None
    strip: Annotated[
        bool, _make_meta("write", "Omit descriptive metadata: Exif, XMP, IPTC and text.")
    ] = False
    keep_gps: Annotated[bool, _make_meta("write", "Copy the location metadata of a photo.")] = False


@dataclasses.dataclass(frozen=True, kw_only=True)
class RenderOptions(_Options):
    """Options that turn labels into an output."""

    format: Annotated[Format | None, _make_meta("write", "File format in an output directory.")] = (
        None
    )
    dither: Annotated[
        Literal["floyd-steinberg", "ordered"] | None,
        _make_meta("quantize", "Dithering method, which reduces banding."),
    ] = None
    dither_strength: Annotated[
        float, Meta(ge=0, le=1), _make_meta("quantize", "Strength of the dithering, from 0 to 1.")
    ] = 1.0
    paint: Annotated[
        Literal["mean", "even"],
        _make_meta(
            "quantize", "Output levels of a greyscale image: cluster means, or evenly spaced."
        ),
    ] = "mean"
    majority: Annotated[
        Annotated[int, Meta(ge=1, le=255)] | None,
        _make_meta("segment", "Apply an N x N majority filter; N must be odd.", "N"),
    ] = None
    min_size: Annotated[
        Annotated[int, Meta(ge=1, le=10**9)] | None,
        _make_meta("segment", "Merge connected regions of under N pixels into a neighbour.", "N"),
    ] = None
    class_table: Annotated[
        str | None, _make_meta("segment", "Write per-class statistics to this CSV file.", "FILE")
    ] = None
    image_table: Annotated[
        str | None,
        _make_meta(
            "write", "Write a CSV file with a row for each input, time point and class.", "FILE"
        ),
    ] = None
    legend: Annotated[
        str | None,
        _make_meta("segment", "Name, colour and merge the classes as this CSV file says.", "FILE"),
    ] = None
    attach: Annotated[
        str | None,
        _make_meta("segment", "Add the output to the OME-Zarr input as a label image.", "NAME"),
    ] = None

    @property
    def table_paths(self) -> dict[str, str]:
        """The path of each requested table, by option name."""
        return {name: path for name in TABLE_OPTIONS if (path := getattr(self, name))}


@dataclasses.dataclass(frozen=True, kw_only=True)
class JobOptions(_Options):
    """Options of a job as a whole."""

    palette: Annotated[
        str | None, _make_meta("write", "Apply this palette instead of fitting one.", "FILE")
    ] = None
    per_image: Annotated[bool, _make_meta("write", "Fit a separate palette to each input.")] = False
    per_axis: Annotated[
        str | None,
        _make_meta(
            "write", "Fit a separate palette to each index of this axis of each input.", "AXIS"
        ),
    ] = None
    skip_if_larger: Annotated[
        bool, _make_meta("write", "Omit outputs that are larger than their input.")
    ] = False
    exclude: Annotated[
        tuple[str, ...],
        _make_meta(
            "read", "Files or directories to leave out of a search. Several may be given.", "GLOB"
        ),
    ] = ()
    keep_times: Annotated[
        bool, _make_meta("write", "Give each output the modification time of its input.")
    ] = False
    prune: Annotated[bool, _make_meta("write", "Remove the job's outputs whose input is gone.")] = (
        False
    )
    report: Annotated[bool, _make_meta("write", "Write report.html and manifest.csv.")] = False
    overwrite: Annotated[bool, _make_meta("run", "Replace existing outputs.")] = False
    dry_run: Annotated[bool, _make_meta("run", "Read only the headers and describe the job.")] = (
        False
    )


@dataclasses.dataclass(frozen=True, kw_only=True)
class ExecutionOptions(_Options):
    """Options that say where tasks run, and with how much memory."""

    chunk_size: Annotated[Positive, _make_meta("run", "Edge length of a chunk, in pixels.")] = 2048
    workers: Annotated[
        Positive | None, _make_meta("run", "Number of local cores to use.  [default: all]")
    ] = None
    cache: Annotated[
        Natural | str | None,
        _make_meta(
            "run", "Memory for caching chunks between passes.  [default: half of the memory]", "4GB"
        ),
    ] = None
    scheduler: Annotated[
        str | None, _make_meta("run", "Run on the Dask scheduler at this address.", "ADDRESS")
    ] = None
    scheduler_file: Annotated[
        str | None, _make_meta("run", "Run on the Dask scheduler that wrote this file.", "FILE")
    ] = None
    cluster: Annotated[
        str | None, _make_meta("run", "Start the Dask cluster that this file describes.", "FILE")
    ] = None

    @property
    def cache_bytes(self) -> int | None:
        if not isinstance(self.cache, str):
            return self.cache
        if not (match := _SIZE.fullmatch(self.cache.strip())):
            raise UsageError(f"`cache` is {self.cache!r}: expected a size such as 500MB or 4GiB.")
        number, prefix, binary = match.groups()
        power = "kmgt".index(prefix.lower()) + 1 if prefix else 0
        return int(float(number) * (1024 if binary else 1000) ** power)


@dataclasses.dataclass(frozen=True, kw_only=True)
class Settings(ExecutionOptions, JobOptions, RenderOptions, ReadOptions, FitOptions):
    """All options, validated. Build them with `Settings.from_mapping`."""

    @classmethod
    def from_mapping(cls, options: Mapping[str, Any]) -> Self:
        """Check `options` and fill in the defaults."""
        for name in options:
            if name not in OPTION_NAMES:
                raise UsageError(f"Unknown option {name!r}.{format_suggestion(name, OPTION_NAMES)}")
        plain = {name: _to_builtin(value) for name, value in options.items()}
        for name in REPEATABLE_OPTIONS:
            if isinstance(plain.get(name), str):
                plain[name] = [plain[name]]
        if type(plain.get("per_axis")) is int:  # The index of an unnamed axis.
            plain["per_axis"] = str(plain["per_axis"])
        if "bands" in plain:
            plain["bands"] = _parse_bands(plain["bands"])
        if "mask_values" in plain:
            plain["mask_values"] = _parse_mask_values(plain["mask_values"])
        try:
            settings = msgspec.convert(plain, cls)
        except msgspec.ValidationError as error:
            raise UsageError(_format_validation_error(str(error), plain)) from None
        settings._validate()
        return settings

    def _validate(self) -> None:
        _ = self.cache_bytes
        for color in self.keep:
            if not _HEX_COLOR.fullmatch(color):
                raise UsageError(f"`keep` is {color!r}: expected a colour such as '#ff8800'.")
        if len(self.fixed_colors) > self.max_clusters:
            raise UsageError(
                f"`keep` has {len(self.fixed_colors)} colours, "
                f"but `n_clusters` is {self.max_clusters}."
            )
        if not all(pattern.strip("./") for pattern in self.exclude):
            raise UsageError(f"`exclude` is {list(self.exclude)}: expected globs such as '*.gif'.")
        if self.mask_values and not self.mask:
            raise UsageError("`mask_values` lists values of a mask, so it requires `mask`.")
        pattern = self.stack_pattern
        if pattern is not None and not {"", ".", "..", "**"}.isdisjoint(pattern.split("/")):
            raise UsageError(
                f"`stack_pattern` is {pattern!r}: expected a glob relative to a scene's "
                "directory, such as 'B*.tif' or 'R*m/B*.jp2'."
            )
        if self.majority is not None and self.majority % 2 == 0:
            raise UsageError(f"`majority` is {self.majority}: expected an odd window width.")
        if self.target_psnr is not None and not math.isfinite(self.target_psnr):
            raise UsageError(f"`target_psnr` is {self.target_psnr}: expected a finite number.")
        if self.standardize and self.space != "rgb":
            raise UsageError(
                f"`standardize` would distort the distances of `space={self.space!r}`. "
                "Pass only one of them."
            )
        self._validate_preprocessing()
        if self.keep and self.paint == "even":
            raise UsageError(
                "`paint='even'` would replace the colours of `keep`. Pass only one of them."
            )
        if self.dither_strength != 1 and not self.dither:
            raise UsageError(
                f"`dither_strength={self.dither_strength:g}` requires a dithering method, "
                "such as `dither='floyd-steinberg'`."
            )
        for names in _MUTUALLY_EXCLUSIVE:
            if len(given := [f"`{name}`" for name in names if getattr(self, name)]) > 1:
                raise UsageError(
                    f"{' and '.join(given)} are mutually exclusive. Pass only one of them."
                )

    def _validate_preprocessing(self) -> None:
        for name, other_names in _PREPROCESSING_CONFLICTS.items():
            for other_name in other_names if getattr(self, name) else ():
                if (value := getattr(self, other_name)) != getattr(Settings, other_name):
                    if other_name == "strategy" and value == "blockwise":
                        continue
                    other = f"{other_name}={value!r}" if isinstance(value, str) else other_name
                    raise UsageError(
                        f"`{name}` cannot be combined with `{other}`. Pass only one of them."
                    )


# These options need whole colours, or an error that is measured on the input's own values.
_PREPROCESSING_CONFLICTS = {
    "normalize": ("space", "keep", "target_psnr"),
    "smooth": ("target_psnr",),
    "min_bands": ("space", "keep", "target_psnr", "algorithm", "strategy"),
}
OPTION_NAMES = tuple(field.name for field in dataclasses.fields(Settings))
OPTIONS_EXCLUDED_BY_PALETTE = ("per_image", "per_axis", "target_psnr", "keep")
_MUTUALLY_EXCLUSIVE = (
    ("scheduler", "scheduler_file", "cluster"),
    ("stack", "stack_pattern"),
    *(("palette", name) for name in OPTIONS_EXCLUDED_BY_PALETTE),
    ("legend", "target_psnr"),
)


def parse_hex_color(digits: str) -> bytes:
    """Parse hexadecimal `digits`: two per band, or one per band as in CSS."""
    return bytes.fromhex(digits if len(digits) > 4 else "".join(2 * digit for digit in digits))


def _parse_bands(bands: Any) -> Any:
    """Expand text such as '1-3,nir', or a list of such items, to numbers and names."""
    if isinstance(bands, str):
        separator = r"[,\s]" if re.fullmatch(r"[\d,\s]+", bands) else ","
        items = [item for item in re.split(separator, bands) if item.strip()] or [""]
    elif isinstance(bands, list | int):
        items = bands if isinstance(bands, list) else [bands]
    else:
        return bands
    parsed: list[Any] = []
    for item in items:
        if not isinstance(item, str):
            parsed.append(item)
        elif not (item := item.strip()):
            raise UsageError(f"`bands` is {bands!r}: expected numbers, ranges or names.")
        elif re.fullmatch(r"-?\d{1,9}", item):
            parsed.append(int(item))
        # A descending pair, such as the month 2024-06, is a name.
        elif (match := _BAND_RANGE.fullmatch(item)) and int(match[1]) <= int(match[2]):
            parsed += range(int(match[1]), int(match[2]) + 1)
        else:
            parsed.append(item)
    return parsed


def _parse_mask_values(values: Any) -> Any:
    """Expand text such as '4-6,11', or a list of such items, to sorted distinct integers."""
    items = values if isinstance(values, list) else [] if values is None else [values]
    parsed: set[int] = set()
    for item in items:
        for text in re.split(r"[,\s]+", str(item).strip(", ")):
            if re.fullmatch(r"-?\d{1,20}", text):
                parsed.add(int(text))
            elif (match := _BAND_RANGE.fullmatch(text)) and int(match[1]) <= int(match[2]):
                parsed.update(range(int(match[1]), int(match[2]) + 1))
            else:
                raise UsageError(
                    f"`mask_values` is {reprlib.repr(values)}: expected integers or ascending "
                    "ranges, such as 4-6,11."
                )
    return sorted(parsed)


def format_as_flags(message: str) -> str:
    """Rewrite the options in `message`, such as `bands=4,3,2`, as command-line flags."""

    def format_flag(match: re.Match[str]) -> str:
        name, value = match.groups()
        if name not in OPTION_NAMES:
            return match[0]
        flag = f"--{name.replace('_', '-')}"
        return flag if value in (None, "True") else f"{flag} {value.strip("'")}"

    return re.sub(r"`(\w+)(?:=([^`]+))?`", format_flag, message)


def format_suggestion(word: str, known: Any) -> str:
    """Return " Did you mean ...?" for the entry of `known` closest to `word`, or ""."""
    close = difflib.get_close_matches(word, list(known), n=1)
    return f" Did you mean {close[0]!r}?" if close else ""


def _to_builtin(value: Any) -> Any:
    if isinstance(value, os.PathLike):
        return os.fspath(value)
    if isinstance(value, np.generic | np.ndarray):
        return value.tolist()
    return (
        [_to_builtin(item) for item in value] if isinstance(value, list | tuple | range) else value
    )


def _format_validation_error(message: str, options: Mapping[str, Any]) -> str:
    problem, _, field_path = message.partition(" - at `$.")
    name = re.split(r"\W", field_path)[0]
    if choices := next(field.choices for field in describe_settings() if field.name == name):
        problem = f"Expected one of {', '.join(choices)}"
    problem = problem.replace("`", "").replace(" | null", "")
    return f"`{name}` is {reprlib.repr(options[name])}: {problem[0].lower()}{problem[1:]}."


class OptionSpec(msgspec.Struct, frozen=True):
    """One field of `Settings`, as the command line and the docs show it."""

    name: str
    default: Any
    group: str
    description: str
    metavar: str | None
    kind: str
    choices: tuple[str, ...]


def describe_settings() -> list[OptionSpec]:
    """Return the specification of each field of `Settings`, in definition order."""
    from msgspec import inspect

    options = []
    struct: Any = inspect.type_info(Settings)
    for field in struct.fields:
        metadata, kind = field.type, field.type.type
        if isinstance(kind, inspect.UnionType):
            kinds = [member for member in kind.types if not isinstance(member, inspect.NoneType)]
            kind = kinds[0] if len(kinds) == 1 else kind
        options.append(
            OptionSpec(
                name=field.name,
                default=field.default,
                description=metadata.extra_json_schema["description"],
                kind=type(kind).__name__.removesuffix("Type").lower(),
                choices=tuple(getattr(kind, "values", ())),
                **metadata.extra,
            )
        )
    return options
