"""The demo dataset: Font Awesome Free's icons (CC BY 4.0; fonts SIL OFL 1.1), rendered from their fonts."""

import csv
import json
from importlib.util import find_spec
from pathlib import Path

from filelock import FileLock
from PIL import Image, ImageDraw, ImageFont

from clip_distill.errors import ClipDistillError
from clip_distill.filesystem import write_atomically

_IMAGE_SIZE = 224
_MAX_SEARCH_TERMS = 2


def write_icons(output_directory: Path) -> Path:
    """Render the icons into `output_directory` unless it exists, and return the path of their caption CSV file."""
    with FileLock(output_directory.with_suffix(".lock")):
        if not output_directory.exists():
            package = find_spec("fontawesomefree")
            if package is None or not package.submodule_search_locations:
                raise ClipDistillError(
                    "The demo requires the fontawesomefree package. Run `pip install fontawesomefree==6.6.0`."
                )
            with write_atomically(output_directory) as temporary_path:
                _render_icons(Path(package.submodule_search_locations[0], "static", "fontawesomefree"), temporary_path)
    return output_directory / "icons.csv"


def _render_icons(assets_directory: Path, output_directory: Path) -> None:
    output_directory.mkdir()
    font = ImageFont.truetype(assets_directory / "webfonts" / "fa-solid-900.ttf", int(_IMAGE_SIZE * 0.65))
    rows = [("image", "caption")]
    for name, icon in json.loads((assets_directory / "metadata" / "icons.json").read_bytes()).items():
        if "solid" not in icon["free"]:
            continue
        image = Image.new("L", (_IMAGE_SIZE, _IMAGE_SIZE), "white")
        glyph = chr(int(icon["unicode"], 16))
        ImageDraw.Draw(image).text((_IMAGE_SIZE / 2, _IMAGE_SIZE / 2), glyph, "black", font, anchor="mm")
        image.save(output_directory / f"{name}.png")
        label = icon["label"].lower()
        terms = [str(term).lower() for term in icon["search"]["terms"]][:_MAX_SEARCH_TERMS]
        captions = [f"{label} icon", *([f"an icon of {label}: {', '.join(terms)}"] if terms else [])]
        rows += [(f"{name}.png", caption) for caption in captions]
    with (output_directory / "icons.csv").open("w", encoding="utf-8", newline="") as stream:
        csv.writer(stream).writerows(rows)
