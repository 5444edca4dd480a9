import imagecodecs
import numpy as np
import pytest
import tifffile
from PIL import Image, ImagePalette

from kmeans_dask.core.palette import BasePalette
from kmeans_dask.core.pixels import PixelFormat
from kmeans_dask.errors import InputError
from kmeans_dask.io.palettes.files import load_palette, save_palette

COLORS = [[255, 136, 0], [0, 0, 0], [17, 34, 187]]
RGB, RGBA = PixelFormat("uint8", 3, "rgb"), PixelFormat("uint8", 4, "rgb", alpha=True)


@pytest.fixture
def load_text(tmp_path):
    def load_palette_text(text):
        (path := tmp_path / "colors").write_bytes(text.encode() if isinstance(text, str) else text)
        return load_palette(str(path))

    return load_palette_text


def save_and_load(palette, path):
    save_palette(palette, str(path))
    return load_palette(str(path))


def make_indexed_image(table, indices):
    image = Image.fromarray(np.array([indices], np.uint8))
    image.putpalette(np.array(table, np.uint8).tobytes())
    return image


@pytest.mark.parametrize(
    "text",
    [
        "#ff8800\n#000000\n#1122bb\n",
        "\ufeffFF8800\r\n\r\n  000000 \r\n1122BB",
        "#f80, #000,#12b",
        "f80 000 12b",
        "ff8800;000;1122bb;ff8800",
        "#ff8800, 000000, 1122bb",
        "0xFF8800\r0x000000\r0x1122BB",
        '["#ff8800", "#000000", "#1122bb"]',
        "# Sunset\n#my own list\n#ff8800 # was #ff0000\n; old\n#000 // #111\n#12b /* #fff */",
        "Spring range\nname,hex\nFaded bed,#ff8800\nred500,#000000\nBlue 500,#1122bb\n",
        "ff8800 bright orange\n000000 gray100\n1122bb blue",
        "--warm: #ff8800;\n--ink: #000000ff;\n--clear: #1230;\n--cool: #12b;",
        ";paint.net Palette File\n;Colors: 3\nFFff8800\nFF000000\nFF1122bb\n",
        "GIMP Palette\nColumns: 4\n#\n255 136   0\tNo. 1\n  0   0   0\n 17  34 187 7 seas\n",
        "\ufeff\r\nGIMP Palette\r\n\r\n255\t136\t0\r\n# note\r\n0 0 0\r\n17 34 187\r\n0 0 0\r\n",
        "GIMP Palette\nName: Été\n255 136 0 doré\n0 0 0\n17 34 187".encode("cp1252"),
    ],
)
def test_common_text_layouts_load_the_same_colors(load_text, text):
    palette = load_text(text)
    assert (palette.format, palette.centers.tolist()) == (RGB, COLORS)


@pytest.mark.parametrize(
    "text",
    [
        "#11223344 #abc",
        "#1234 #abcf",
        "; Paint.NET palette\n44112233\nffaabbcc",
        "GIMP Palette\nChannels: RGBA\n0 0 0 0 Clear\n17 34 51 68\n170 187 204 255",
    ],
)
def test_text_with_alpha_loads_as_rgba(load_text, text):
    palette = load_text(text)
    assert palette.format == RGBA
    assert palette.centers.tolist() == [[17, 34, 51, 68], [170, 187, 204, 255]]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "0 visible colours"),
        ("#00000000", "0 visible colours"),
        ("#ff8800\n#ff880", "line 2 has '#ff880'"),
        ("#gggggg", "line 1 has '#gggggg'"),
        ("#000 black\n#fffffg white", "line 2 has '#fffffg'"),
        ("ff88oo\nff8800", "line 1 has 'ff88oo'"),
        ("ff8800, ff880", "line 1 has 'ff880'"),
        ("red\n#ff8800", "line 1 has 'red'"),
        ("rgb(1, 2, 3)\n#ff8800", "line 1 has 'rgb'"),
        ("#ff8800\nfffffg", "line 2 has 'fffffg'"),
        ("255 128 100", "'255', which could be a number"),
        ("#ff8800,123456", "'123456', which could be a number"),
        ("80ff8800", "opacity could be first or last"),
        ("GIMP Palette\n1 2 256", "line 2 has '1 2 256'"),
        ("GIMP Palette\n1 2 3\n1 2 red", "line 3"),
        ("#ff8800".encode("utf-16"), "neither UTF-8"),
    ],
)
def test_invalid_or_ambiguous_text_is_rejected(load_text, text, message):
    with pytest.raises(InputError, match=f"colors is not a usable palette: .*{message}"):
        load_text(text)


@pytest.mark.parametrize("suffix", ["png", "gif", "bmp", "tiff"])
@pytest.mark.parametrize(
    ("table", "indices"),
    [
        (COLORS, [2, 0]),
        ([[9, 8, 7], [200, 1, 1], [1, 2, 3], [5, 5, 9], [7, 70, 7]], [0]),
        ([[9, 8, 7], [200, 1, 1], [0, 0, 0]], [2, 1, 0]),
    ],
)
def test_indexed_image_loads_its_table_without_padding(tmp_path, suffix, table, indices):
    make_indexed_image(table, indices).save(path := tmp_path / "image", suffix, optimize=False)
    palette = load_palette(str(path))
    assert (palette.format, palette.centers.tolist()) == (RGB, table)


def test_single_trailing_black_png_entry_is_kept(tmp_path):
    make_indexed_image(COLORS[:2], [0]).save(path := tmp_path / "image.png")
    assert load_palette(str(path)).centers.tolist() == COLORS[:2]


@pytest.mark.parametrize("suffix", ["png", "gif"])
def test_transparent_entries_are_dropped(tmp_path, suffix):
    make_indexed_image(COLORS, [0, 1, 2]).save(path := tmp_path / f"image.{suffix}", transparency=1)
    assert load_palette(str(path)).centers.tolist() == COLORS[::2]


def test_tiff_nodata_entry_is_dropped(tmp_path):
    table = np.zeros((3, 256), np.uint16)
    table[:, :3] = np.transpose(COLORS) * 257
    nodata = [(42113, "s", 0, "0", True)]
    indices = np.array([[0, 1, 2]], np.uint8)
    tifffile.imwrite(path := tmp_path / "map.tif", indices, colormap=table, extratags=nodata)
    assert load_palette(str(path)).centers.tolist() == COLORS[1:]


def test_image_with_few_colors_loads_and_photo_is_rejected(tmp_path):
    path = tmp_path / "image.png"
    Image.fromarray(np.array([COLORS + COLORS[::-1]], np.uint8)).save(path)
    assert load_palette(str(path)).centers.tolist() == COLORS
    Image.fromarray(np.random.default_rng(0).integers(0, 256, (50, 50, 3), np.uint8)).save(path)
    with pytest.raises(InputError, match=r"image\.png .*over 256 colours"):
        load_palette(str(path))


def test_truncated_image_is_rejected(tmp_path):
    make_indexed_image(COLORS, [0, 1, 2]).save(path := tmp_path / "partial.png")
    path.write_bytes(path.read_bytes()[:-20])
    with pytest.raises(InputError, match=r"partial\.png .*is truncated"):
        load_palette(str(path))


@pytest.mark.parametrize("suffix", ["gpl", "hex", "txt", "png"])
@pytest.mark.parametrize("pixel_format", [RGB, RGBA])
@pytest.mark.parametrize(
    "color_count", [1, 2, 17, 256, 257, pytest.param(65_535, marks=pytest.mark.slow)]
)
def test_saved_colors_round_trip_exactly(tmp_path, suffix, pixel_format, color_count):
    packed_colors = np.r_[
        np.random.default_rng(color_count).choice(2**24 - 1, color_count - 1, replace=False) + 1, 0
    ]
    colors = np.column_stack(
        [
            packed_colors >> 16,
            packed_colors >> 8 & 255,
            packed_colors & 255,
            packed_colors % 255 + 1,
        ]
    )
    palette = BasePalette(centers=colors[:, : pixel_format.bands] * 1.0, format=pixel_format)
    loaded = save_and_load(palette, tmp_path / f"p.{suffix}")
    assert (loaded.format, loaded.centers.tolist()) == (pixel_format, palette.centers.tolist())


def test_pillow_reads_saved_gpl_and_swatch(tmp_path):
    palette = BasePalette(centers=np.array(COLORS) + 0.3, format=RGB)
    save_palette(palette, gpl := str(tmp_path / "two\n1 2 3.gpl"))
    assert list(ImagePalette.load(gpl)[0]) == np.ravel(COLORS).tolist()
    save_palette(palette, png := str(tmp_path / "p.png"))
    with Image.open(png) as swatch:
        assert swatch.getpalette() == np.ravel(COLORS).tolist()
        assert np.array(swatch.convert("RGB"))[16, 16::32].tolist() == COLORS


def test_16_bit_gray_is_scaled_to_8_bits(tmp_path):
    palette = BasePalette(
        centers=np.array([[25_829.0], [65_535]]), format=PixelFormat("uint16", 1, "grey")
    )
    save_palette(palette, str(path := tmp_path / "p.hex"))
    assert path.read_text() == "#656565\n#ffffff\n"


def test_swatch_keeps_profile_and_text_is_converted_to_srgb(tmp_path):
    profile = bytes(imagecodecs.cms_profile("adobergb"))
    palette = BasePalette(
        centers=np.array([[200.0, 100, 50]]), format=PixelFormat("uint8", 3, "rgb", icc=profile)
    )
    swatch = save_and_load(palette, tmp_path / "p.png")
    assert (swatch.format, swatch.centers.tolist()) == (palette.format, [[200, 100, 50]])
    np.testing.assert_allclose(
        save_and_load(palette, tmp_path / "p.gpl").centers, [[227, 100, 42]], atol=1
    )
