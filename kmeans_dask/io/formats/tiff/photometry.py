"""Convert stored samples to grey, RGB or measured values by their photometric interpretation."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Literal, Self

import numpy as np
from tifffile import EXTRASAMPLE, PHOTOMETRIC

from kmeans_dask.core.pixels import Array, MaskedChunk, PixelFormat
from kmeans_dask.errors import InputError
from kmeans_dask.io import icc
from kmeans_dask.io.formats.image.samples import unpremultiply_alpha
from kmeans_dask.io.formats.tiff.old_style_jpeg import is_old_style_jpeg
from kmeans_dask.io.formats.tiff.segments import JPEG_COMPRESSIONS
from kmeans_dask.io.nodata import intersect_masks
from kmeans_dask.io.raster import Raster

type ColorModel = Literal[
    "minisblack", "miniswhite", "rgb", "palette", "cmyk", "ycbcr", "lab", "icclab"
]

_COLOR_MODELS: dict[int, ColorModel] = {
    PHOTOMETRIC.MINISWHITE: "miniswhite",
    PHOTOMETRIC.MINISBLACK: "minisblack",
    PHOTOMETRIC.MASK: "minisblack",
    PHOTOMETRIC.RGB: "rgb",
    PHOTOMETRIC.PALETTE: "palette",
    PHOTOMETRIC.SEPARATED: "cmyk",
    PHOTOMETRIC.YCBCR: "ycbcr",
    PHOTOMETRIC.CIELAB: "lab",
    PHOTOMETRIC.ICCLAB: "icclab",
}
_COLOR_SAMPLE_COUNTS: dict[ColorModel, int] = {
    "minisblack": 1, "miniswhite": 1, "palette": 1,
    "rgb": 3, "ycbcr": 3, "lab": 3, "icclab": 3, "cmyk": 4,
}  # fmt: skip
_ALPHA_TYPES = (EXTRASAMPLE.ASSOCALPHA, EXTRASAMPLE.UNASSALPHA)
_MAX_GRADIENT_STEP = 16


@dataclass(frozen=True, kw_only=True)
class Photometry:
    """The meaning of an image's stored samples."""

    color_model: ColorModel
    samples_per_pixel: int
    dtype: str
    bit_depth: int
    alpha_index: int | None = None
    is_premultiplied: bool = False
    icc_profile: bytes | None = None
    conversion_table: Array | None = None
    """A palette's RGB or RGBA rows, or the (4, 3) affine map from YCbCr to RGB."""
    value_table: Array | None = None
    """The measured value of each stored integer, in every band."""
    nodata_values: tuple[np.generic | Array, ...] = ()
    """Stored no-data values or colours, which must be masked before the conversion changes them."""
    scales_to_16_bits: bool = False
    """Whether samples of 9 to 15 bits are scaled to the uint16 range, so that white stays white."""
    scales_to_8_bits: bool = True
    """Whether samples of fewer than 8 bits are scaled to the uint8 range. Measurements are not."""

    @classmethod
    def from_page(cls, page: Any, location: str) -> Self:
        """Read the photometry of a tifffile page. Raise `InputError` if it is unsupported."""
        if page.dtype is None or page.dtype.kind == "c":
            raise InputError(
                f"{location} has complex samples or samples of an unknown type. "
                "Convert them to real values, such as amplitudes."
            )
        color_model = _read_color_model(page, location)
        extra_types = list(page.extrasamples)
        if not extra_types and color_model == "rgb" and page.samplesperpixel == 4:
            extra_types = [EXTRASAMPLE.UNASSALPHA]  # Old writers omit the ExtraSamples tag.
        # ExtraSamples describes the last samples of a pixel.
        extra_indices = range(_COLOR_SAMPLE_COUNTS[color_model], page.samplesperpixel)
        type_by_index = dict(zip(reversed(extra_indices), reversed(extra_types), strict=False))
        alpha_index = min(
            (index for index, extra_type in type_by_index.items() if extra_type in _ALPHA_TYPES),
            default=None,
        )
        table_readers = {"palette": read_color_table, "ycbcr": _compute_ycbcr_matrix}
        read_table = table_readers.get(color_model)
        return cls(
            color_model=color_model,
            samples_per_pixel=page.samplesperpixel,
            dtype={"bool": "uint8", "float16": "float32"}.get(page.dtype.name, page.dtype.name),
            bit_depth=page.bitspersample if isinstance(page.bitspersample, int) else 8,
            alpha_index=alpha_index,
            is_premultiplied=(
                alpha_index is not None and type_by_index[alpha_index] == EXTRASAMPLE.ASSOCALPHA
            ),
            icc_profile=page.iccprofile,
            conversion_table=read_table(page) if read_table else None,
        )

    @property
    def preserves_values(self) -> bool:
        """Whether `convert_samples` returns the stored values unchanged."""
        is_rescaled = self._is_scaled_to_8_bits or self.is_premultiplied or self.scales_to_16_bits
        is_rescaled |= self.value_table is not None
        return self.color_model in {"minisblack", "rgb"} and not is_rescaled

    @property
    def is_color(self) -> bool:
        return self.color_model not in {"minisblack", "miniswhite"}

    @property
    def is_maskable(self) -> bool:
        return bool(self.nodata_values) or self.alpha_index is not None or self._has_table_alpha

    def get_pixel_format(self, *, as_rgb: bool = False) -> PixelFormat:
        """Return the converted format. `as_rgb` declares three min-is-black samples to be RGB."""
        color_count = 3 if self.is_color else 1
        band_count = self.samples_per_pixel - self._color_sample_count + color_count
        band_count += self._has_table_alpha
        has_alpha = self._has_table_alpha or self.alpha_index == self.samples_per_pixel - 1
        dtype = "uint8" if self.color_model == "palette" else self.dtype
        if self.value_table is not None:
            dtype = self.value_table.dtype.name
        if band_count - has_alpha != (3 if as_rgb else color_count):
            profile = icc.get_valid_profile(self.icc_profile, "rgb") if self.is_color else None
            return PixelFormat(dtype, band_count, alpha=has_alpha, icc=profile)
        color: Literal["grey", "rgb"] = "grey" if band_count - has_alpha == 1 else "rgb"
        profile = icc.get_valid_profile(self.icc_profile, color)
        return PixelFormat(dtype, band_count, color, has_alpha, profile)

    def convert_samples(self, stored: Array, masks: Sequence[Array] = ()) -> MaskedChunk:
        """Convert `stored`, which may be overwritten. `masks` are true where pixels are valid."""
        samples = stored.view(np.uint8) if stored.dtype == bool else stored
        samples = samples.astype(self.dtype, copy=False)
        masks = [*masks, *((samples != nodata).any(axis=-1) for nodata in self.nodata_values)]
        if self.alpha_index is not None:
            masks.append(samples[..., self.alpha_index] > 0)
        values = self._convert_values(samples)
        if self._has_table_alpha:
            masks.append(values[..., -1] > 0)
        return MaskedChunk(values, intersect_masks(masks))

    @property
    def _has_table_alpha(self) -> bool:
        return self.conversion_table is not None and self.conversion_table.shape[1] == 4

    @property
    def _is_scaled_to_8_bits(self) -> bool:
        return self.scales_to_8_bits and self.bit_depth < 8

    @property
    def _color_sample_count(self) -> int:
        return _COLOR_SAMPLE_COUNTS[self.color_model]

    @property
    def _white_level(self) -> int:
        return 1 if self.dtype.startswith("float") else (1 << max(self.bit_depth, 8)) - 1

    def _convert_values(self, samples: Array) -> Array:
        if self.value_table is not None:
            return self.value_table[samples]
        if self.color_model == "palette":
            return self._apply_color_table(samples)
        if self._is_scaled_to_8_bits and samples.dtype.kind == "u":
            samples = _scale_to_8_bits(samples, self.bit_depth)
        if self.is_premultiplied:
            samples = self._unpremultiply_alpha(samples)
        if self.scales_to_16_bits:
            samples = np.rint(samples * (0xFFFF / self._white_level)).astype(np.uint16)
        if self.color_model in {"minisblack", "rgb"}:
            return samples
        colors = self._convert_colors(samples[..., : self._color_sample_count])
        extra_samples = samples[..., self._color_sample_count :]
        return np.concatenate([colors, extra_samples], axis=-1) if extra_samples.size else colors

    def _apply_color_table(self, samples: Array) -> Array:
        assert self.conversion_table is not None
        colors = self.conversion_table.take(samples[..., 0], axis=0, mode="clip")
        if self.samples_per_pixel == 1:
            return colors
        return np.concatenate([colors, _scale_to_8_bits(samples[..., 1:], self.bit_depth)], axis=-1)

    def _unpremultiply_alpha(self, samples: Array) -> Array:
        is_multiband = self.color_model == "minisblack"
        color_count = self.alpha_index if is_multiband else self._color_sample_count
        bands = np.array([*range(color_count or 0), self.alpha_index])
        samples[..., bands] = unpremultiply_alpha(samples[..., bands], max(self.bit_depth, 8))
        return samples

    def _convert_colors(self, samples: Array) -> Array:
        if self.color_model == "miniswhite":
            return self._white_level - samples
        if self.color_model == "cmyk":
            return icc.cmyk_to_srgb(samples, self.icc_profile)
        if (matrix := self.conversion_table) is None:
            return icc.lab_to_srgb(np.ascontiguousarray(samples), signed=self.color_model == "lab")
        rgb: Array = samples.astype(np.float32) @ matrix[:3] + matrix[3]
        return np.rint(rgb, out=rgb).clip(0, self._white_level, out=rgb).astype(samples.dtype)


@dataclass(frozen=True, kw_only=True)
class PhotometricRaster(Raster):
    """A raster whose stored samples are converted by a `Photometry`."""

    photometry: Photometry

    @property
    def is_indexed(self) -> bool:
        return self.photometry.color_model == "palette"


def _read_color_model(page: Any, location: str) -> ColorModel:
    """Return the colour model of `page`; 'minisblack' if the other tags contradict it."""
    if page.photometric not in _COLOR_MODELS:
        name = getattr(page.photometric, "name", page.photometric)
        raise InputError(
            f"{location} has the unsupported photometric interpretation {name}. "
            "Export it as RGB or greyscale."
        )
    model = _COLOR_MODELS[page.photometric]
    if "PhotometricInterpretation" not in page.tags and page.bitspersample != 1:
        model = "rgb" if page.samplesperpixel == 3 else "minisblack"
    is_interleaved_jpeg = page.compression in JPEG_COMPRESSIONS and page.planarconfig == 1
    if model == "ycbcr" and (is_interleaved_jpeg or is_old_style_jpeg(page)):
        model = "rgb"  # The JPEG decoder converts YCbCr to RGB.
    if (
        page.samplesperpixel < _COLOR_SAMPLE_COUNTS[model]
        or (model == "palette" and page.colormap is None)
        or (model == "miniswhite" and page.dtype.kind not in "bu")
        or (model == "cmyk" and page.tags.valueof("InkSet", 1) != 1)
    ):
        return "minisblack"
    if model in {"cmyk", "ycbcr", "lab", "icclab"} and page.dtype.name not in {"uint8", "uint16"}:
        raise InputError(
            f"{location} stores {model} colour as {page.dtype}, but only uint8 and uint16 are "
            "supported. Export it as RGB."
        )
    return model


def _scale_to_8_bits(samples: Array, bit_depth: int) -> Array:
    max_value = (1 << bit_depth) - 1
    if 255 % max_value == 0:
        return samples * np.uint8(255 // max_value)
    return np.rint(samples * (255 / max_value)).astype(np.uint8)


def read_color_table(page: Any) -> Array:
    """Return the ColorMap tag of `page` as (n, 3) uint8 colours."""
    colors = np.reshape(page.colormap, (3, -1)).T
    # Entries should have 16 bits, but some writers store 8. libtiff uses the same heuristic.
    return np.ascontiguousarray(colors >> 8 if colors.max() > 255 else colors, np.uint8)


def has_gradient_colormap(page: Any) -> bool:
    """Return whether the colour table is a smooth gradient, like a display look-up table."""
    steps = np.abs(np.diff(read_color_table(page).astype(int), axis=0)).max(axis=1)
    return bool(steps.any() and np.median(steps[steps > 0]) <= _MAX_GRADIENT_STEP)


def _compute_ycbcr_matrix(page: Any) -> Array:
    """Return the (4, 3) affine map from YCbCr to RGB (TIFF 6.0 specification, section 21)."""
    max_value = (1 << page.bitspersample) - 1
    midpoint = (max_value + 1) // 2
    red, green, blue = _read_rationals(page, "YCbCrCoefficients", [0.299, 0.587, 0.114])
    default_references: list[float] = [0, max_value, midpoint, max_value, midpoint, max_value]
    references = _read_rationals(page, "ReferenceBlackWhite", default_references)
    black, white = references[::2], references[1::2]
    cb_gain, cr_gain = 2 - 2 * blue, 2 - 2 * red
    weights = np.array(
        [[1, 1, 1], [0, -blue * cb_gain / green, cb_gain], [cr_gain, -red * cr_gain / green, 0]]
    )
    coding_ranges = np.array([max_value, midpoint - 1, midpoint - 1])
    matrix = weights * (coding_ranges / (white - black))[:, None]
    return np.vstack([matrix, -black @ matrix]).astype(np.float32)


def _read_rationals(page: Any, tag_name: str, default: list[float]) -> Array:
    """Return a tag's values as floats. Rationals are stored as numerator, denominator."""
    if tag_name not in page.tags:
        return np.array(default)
    values = np.array(page.tags[tag_name].value, float)
    return values[::2] / values[1::2] if len(values) > len(default) else values
