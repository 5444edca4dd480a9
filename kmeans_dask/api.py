"""The public functions, and the `Palette` class."""

import contextlib
import importlib.util
import logging
import os
from collections.abc import Collection, Iterable, Mapping, Sequence
from typing import Any, Literal, Self, Unpack, overload

import numpy as np

from kmeans_dask.batch.array_job import open_array, run_array_job
from kmeans_dask.batch.inputs.sources import find_sources, list_stack_files, merge_stack_options
from kmeans_dask.batch.plan import (
    ResolvedSettings,
    resolve_settings,
    resolve_worker_paths,
)
from kmeans_dask.batch.reports.dry_run_summary import DryRun
from kmeans_dask.batch.reports.summary import Summary
from kmeans_dask.batch.reports.verification_summary import Verification
from kmeans_dask.core.palette import BasePalette
from kmeans_dask.core.pixels import Array, PixelFormat
from kmeans_dask.engine.fit import fit_sources
from kmeans_dask.engine.predict import predict_array, predict_pages
from kmeans_dask.engine.sources import Source, SourceReader
from kmeans_dask.errors import InputError, OutputError, UsageError
from kmeans_dask.execution import open_runner, should_use_processes
from kmeans_dask.execution.context import ExecutionContext, ProgressCallback, ignore_progress
from kmeans_dask.io import storage
from kmeans_dask.io.palettes.files import load_palette, palette_from_centers, save_palette
from kmeans_dask.keywords import (
    FitKeywords,
    OpenKeywords,
    PredictKeywords,
    QuantizeKeywords,
    SegmentKeywords,
    StrPath,
)
from kmeans_dask.settings import Command, Settings
from kmeans_dask.signatures import expand_options

logger = logging.getLogger("kmeans_dask")


class Palette(BasePalette):
    """The cluster centres of a fit, with its statistics.

    Create one with `fit` or `Palette.load`. A palette that was loaded from a list of colours has
    no statistics: they are None or empty.

    Attributes
    ----------
    centers : ndarray
        Floats of shape (n_clusters, bands), in pixel units. A fit sorts them from dark to light.
    colors : ndarray
        `centers` rounded to the dtype of the pixels, as `quantize` writes them.
    n_clusters : int
        The number of centres.
    counts : ndarray | None
        The number of fitted pixels in each cluster.
    sse : float | None
        The squared error of the fitted pixels, summed over bands and pixels.
    mse : float | None
        `sse` divided by the number of fitted pixels.
    psnr : float | None
        The peak signal-to-noise ratio in decibels. It is infinite if `sse` is 0.
    n_iter : int
        The number of iterations of the fit.
    errors : tuple[float, ...]
        The squared error after each iteration, in the space that was clustered.
    stop_reason : str | None
        The criterion that ended the fit: 'exact', 'converged', 'cycle', 'tol', 'min_moved',
        'min_shift' or 'max_iter'.
    strategy : str | None
        The strategy of the fit: 'histogram' or 'blockwise'.
    bounds : ndarray | None
        For one band, the lower and upper bound of each class, with shape (n_clusters, 2).
    space : str
        The colour space in which `predict` computes distances.
    metric : str
        The distance metric of `predict`.
    """

    @expand_options
    def predict(
        self, image: Any, *, return_distance: bool = False, **options: Unpack[PredictKeywords]
    ) -> Any:
        """Return the index of the nearest centre for each pixel.

        Parameters
        ----------
        image : array, Dataset, Pillow image, path, or list of paths
            An array has its bands on the `channel_axis` of the fit, or else on the last axis. The
            variables of a Dataset are bands, and so is each of a list of paths.
        return_distance : bool, default=False
            Whether to also return the distance from each pixel to its centre.
        **options
            The options that select pixels, such as `bands` and `nodata`, and `workers`.

        Returns
        -------
        labels : ndarray | dask.array.Array | xarray.DataArray
            Signed indices into `centers`, and -1 for pixels without data. They are lazy if `image`
            is, and a DataArray with its coordinates if `image` is a DataArray or a Dataset.
        distances : ndarray | dask.array.Array | xarray.DataArray
            Only with `return_distance`: the Euclidean distance (Manhattan for `metric='l1'`) in
            the space that was clustered, and NaN for pixels without data.

        Raises
        ------
        UsageError
            If an option is invalid.
        InputError
            If `image` cannot be read, or its bands do not match the palette.
        """
        settings = _parse_read_options("predict", options, PredictKeywords.__annotations__)
        paths = _get_paths(_list_inputs(image))
        settings = merge_stack_options(paths, settings, self) if paths else settings
        is_stack = settings.stack or settings.stack_pattern
        if len(paths) > 1 and not is_stack:
            raise UsageError(
                f"predict takes one image, but got {len(paths)} paths. "
                "If they are the bands of one scene, pass `stack=True`."
            )
        if paths:
            sources: Sequence[Source] = paths
            if settings.stack_pattern:
                sources = find_sources(paths, settings, palette=self).sources
            elif is_stack:
                sources = [list_stack_files(paths)]
            if len(sources) > 1:
                raise UsageError(
                    f"predict takes one scene, but `stack_pattern` found {len(sources)}."
                )
            results = predict_pages(self, sources[0], settings, return_distance=return_distance)
        else:
            results = predict_array(self, image, settings, return_distance=return_distance)
        return tuple(results) if return_distance else results[0]

    def save(self, path: StrPath, *, overwrite: bool = False) -> None:
        """Write the palette to a file.

        Parameters
        ----------
        path : StrPath
            The suffix selects the format. A .json file stores the whole palette; .gpl, .hex and
            .png files store only the colours.
        overwrite : bool, default=False
            Whether to replace an existing .png file, which might be an image and not a palette.

        Raises
        ------
        OutputError
            If the file cannot be written, or its format cannot store the centres.
        """
        path = os.fspath(path)
        if path.lower().endswith(".png") and not overwrite and storage.exists(path):
            raise OutputError(f"{path} exists. To replace it, pass `overwrite=True`.")
        save_palette(self, path)

    @classmethod
    def load(cls, path: StrPath) -> Self:
        """Read a palette from a file.

        Parameters
        ----------
        path : StrPath
            A file that `save` wrote, or another supported palette file.

        Returns
        -------
        Palette
            The palette in the file.

        Raises
        ------
        InputError
            If the file cannot be read or is not a palette.
        """
        return cls._from_base(load_palette(os.fspath(path)))

    @classmethod
    def _from_base(cls, palette: BasePalette) -> Self:
        return cls(**vars(palette))

    def __repr__(self) -> str:
        return f"<Palette of {self.n_clusters} centres for {self.format}>"


@expand_options
def open_image(source: Any, *, masked: bool = False, **options: Unpack[OpenKeywords]) -> Any:
    """Open an input as a lazy, Dask-backed `xarray.DataArray`.

    Only the headers are read. What is computed from the result keeps its georeferencing, and can
    be passed to `fit`, `quantize`, `segment` and `Palette.predict`.

    Parameters
    ----------
    source : path, array, Dataset, Pillow image, or list of paths
        One image. With `stack`, a list, a directory or a glob gives the files of its bands.
    masked : bool, default=False
        Whether to return physical values as floats, with NaN where a band has no data, and without
        an alpha band. Otherwise the values are as stored.
    **options
        The options that select pixels, such as `bands` and `nodata`, and `chunk_size`.

    Returns
    -------
    xarray.DataArray
        The dimensions are any leading axes such as time, then `band`, then rows and columns. The
        coordinate `band` has the band names or numbers, and `spatial_ref` has the CRS. The pages
        of a file are stacked along `page`, or are a list of arrays if their layouts differ.

    Raises
    ------
    UsageError
        If an option is invalid, or xarray is not installed.
    InputError
        If `source` cannot be read.

    Examples
    --------
    >>> import numpy as np
    >>> image = open_image(np.array([[0, 2], [100, 102]], np.uint8), nodata=0, masked=True)
    >>> image.dims
    ('band', 'y', 'x')
    >>> image.values.tolist()
    [[[nan, 2.0], [100.0, 102.0]]]
    """
    settings = _parse_read_options("open_image", options, OpenKeywords.__annotations__)
    if not importlib.util.find_spec("xarray"):
        raise UsageError("open_image returns an xarray object. Install kmeans-dask[xarray].")
    if settings.mask and not masked:
        raise UsageError("Stored values cannot represent `mask`. Pass masked=True as well.")
    if masked:  # The readers then report the validity of each band.
        settings = settings.replace(min_bands=1)
    if len(sources := _find_sources(_list_inputs(source), settings)) > 1:
        raise UsageError(
            f"open_image takes one image, but got {len(sources)}. "
            "If they are the band files of one scene, pass `stack=True`."
        )
    from kmeans_dask.engine.lazy_image import open_lazy_image

    return open_lazy_image(sources[0], settings, masked=masked)


@expand_options
def fit(
    source: Any,
    n_clusters: int | None = None,
    *,
    progress: ProgressCallback | None = None,
    **options: Unpack[FitKeywords],
) -> Palette:
    """Fit one palette to all pixels of `source`.

    If `source` has several files, an unreadable one is logged and excluded from the fit.

    Parameters
    ----------
    source : path, array, Pillow image, or list of them
        Paths are files, Zarr stores, directories, globs or URLs. Arrays are NumPy, Dask or xarray
        arrays with their bands on the last axis, or Datasets with their variables as bands.
    n_clusters : int | None, default=None
        Number of centres. None means 16.
    progress : ProgressCallback | None, default=None
        Called with `(stage, done, total, unit)`; `total` is None if it is unknown.
    **options
        The options for fitting, reading and execution, named as on the command line.

    Returns
    -------
    Palette
        The fitted palette.

    Raises
    ------
    UsageError
        If an option is invalid.
    InputError
        If no input can be used.
    ClusterError
        If the cluster is unreachable or cannot run the tasks.

    Examples
    --------
    >>> import numpy as np
    >>> image = np.array([[0, 2], [100, 102]], np.uint8)
    >>> palette = fit(image, n_clusters=2)
    >>> palette.colors.ravel().tolist()
    [1, 101]
    >>> palette.predict(image).tolist()
    [[0, 0], [1, 1]]
    """
    items = _list_inputs(source)
    resolved = _resolve_options("fit", items, {**options, "n_clusters": n_clusters})
    settings = resolved.settings
    if settings.per_image:
        raise UsageError("fit returns one palette. For `per_image`, call fit_per_image.")
    sources = _find_sources(items, settings)
    with open_runner(settings, use_processes=should_use_processes(sources)) as runner:
        runner.check_paths_visible(path for path in sources[:1] if isinstance(path, str))
        reader = SourceReader(settings, "fit")
        context = ExecutionContext(runner, progress or ignore_progress)
        palette, failures = fit_sources(sources, reader, context, resolved.initial_palette)
    for message in failures.values():
        logger.warning("Excluded from the fit: %s", message)
    return Palette._from_base(palette)


@expand_options
def fit_per_image(
    inputs: Any,
    output: StrPath,
    n_clusters: int | None = None,
    *,
    report: bool = False,
    overwrite: bool = False,
    progress: ProgressCallback | None = None,
    **options: Unpack[FitKeywords],
) -> Summary[Palette]:
    """Write a table of the dominant colours of each input, as `kmeans-dask fit --per-image` does.

    A job on files is resumable: calling it again processes only the unfinished inputs.

    Parameters
    ----------
    inputs : path, list of paths, array or Pillow image
        Paths are files, Zarr stores, directories, globs or URLs.
    output : StrPath
        The .csv file, which has the columns of `image_table`.
    n_clusters : int | None, default=None
        Number of colours of each input. None means 16.
    report : bool, default=False
        Whether to write report.html and manifest.csv.
    overwrite : bool, default=False
        Whether to replace an existing table.
    progress : ProgressCallback | None, default=None
        Called with `(stage, done, total, unit)`; `total` is None if it is unknown.
    **options
        The options for fitting, reading and execution, named as on the command line.

    Returns
    -------
    Summary
        Among several inputs, those that fail are listed in `failures` and raise no exception.
    """
    job_options = {"per_image": True, "report": report, "overwrite": overwrite, "dry_run": False}
    all_options = {**options, "n_clusters": n_clusters, **job_options}
    summary = _run_command("fit", inputs, output, all_options, progress or ignore_progress)
    assert isinstance(summary, Summary)
    return summary


# fmt: off
@overload
def quantize(
    inputs: Any, output: StrPath, n_clusters: int | None = ..., *, dry_run: Literal[False] = ...,
    progress: ProgressCallback | None = ..., **options: Unpack[QuantizeKeywords],
) -> Summary[Palette]: ...
@overload
def quantize(
    inputs: Any, output: StrPath, n_clusters: int | None = ..., *, dry_run: Literal[True],
    progress: ProgressCallback | None = ..., **options: Unpack[QuantizeKeywords],
) -> DryRun: ...
@overload
def quantize(
    inputs: Any, output: StrPath, n_clusters: int | None = ..., *, dry_run: bool,
    progress: ProgressCallback | None = ..., **options: Unpack[QuantizeKeywords],
) -> Summary[Palette] | DryRun: ...
# fmt: on
@expand_options
def quantize(
    inputs: Any,
    output: StrPath,
    n_clusters: int | None = None,
    *,
    dry_run: bool = False,
    progress: ProgressCallback | None = None,
    **options: Unpack[QuantizeKeywords],
) -> Summary[Palette] | DryRun:
    """Write each input with `n_clusters` colours, as `kmeans-dask quantize` does.

    A job on files is resumable: calling it again processes only the unfinished inputs.

    Parameters
    ----------
    inputs : path, list of paths, array or Pillow image
        Paths are files, Zarr stores, directories, globs or URLs. An array has its bands on the
        last axis.
    output : StrPath
        A .png, .tif, .zarr or .ome.zarr path for one input, or else a directory.
    n_clusters : int | None, default=None
        Number of colours. None means 16, or the size of `palette`.
    dry_run : bool, default=False
        Whether to read only the headers and describe the job.
    progress : ProgressCallback | None, default=None
        Called with `(stage, done, total, unit)`; `total` is None if it is unknown.
    **options
        The options of `kmeans-dask quantize`, with underscores in their names.

    Returns
    -------
    Summary | DryRun
        A `DryRun` if `dry_run` is true. Among several inputs, those that fail are listed in
        `failures` and raise no exception.

    Raises
    ------
    UsageError
        If an option is invalid.
    InputError
        If no input can be used.
    OutputError
        If an output cannot be written, or would replace other data.
    ClusterError
        If the cluster is unreachable or cannot run the tasks.
    """
    all_options = {**options, "n_clusters": n_clusters, "dry_run": dry_run}
    return _run_command("quantize", inputs, output, all_options, progress or ignore_progress)


# fmt: off
@overload
def segment(
    inputs: Any, output: StrPath | None = ..., n_clusters: int | None = ..., *,
    dry_run: Literal[False] = ..., progress: ProgressCallback | None = ...,
    **options: Unpack[SegmentKeywords],
) -> Summary[Palette]: ...
@overload
def segment(
    inputs: Any, output: StrPath | None = ..., n_clusters: int | None = ..., *,
    dry_run: Literal[True], progress: ProgressCallback | None = ...,
    **options: Unpack[SegmentKeywords],
) -> DryRun: ...
@overload
def segment(
    inputs: Any, output: StrPath | None = ..., n_clusters: int | None = ..., *,
    dry_run: bool, progress: ProgressCallback | None = ..., **options: Unpack[SegmentKeywords],
) -> Summary[Palette] | DryRun: ...
# fmt: on
@expand_options
def segment(
    inputs: Any,
    output: StrPath | None = None,
    n_clusters: int | None = None,
    *,
    dry_run: bool = False,
    progress: ProgressCallback | None = None,
    **options: Unpack[SegmentKeywords],
) -> Summary[Palette] | DryRun:
    """Write the class of each pixel, as `kmeans-dask segment` does.

    Classes are numbered from 1 to `n_clusters`, and 0 marks pixels without data. A job on files
    is resumable: calling it again processes only the unfinished inputs.

    Parameters
    ----------
    inputs : path, list of paths, array or Pillow image
        Paths are files, Zarr stores, directories, globs or URLs. An array has its bands on the
        last axis.
    output : StrPath | None, default=None
        A .png, .tif, .zarr or .ome.zarr path for one input, or else a directory. It is required
        unless `attach` is given.
    n_clusters : int | None, default=None
        Number of classes. None means 16, or the size of `palette`.
    dry_run : bool, default=False
        Whether to read only the headers and describe the job.
    progress : ProgressCallback | None, default=None
        Called with `(stage, done, total, unit)`; `total` is None if it is unknown.
    **options
        The options of `kmeans-dask segment`, with underscores in their names.

    Returns
    -------
    Summary | DryRun
        A `DryRun` if `dry_run` is true. Among several inputs, those that fail are listed in
        `failures` and raise no exception.

    Raises
    ------
    UsageError
        If an option is invalid.
    InputError
        If no input can be used.
    OutputError
        If an output cannot be written, or would replace other data.
    ClusterError
        If the cluster is unreachable or cannot run the tasks.
    """
    all_options = {**options, "n_clusters": n_clusters, "dry_run": dry_run}
    return _run_command("segment", inputs, output, all_options, progress or ignore_progress)


def verify(
    output: StrPath,
    *,
    workers: int | None = None,
    scheduler: str | None = None,
    scheduler_file: StrPath | None = None,
    cluster: StrPath | None = None,
    progress: ProgressCallback | None = None,
) -> Verification:
    """Check each result of a job against its recorded hash and its input.

    The workers read the files. The next run of the job replaces the results that are changed,
    missing or stale.

    Parameters
    ----------
    output : StrPath
        The output file or directory of the job.
    workers : int | None, default=None
        Number of local cores to use. None means all.
    scheduler : str | None, default=None
        Run on the Dask scheduler at this address.
    scheduler_file : StrPath | None, default=None
        Run on the Dask scheduler that wrote this file.
    cluster : StrPath | None, default=None
        Start the Dask cluster that this file describes.
    progress : ProgressCallback | None, default=None
        Called with `(stage, done, total, unit)`.

    Returns
    -------
    Verification
        The results that have a problem. They raise no exception.

    Raises
    ------
    OutputError
        If `output` has no ledger or a damaged one, or a run is writing it.
    ClusterError
        If the cluster is unreachable or cannot run the tasks.
    """
    from kmeans_dask.batch.results.verification import verify_output

    options = {"scheduler": scheduler, "scheduler_file": scheduler_file, "cluster": cluster}
    settings = Settings.from_mapping({"workers": workers, **options})
    return verify_output(os.fspath(output), settings, progress or ignore_progress)


def _run_command(
    command: Command,
    inputs: Any,
    output: StrPath | None,
    options: Mapping[str, Any],
    progress: ProgressCallback,
) -> Summary[Palette] | DryRun:
    from kmeans_dask.batch.driver import run_job
    from kmeans_dask.batch.job import Job

    items, output_path = _list_inputs(inputs), os.fspath(output or "")
    resolved = _resolve_options(command, items, options)
    if paths := _get_paths(items):
        result = run_job(Job(command, paths, output_path, resolved.settings), progress, resolved)
    elif len(items) == 1:
        result = run_array_job(command, items[0], output_path, resolved, progress)
    else:
        raise UsageError(
            f"{command} takes one array, but got {len(items)}. To share a palette, pass all "
            "arrays to fit, and its result as `palette` for each array."
        )
    if isinstance(result, Summary) and result.palette:
        result.palette = Palette._from_base(result.palette)
    return result


def _parse_read_options(
    function_name: str, options: Mapping[str, Any], known_names: Collection[str]
) -> Settings:
    """Validate the `options` of a function that takes only `known_names`."""
    if unknown_names := [name for name in options if name not in known_names]:
        raise UsageError(
            f"{function_name} has no option {unknown_names[0]!r}. "
            f"It takes {', '.join(known_names)}."
        )
    return resolve_worker_paths(Settings.from_mapping(options))


def _resolve_options(
    command: Command, items: list[Any], options: Mapping[str, Any]
) -> ResolvedSettings:
    """Validate `options`, of which `palette` and `init` may be palettes or arrays of centres."""
    options = dict(options)
    in_memory_values = {
        name: options.pop(name)
        for name in ("palette", "init")
        if not isinstance(options.get(name), str | os.PathLike | None)
    }
    settings = Settings.from_mapping(options)
    palettes = {}
    for name, value in in_memory_values.items():
        if isinstance(value, BasePalette):
            palettes[name] = BasePalette(**vars(value))  # Workers may lack the user's subclass.
            continue
        centers = _convert_centers(value, name)
        pixel_format: PixelFormat | None = PixelFormat("float64", centers.shape[1])
        if name == "palette":
            pixel_format = _infer_center_format(centers, items, settings, command)
        palettes[name] = palette_from_centers(centers, f"`{name}`", pixel_format)
    return resolve_settings(command, settings, palettes.get("palette"), palettes.get("init"))


def _convert_centers(value: Any, option_name: str) -> Array:
    """Return `value` as a float array of shape (n_clusters, bands)."""
    with contextlib.suppress(TypeError, ValueError):
        centers = np.asarray(value, np.float64)
        if centers.ndim in (1, 2) and centers.size and np.isfinite(centers).all():
            return centers.reshape(len(centers), -1)
    raise UsageError(f"`{option_name}` must have one row of finite numbers for each centre.")


def _infer_center_format(
    centers: Array, items: list[Any], settings: Settings, command: Command
) -> PixelFormat | None:
    """Return the format of the first readable input, which gives the units of `centers`.

    Return None if the inputs are files and `centers` are 8-bit colours, which suit any bit depth.
    """
    sources, reader = _find_sources(items, settings), SourceReader(settings, command)
    is_rgb8 = centers.shape[1] == 3 and np.isin(centers, range(256)).all()
    if is_rgb8 and not isinstance(sources[0], list):
        return None
    for source in sources[:-1]:
        with contextlib.suppress(InputError):
            return reader.get_clustering_format(reader.open_pages(source)[0])
    return reader.get_clustering_format(reader.open_pages(sources[-1])[0])


def _list_inputs(source: Any) -> list[Any]:
    """Return `source` as a list of paths or arrays."""
    is_single_input = (
        isinstance(source, str | bytes) or hasattr(source, "__array__") or hasattr(source, "dims")
    )
    if not is_single_input and hasattr(source, "store_path"):
        raise UsageError("The input is a Zarr group. Pass its path, or one of its arrays.")
    return [source] if is_single_input or not isinstance(source, Iterable) else list(source)


def _get_paths(items: list[Any]) -> tuple[str, ...]:
    """Return `items` as strings if they are paths, or an empty tuple if they are arrays."""
    if not items:
        raise UsageError("The list of inputs is empty. Pass a path or an array.")
    paths = tuple(os.fspath(item) for item in items if isinstance(item, str | os.PathLike))
    if 0 < len(paths) < len(items):
        raise UsageError(
            f"The inputs mix paths ({len(paths)}) and arrays ({len(items) - len(paths)}). "
            "Pass only one kind."
        )
    return paths


def _find_sources(items: list[Any], settings: Settings) -> list[Source]:
    if not (paths := _get_paths(items)):
        return [[open_array(array, settings)] for array in items]
    return list(find_sources(paths, resolve_worker_paths(settings)).sources)
