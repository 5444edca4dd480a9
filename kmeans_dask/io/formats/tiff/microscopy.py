"""Read physical scale and channel names from microscopy metadata, and write OME-XML."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple
from xml.etree import ElementTree

import tifffile

from kmeans_dask.core.pixels import Array
from kmeans_dask.errors import OutputError
from kmeans_dask.io.axes import get_axis_role
from kmeans_dask.io.formats.tiff.descriptive_tags import read_dpi
from kmeans_dask.io.formats.tiff.imagej_calibration import STRAIGHT_LINE, compute_value_table
from kmeans_dask.io.metadata import Spacing
from kmeans_dask.io.raster import Raster
from kmeans_dask.io.units import get_unit_name, get_unit_symbol

# The variants, by tifffile's `is_*` flags, whose pixel size it reads from vendor metadata.
_VENDOR_FORMATS = (
    "avs", "bif", "fluoview", "huron", "indica", "lsm", "mmstack", "ndpi", "ndtiff", "nih",
    "philips", "qpi", "scanimage", "scn", "sis", "stk", "svs", "trestle",
)  # fmt: skip
_MICROMETERS_PER_INCH = 25_400
_MAX_SLIDE_PIXEL_MICROMETERS = 2.5  # Finer than a film scan of 9,600 dpi.
_OME_STEP_ATTRIBUTES = {
    "x": "PhysicalSizeX",
    "y": "PhysicalSizeY",
    "z": "PhysicalSizeZ",
    "t": "TimeIncrement",
}
_NON_OME_DTYPES = ("int64", "uint64", "float16")
# XML forbids most control characters, and parsers turn the other three into spaces in attributes.
_CONTROL_CHARACTER_ESCAPES = {
    code: f"&#{code};" if chr(code) in "\t\n\r" else None for code in range(0x20)
}


class Calibration(NamedTuple):
    """The microscopy metadata of one image, at pyramid level 0."""

    spacing: dict[str, Spacing]
    channel_names: tuple[str, ...] = ()
    description: str | None = None
    scaling: tuple[float, float] | None = None
    """The scale and offset of all channels."""
    value_table: Array | None = None
    """The measured value of each stored integer, if their relation is not linear."""


def read_calibrations(file: Any, image_count: int) -> list[Calibration]:
    """Return a calibration, possibly empty, for at least the first `image_count` images."""
    if file.is_ome:
        images = ElementTree.fromstring(file.ome_metadata).iterfind("{*}Image")
        calibrations = [_parse_ome_calibration(image) for image in images]
    elif file.is_imagej:
        calibrations = [_parse_imagej_calibration(file.imagej_metadata, file.pages.first)]
    elif any(getattr(file, f"is_{name}") for name in _VENDOR_FORMATS):
        calibrations = [_read_series_calibration(series) for series in file.series]
    else:
        calibrations = [Calibration(_read_slide_resolution(file.pages.first))]
    missing_count = image_count - len(calibrations)
    return [*map(_drop_invalid_steps, calibrations), *[Calibration({})] * missing_count]


def _drop_invalid_steps(calibration: Calibration) -> Calibration:
    """Remove the spacing of each axis whose step is zero, infinite or NaN."""
    valid_spacing = {
        axis: spacing
        for axis, spacing in calibration.spacing.items()
        if 0 < abs(spacing.step) < math.inf
    }
    return calibration._replace(spacing=valid_spacing)


def _read_series_calibration(series: Any) -> Calibration:
    spacing = _read_slide_resolution(series.keyframe)
    for axis, step in series.coord_scales.items():
        unit = get_unit_name(series.coord_units.get(axis, ""))
        # tifffile falls back to the resolution tags, which often hold a nominal 72 dpi.
        if unit not in (None, "inch", "centimeter"):
            spacing[axis.lower()] = Spacing(_remove_rounding_error(step), unit)
    names = series.coords.get("C", ()) if "C" in series.axes else ()
    if series.kind == "qpi":
        descriptions = (ElementTree.fromstring(page.aspage().description) for page in series.pages)
        names = [description.findtext("Name", "") for description in descriptions]
    return Calibration(spacing, tuple(str(name) for name in names if isinstance(name, str)))


def _read_slide_resolution(page: Any) -> dict[str, Spacing]:
    """Return the pixel size in the resolution tags, if it is that of a microscope."""
    steps = [_MICROMETERS_PER_INCH / dpi for dpi in read_dpi(page) or ()]
    if not steps or max(steps) > _MAX_SLIDE_PIXEL_MICROMETERS:
        return {}
    return {
        axis: Spacing(_remove_rounding_error(step), "micrometer")
        for axis, step in zip("xy", steps, strict=True)
    }


def _remove_rounding_error(step: float) -> float:
    return float(f"{step:.12g}")


def _parse_ome_calibration(image: ElementTree.Element) -> Calibration:
    (pixels,) = image.iterfind("{*}Pixels")
    spacing = {}
    for axis, attribute in _OME_STEP_ATTRIBUTES.items():
        if step := pixels.get(attribute):
            symbol = pixels.get(f"{attribute}Unit", "s" if axis == "t" else "µm")
            spacing[axis] = Spacing(float(step), get_unit_name(symbol))
    channel_names = tuple(channel.get("Name", "") for channel in pixels.iterfind("{*}Channel"))
    return Calibration(spacing, channel_names, image.findtext("{*}Description"))


def _parse_imagej_calibration(metadata: dict[str, Any], page: Any) -> Calibration:
    spacing = {}
    if unit := metadata.get("unit"):
        steps = {"z": metadata.get("spacing")}
        for axis in "yx":
            pixel_count, length = page.tags.valueof(f"{axis.upper()}Resolution", (0, 0))
            steps[axis] = pixel_count and length / pixel_count
        spacing = {
            axis: Spacing(float(step), get_unit_name(metadata.get(f"{axis}unit", unit)))
            for axis, step in steps.items()
            if step
        }
    if interval := metadata.get("finterval"):
        spacing["t"] = Spacing(float(interval), get_unit_name(metadata.get("tunit", "sec")))
    scaling = None
    if metadata.get("cf") == STRAIGHT_LINE:
        scaling = float(metadata.get("c1", 1)), float(metadata.get("c0", 0))
    return Calibration(spacing, scaling=scaling, value_table=compute_value_table(metadata, page))


def get_ome_axes(raster: Raster) -> list[str]:
    """Return the OME axis, 't' or 'z', of each leading axis. Raise if there are more than two."""
    names = raster.axes[:-2]
    if len(names) > 2:
        raise OutputError(
            f"{raster.name} has axes {', '.join(raster.axes)}, but TIFF supports only two axes "
            "besides y and x. Write it as .zarr."
        )
    roles = [get_axis_role(name) for name in names]
    is_depth_first = roles[:1] == ["depth"] or roles[1:] == ["time"]
    return (["z", "t"] if is_depth_first else ["t", "z"])[: len(names)]


def build_ome_xml(
    pages: Sequence[Raster], dtype: str, channel_count: int, samples_per_pixel: int
) -> str:
    """Return ASCII OME-XML for `pages`, stored in order with one IFD per plane and channel."""
    ome_xml = tifffile.OmeXml(Creator="kmeans-dask", UUID="")
    for raster in pages:
        *leading_shape, height, width = raster.shape
        axes = [*get_ome_axes(raster), "c", "y", "x"]
        plane_count = math.prod(leading_shape) * channel_count
        ome_xml.addimage(
            "bool" if dtype in _NON_OME_DTYPES else dtype,
            (*leading_shape, channel_count, height, width, samples_per_pixel),
            (plane_count, 1, 1, height, width, samples_per_pixel),
            axes="".join(axes) + "s",
            **_make_ome_attributes(raster, channel_count),
        )
    # The default UUID would differ between runs and contain the host's MAC address.
    xml = ome_xml.tostring(declaration=True).replace(' UUID="urn:uuid:"', "", 1)
    # OmeXml rejects types outside the OME schema, but tifffile reads them under NumPy's names.
    xml = xml.replace(' Type="bit"', f' Type="{dtype}"')
    return xml.translate(_CONTROL_CHARACTER_ESCAPES).encode("ascii", "xmlcharrefreplace").decode()


def _make_ome_attributes(raster: Raster, channel_count: int) -> dict[str, Any]:
    """Return the keywords of `OmeXml.addimage` for `raster`. None omits an attribute."""
    metadata = raster.metadata
    attributes: dict[str, Any] = {
        "Name": None,
        "Description": metadata.text.get("Description") or None,
    }
    for ome_axis, axis in zip([*get_ome_axes(raster), "y", "x"], raster.axes, strict=True):
        if (spacing := metadata.spacing.get(axis)) and (symbol := get_unit_symbol(spacing.unit)):
            attributes[_OME_STEP_ATTRIBUTES[ome_axis]] = abs(spacing.step)
            attributes[f"{_OME_STEP_ATTRIBUTES[ome_axis]}Unit"] = symbol
    if len(metadata.band_names) == channel_count:
        attributes["Channel"] = [{"Name": name or None} for name in metadata.band_names]
    return attributes
