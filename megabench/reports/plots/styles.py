"""Colours, markers, fonts and Matplotlib style parameters."""

from contextlib import suppress
from functools import cache
from typing import Any

import matplotlib
import numpy as np
from matplotlib import font_manager

from megabench.reports.plots.series import LineStyle

COLOURS = ("#0072B2", "#D55E00", "#009E73", "#CC79A7", "#E69F00", "#56B4E9", "#000000")  # Okabe and Ito's
MARKERS = "os^Dv<>PX*hp"
MAX_CONFIDENCE_BANDS = 4  # more bands are unreadable
DEFAULT_FONT_FAMILY = "DejaVu Sans"  # bundled with Matplotlib
REGULAR_WEIGHT = 400
STYLE: dict[Any, Any] = {
    "font.size": 9,
    "axes.titlesize": 9,
    "legend.fontsize": 8,
    "axes.grid": True,
    "axes.axisbelow": True,
    "axes.formatter.useoffset": False,
    "figure.constrained_layout.w_pad": 0.08,  # inches; a tick at the very end of an axis needs it
    "grid.alpha": 0.25,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "lines.linewidth": 1.4,
    "lines.markersize": 3.5,
    "text.usetex": False,
}
THIN_LINE_STYLE: dict[Any, Any] = STYLE | {"lines.linewidth": 0.8, "lines.markersize": 2.6}


def create_line_styles(count: int) -> list[LineStyle]:
    """Return `count` line styles. If there are too few `COLOURS`, use a light-to-dark ramp, which shows the order."""
    ramp = [tuple(colour) for colour in matplotlib.colormaps["viridis"](np.linspace(0.92, 0, count))]
    colours = COLOURS if count <= len(COLOURS) else ramp
    return [LineStyle(colours[index], MARKERS[index % len(MARKERS)]) for index in range(count)]


def find_fonts(text: str) -> tuple[list[str], set[str]]:
    """Return font families that together cover the characters of `text`, and the characters that no font has."""
    families = [DEFAULT_FONT_FAMILY]
    missing_characters = set(text) - _find_supported_characters(font_manager.findfont(DEFAULT_FONT_FAMILY), set(text))
    for font in _list_installed_fonts() if missing_characters else []:
        if supported_characters := _find_supported_characters(font.fname, missing_characters):
            font_manager.fontManager.addfont(font.fname)  # Matplotlib's font cache lacks fonts installed later
            families.append(font.name)
            missing_characters -= supported_characters
        if not missing_characters:
            break
    return families, missing_characters


def _find_supported_characters(path: str, characters: set[str]) -> set[str]:
    font = font_manager.get_font(path)
    return {character for character in characters if font.get_char_index(ord(character))}


@cache
def _list_installed_fonts() -> list[font_manager.FontEntry]:
    """Return the installed fonts, with upright, regular-weight, sans-serif fonts first."""
    fonts = []
    for path in sorted(font_manager.findSystemFonts()):
        with suppress(OSError, RuntimeError):  # a corrupt font or a bitmap font
            fonts.append(font_manager.ttfFontProperty(font_manager.get_font(path)))
    return sorted(
        fonts, key=lambda font: (font.style != "normal", font.weight != REGULAR_WEIGHT, "Sans" not in font.name)
    )
