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


class ReadKeywords(TypedDict, total=False):
    bands: str | Sequence[int | str]
    stack: bool
    stack_pattern: str | None
    nodata: float | None
    mask: StrPath | None
    mask_values: int | str | Sequence[int]
    level: int
    variable: str | None
    channel_axis: int | str | None


class OpenKeywords(ReadKeywords, total=False):
    chunk_size: int


class PredictKeywords(ReadKeywords, total=False):
    min_bands: int | None
    workers: int | None


class FitKeywords(PredictKeywords, total=False):
    init: PaletteLike
    n_init: int
    seed: int
    subsets: int
    algorithm: Literal["lloyd", "online"]
    metric: Literal["l2", "l1"]
    space: Literal["rgb", "lab", "oklab"]
    standardize: bool
    normalize: Literal["l2", "sum"] | None
    smooth: float
    background: Literal["bright", "dark"] | None
    keep: str | Sequence[str]
    target_psnr: float | None
    max_iter: int
    tol: float
    min_moved: int
    min_shift: float
    strategy: Literal["auto", "histogram", "blockwise"]
    exclude: str | Sequence[str]
    chunk_size: int
    cache: int | str | None
    scheduler: str | None
    scheduler_file: StrPath | None
    cluster: StrPath | None


class OutputKeywords(FitKeywords, total=False):
    strip: bool
    keep_gps: bool
    format: Literal["png", "tif", "zarr", "ome.zarr"] | None
    image_table: StrPath | None
    palette: PaletteLike | None
    per_image: bool
    per_axis: str | None
    skip_if_larger: bool
    keep_times: bool
    prune: bool
    report: bool
    overwrite: bool


class QuantizeKeywords(OutputKeywords, total=False):
    dither: Literal["floyd-steinberg", "ordered"] | None
    dither_strength: float
    paint: Literal["mean", "even"]


class SegmentKeywords(OutputKeywords, total=False):
    majority: int | None
    min_size: int | None
    class_table: StrPath | None
    legend: StrPath | None
    attach: str | None
