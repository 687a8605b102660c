"""Drawing of `preview`'s labelled panels."""

import math
import textwrap
from typing import NamedTuple

from PIL import Image, ImageDraw, ImageFont

from edgeq.utils.arrays import Array

_PANEL_SIDE, _MARGIN, _GAP = 336, 12, 4
_FONT_SIZE, _LINE_HEIGHT, _CHARACTER_WIDTH = 14, 20, 8
_BACKGROUND, _TEXT_COLOR, _CROP_COLOR = "lightsteelblue", "black", "magenta"


class Panel(NamedTuple):
    """A square of the preview.

    Attributes:
        title: Drawn above it, before the images' size.
        images: One or more uint8 gray or RGB images of one size, drawn as a grid.
        crop: The (x, y, width, height) of a region to outline.
    """

    title: str
    images: list[Array]
    crop: tuple[int, int, int, int] | None = None


def draw_preview(panels: list[Panel], captions: list[str]) -> Image.Image:
    """Return an image of `panels` side by side, above the lines of `captions`."""
    width = _MARGIN + len(panels) * (_PANEL_SIDE + _MARGIN)
    lines = [line for text in captions for line in textwrap.wrap(text, width // _CHARACTER_WIDTH)]
    captions_top = 2 * _MARGIN + _LINE_HEIGHT + _PANEL_SIDE
    canvas = Image.new(
        "RGB", (width, captions_top + len(lines) * _LINE_HEIGHT + _MARGIN), _BACKGROUND
    )
    draw, font = ImageDraw.Draw(canvas), ImageFont.load_default(_FONT_SIZE)
    for index, panel in enumerate(panels):
        left = _MARGIN + index * (_PANEL_SIDE + _MARGIN)
        title = "{0} ({2}x{1})".format(panel.title, *panel.images[0].shape)
        draw.text((left, _MARGIN), title, _TEXT_COLOR, font)
        column_count = math.ceil(math.sqrt(len(panel.images)))
        pitch = (_PANEL_SIDE + _GAP) // column_count
        for position, pixels in enumerate(panel.images):
            row, column = divmod(position, column_count)
            corner = left + column * pitch, _MARGIN + _LINE_HEIGHT + row * pitch
            canvas.paste(_scale_image(pixels, pitch - _GAP, panel.crop), corner)
    for index, line in enumerate(lines):
        draw.text((_MARGIN, captions_top + index * _LINE_HEIGHT), line, _TEXT_COLOR, font)
    return canvas


def _scale_image(pixels: Array, side: int, crop: tuple[int, int, int, int] | None) -> Image.Image:
    image = Image.fromarray(pixels[..., 0] if pixels.shape[2:] == (1,) else pixels).convert("RGB")
    scale = side / max(image.size)
    size = math.ceil(image.width * scale), math.ceil(image.height * scale)
    image = image.resize(size, Image.Resampling.BOX)  # enlarges without blurring the pixels
    if crop:
        x, y, width, height = (value * scale for value in crop)
        corners = x, y, x + max(width - 1, 0), y + max(height - 1, 0)
        ImageDraw.Draw(image).rectangle(corners, outline=_CROP_COLOR, width=2)
    return image
