"""Colour spaces that a file states without a profile keep their appearance in every output."""

import io
import struct

import imagecodecs
import numpy as np
import pytest
from PIL import Image, ImageCms, PngImagePlugin
from PIL.ExifTags import IFD, Base

import kmeans_dask as kd
from kmeans_dask.io import icc
from kmeans_dask.io.color_descriptions import resolve_png_profile

COLOR = np.array([170, 100, 70], np.uint8)
LINEAR_GAMMA = (b"gAMA", (100_000).to_bytes(4))
P3_CHRM = (b"cHRM", struct.pack(">8I", 31270, 32900, 68000, 32000, 26500, 69000, 15000, 6000))
P3_CICP = (b"cICP", bytes([12, 13, 0, 1]))
ADOBE_RGB = bytes(imagecodecs.cms_profile("adobergb"))


def read_as_srgb(path):
    with Image.open(path) as image:
        return convert_to_srgb(image, image.info.get("icc_profile"))


def convert_to_srgb(image, profile):
    image = image.convert("RGB")
    if profile:
        srgb = ImageCms.createProfile("sRGB")
        image = ImageCms.profileToProfile(image, io.BytesIO(profile), srgb)
    return np.asarray(image, int)[0, 0]


@pytest.mark.parametrize(
    ("name", "chunks", "reference", "band_count"),
    [
        ("in.png", [LINEAR_GAMMA], "linearrgb", 3),
        ("in.png", [LINEAR_GAMMA], "linearrgb", 1),
        ("in.png", [P3_CHRM], "displayp3", 3),
        ("in.png", [LINEAR_GAMMA, P3_CICP], "displayp3", 3),
        ("in.png", [(b"cICP", bytes([9, 14, 0, 1]))], "rec2020", 3),
        ("in.png", [LINEAR_GAMMA, (b"sRGB", b"\0")], "srgb", 3),
        ("in.png", [], "adobergb", 3),
        ("in.webp", [], "adobergb", 3),
        ("in.tif", [], "adobergb", 3),
    ],
)
def test_appearance_is_kept(tmp_path, name, chunks, reference, band_count):
    image = Image.fromarray(np.tile(COLOR[:band_count], (4, 4, 1)).squeeze())
    info, exif = PngImagePlugin.PngInfo(), Image.Exif()
    for chunk in chunks:
        info.add(*chunk)
    exif[IFD.Exif] = {Base.ColorSpace: 0xFFFF, IFD.Interop: {1: "R03"}}
    if name == "in.tif":  # Pillow writes no interoperability directory into a TIFF.
        exif[IFD.Exif] = {Base.ColorSpace: 2}
    image.save(source := tmp_path / name, pnginfo=info, exif=exif.tobytes(), lossless=True)
    expected = convert_to_srgb(image, bytes(imagecodecs.cms_profile(reference)))
    # Among these sRGB colours are the correct one and the unconverted one.
    colors = [expected, np.broadcast_to(COLOR[:band_count], 3), (0, 0, 0)]
    palette = tmp_path / "palette.hex"
    palette.write_text("".join({f"#{bytes(map(int, color)).hex()}\n" for color in colors}))
    kd.quantize(source, tmp_path / "out.zarr", 2)
    for path, output, options in [
        (source, "a.png", {}),
        (source, "b.tif", {}),
        (source, "c.png", {"palette": palette}),
        (source, "d.png", {"strip": True}),
        (tmp_path / "out.zarr", "e.png", {}),
    ]:
        kd.quantize(path, tmp_path / output, **options)
        np.testing.assert_allclose(
            read_as_srgb(tmp_path / output), expected, atol=2, err_msg=output
        )


@pytest.mark.parametrize(
    "chunk",
    [
        (b"gAMA", (45455).to_bytes(4)),
        (b"gAMA", bytes(4)),
        (b"cHRM", bytes(32)),
        (b"cHRM", struct.pack(">8I", *[30000] * 8)),
        (b"cICP", bytes([1, 13, 0, 1])),
        (b"cICP", bytes([200, 13, 0, 1])),
        (b"cICP", b"\1"),
    ],
)
def test_srgb_and_invalid_chunks_give_no_profile(chunk):
    assert resolve_png_profile((chunk,), None, False) is None


def test_cicp_overrides_only_a_profile_that_differs():
    p3 = bytes(imagecodecs.cms_profile("displayp3"))
    assert resolve_png_profile((P3_CICP,), p3, False) == p3
    assert icc.are_equivalent(resolve_png_profile((P3_CICP,), ADOBE_RGB, False), p3)
    assert resolve_png_profile((LINEAR_GAMMA,), ADOBE_RGB, False) == ADOBE_RGB


# ITU-R BT.2408 gives 38% of the signal for 18% grey, in both PQ and HLG.
@pytest.mark.parametrize("transfer", [16, 18])
def test_hdr_gray_card_is_mid_gray_and_highlights_are_not_clipped(transfer):
    profile = resolve_png_profile(((b"cICP", bytes([9, transfer, 0, 1])),), None, False)
    signal = np.array([[0.38], [0.75], [0.9]]).repeat(3, axis=1) * 65535
    gray, bright, brighter = icc.to_srgb(signal.astype(np.uint16), profile)[:, 1] / 65535
    assert icc.decode_srgb_curve(gray) == pytest.approx(26 / 203, abs=0.01)
    assert bright < brighter < 1
