"""Generate the figures of the gallery and the README from scikit-image's sample photos."""

import tempfile
from pathlib import Path

import skimage.data
from PIL import Image, ImageDraw, ImageFont

import kmeans_dask as kd

OUTPUT_DIRECTORY = Path(__file__).parent
CAPTION_HEIGHT, PANEL_SPACING = 30, 8

# For each figure: the source photo, the crop box, and each panel's caption, function and settings.
FIGURES = {
    "before-after": (
        "coffee.png",
        (70, 0, 510, 400),
        {"32 colours": (kd.quantize, {"n_clusters": 32})},
    ),
    "dither": (
        "rocket.jpg",
        (200, 0, 480, 427),
        {
            "16 colours": (kd.quantize, {}),
            "floyd-steinberg": (kd.quantize, {"dither": "floyd-steinberg"}),
            "ordered": (kd.quantize, {"dither": "ordered"}),
        },
    ),
    "spaces": (
        "astronaut.png",
        (70, 0, 350, 427),
        {
            f"24 colours, {space}": (kd.quantize, {"n_clusters": 24, "space": space})
            for space in ("rgb", "lab")
        },
    ),
    "majority": (
        "ihc.png",
        (0, 0, 370, 370),
        {
            "4 classes": (kd.segment, {"n_clusters": 4}),
            "majority 7": (kd.segment, {"n_clusters": 4, "majority": 7}),
        },
    ),
}


def render_panel(path: Path, box: tuple[int, int, int, int], caption: str) -> Image.Image:
    """Return a crop of the image at `path`, with `caption` and the file size below it."""
    with Image.open(path) as image:
        crop = image.convert("RGB").crop(box)
    panel = Image.new("RGB", (crop.width, crop.height + CAPTION_HEIGHT), "white")
    panel.paste(crop)
    text = f"{caption}, {path.stat().st_size / 1000:.0f} kB"
    ImageDraw.Draw(panel).text((2, crop.height + 6), text, "black", ImageFont.load_default(16))
    return panel


def main() -> None:
    for name, (photo, box, panel_specs) in FIGURES.items():
        source = Path(skimage.data.data_dir, photo)
        panels = [render_panel(source, box, "Original")]
        for caption, (process_image, settings) in panel_specs.items():
            with tempfile.TemporaryDirectory() as directory:
                process_image(source, output := Path(directory, "result.png"), **settings)
                panels.append(render_panel(output, box, caption))
        stride = panels[0].width + PANEL_SPACING
        figure = Image.new("RGB", (stride * len(panels) - PANEL_SPACING, panels[0].height), "white")
        for index, panel in enumerate(panels):
            figure.paste(panel, (index * stride, 0))
        figure.save(OUTPUT_DIRECTORY / f"{name}.png", optimize=True)


if __name__ == "__main__":
    main()
