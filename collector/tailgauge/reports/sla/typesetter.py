"""Runs typst, as a process of its own: the memory that a long report takes then goes back at once."""

import json
import sys
from importlib.resources import files
from pathlib import Path

import typst

_TEMPLATE = Path(__file__).parent / "templates" / "report.typ"
_FONT_PACKAGES = ("manimgx_fonts", "manimgx_fonts_cjk")
_LAST_LATIN = "\u017f"

if __name__ == "__main__":
    job = json.load(sys.stdin)
    text = json.dumps(job["document"], ensure_ascii=False)
    unusual = sorted(character for character in set(text) if character > _LAST_LATIN)
    fonts = typst.Fonts(font_paths=[str(files(package)) for package in _FONT_PACKAGES])
    # The template reads these as data. Nothing of the report is ever parsed as markup.
    inputs = {"document": text, "unusual": json.dumps(unusual)}
    compiler = typst.Compiler(str(_TEMPLATE), font_paths=fonts, sys_inputs=inputs)
    pdf = compiler.compile(format="pdf", timestamp=job["made_at_unix_seconds"])
    assert isinstance(pdf, bytes)
    sys.stdout.buffer.write(pdf)
