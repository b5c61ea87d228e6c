"""A font for a caption. Pillow's own has little beyond ASCII, so the machine's are tried too."""

import shutil
import subprocess
import unicodedata
from contextlib import suppress
from functools import lru_cache

from PIL import ImageFont

Font = ImageFont.FreeTypeFont | ImageFont.ImageFont

_WIDE_FONTS = ("DejaVuSans.ttf", "Arial Unicode.ttf", "NotoSansCJK-Regular.ttc")
_NO_LETTER = "\U0010ffff"


def legible(text: str, size: int) -> tuple[str, Font]:
    """The text, and a font for it. If none has its letters, it loses its accents, and else is escaped."""
    if font := _font_with("".join(sorted({letter for letter in text if not letter.isascii()})), size):
        return text, font
    bare = "".join(letter for letter in unicodedata.normalize("NFKD", text) if not unicodedata.combining(letter))
    return bare.encode("ascii", "backslashreplace").decode(), ImageFont.load_default(size)


@lru_cache(maxsize=1024)
def _font_with(letters: str, size: int) -> Font | None:
    if not letters:
        return ImageFont.load_default(size)
    for name in (*_WIDE_FONTS, *_installed_for(letters)):
        with suppress(OSError):
            font = ImageFont.truetype(name, size)
            if bytes(font.getmask(_NO_LETTER)) not in [bytes(font.getmask(letter)) for letter in letters]:
                return font
    return None


def _installed_for(letters: str) -> list[str]:
    """fontconfig's choice."""
    if not shutil.which("fc-match"):
        return []
    codes = " ".join(f"{ord(letter):x}" for letter in letters)
    found = subprocess.run(["fc-match", "--format=%{file}", f"sans:charset={codes}"], capture_output=True, text=True)
    return [found.stdout] if found.stdout else []
