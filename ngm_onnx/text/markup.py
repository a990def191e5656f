"""What is stored as text and is no one's writing: markup that we cannot read, and base64."""

import re
from pathlib import Path

from ngm_onnx.text.files import suffix_of
from ngm_onnx.text.skips import Unreadable

_MARKUP_SUFFIXES = (".xml", ".svg", ".rtf", ".mht", ".mhtml", ".eml", ".mbox", ".ps", ".eps")
_MARKUP_START = re.compile(
    r"\s*(<\?xml\s|<!doctype\s|<html[\s>]|<svg[\s>]|\{\\rtf|%PDF-|%!PS)", re.IGNORECASE
)
_SAVE_AS = {
    **dict.fromkeys((".doc", ".odt", ".pages", ".epub"), ".docx or PDF"),
    **dict.fromkeys((".xls", ".xlsx", ".xlsm", ".ods", ".numbers"), "CSV in UTF-8"),
    **dict.fromkeys((".ppt", ".pptx", ".odp"), "PDF"),
}

_DIGIT = "[A-Za-z0-9+/]"
_BASE64 = re.compile(
    rf"""(?P<uri>data:[\w/+.;=-]{{0,100}};base64,{_DIGIT}++=*)
       | (?<!{_DIGIT}){_DIGIT}{{60,}}+                                         # one line,
         ((\n[ \t]*{_DIGIT}{{60,}}+)+(\n[ \t]*([A-Za-z0-9+/=]{{4}})+$)?)?=*    # or more, the last one short
    """,
    re.VERBOSE | re.MULTILINE,
)
_SHORTEST_BASE64 = 200
_KINDS_OF_DIGIT = ("[a-z]", "[A-Z]", "[0-9]")


def refuse_office_file(path: Path) -> None:
    if form := _SAVE_AS.get(suffix_of(path)):
        raise Unreadable(f"{path} is in a format that is not read; save it as {form}", "not text")


def refuse_markup(path: Path, text: str) -> None:
    if suffix_of(path) in _MARKUP_SUFFIXES or _MARKUP_START.match(text):
        raise Unreadable(f"{path} is markup; `index build --verbatim` takes it as it is", "markup")


def without_base64(text: str) -> str:
    return _BASE64.sub(lambda run: "" if run["uri"] or _is_base64(run[0]) else run[0], text)


def _is_base64(run: str) -> bool:
    """A hash, a long number and a gene each lack a kind of digit."""
    return len(run) >= _SHORTEST_BASE64 and all(re.search(kind, run) for kind in _KINDS_OF_DIGIT)
