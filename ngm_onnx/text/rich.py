"""The text of HTML, PDF, Word and notebook files, by the libraries of the `documents` extra."""

import re
import zipfile
from collections.abc import Callable
from pathlib import Path

from ngm_onnx.errors import NgmError, first_line
from ngm_onnx.text.files import check_size, read_text, suffix_of
from ngm_onnx.text.skips import Unreadable

BINARY = (".pdf", ".docx")

_LAID_OUT = ("table", "tr", "td", "th", "caption", "ul", "ol", "li", "dt", "dd", "section", "summary")
_END_OF_PAGE = re.compile(r"</(body|html)\s*>", re.IGNORECASE)  # a browser reads on after it, and lxml stops
_HYPHEN_AT_A_LINE_END = re.compile("[\x02\ufffe]")  # as PDFium marks it


def read_rich(path: Path) -> str:
    try:
        text = READERS[suffix_of(path)](path)
    except (NgmError, ImportError):
        raise
    except Exception as error:  # each library has its own family of errors, and lets others through
        raise Unreadable(f"cannot read {path}: {first_line(error)}") from error
    if not text.strip():
        scan = "; a scan needs OCR first" if suffix_of(path) == ".pdf" else ""
        raise Unreadable(f"{path} holds no text{scan}", "not text")
    return text.strip("\n")


def _visible_text(page: str) -> str:
    import lxml.html
    from inscriptis.css_profiles import CSS_PROFILES
    from inscriptis.html_engine import Inscriptis
    from inscriptis.model.config import ParserConfig

    if not page.strip():
        return ""
    parser = lxml.html.HTMLParser(encoding="utf-8", huge_tree=True, remove_comments=True, remove_pis=True)
    tree = lxml.html.document_fromstring(_END_OF_PAGE.sub("", page).encode(), parser)
    if fatal := parser.error_log.filter_from_fatals():  # the rest of the page would be lost
        raise ValueError(fatal[0].message)
    for unseen in tree.xpath("//svg | //template"):
        unseen.drop_tree()
    for element in tree.iter(*_LAID_OUT):  # as plain blocks, they get no bullets and no columns of spaces
        element.tag = "div"
    return Inscriptis(tree, ParserConfig(css=CSS_PROFILES["strict"])).get_text()


def _pdf(path: Path) -> str:
    import pypdfium2

    with pypdfium2.PdfDocument(path) as pdf:
        pages = [page.get_textpage().get_text_range() for page in pdf]
    return _HYPHEN_AT_A_LINE_END.sub("", "\n".join(pages)).replace("\r\n", "\n")


def _word(path: Path) -> str:
    import mammoth

    with zipfile.ZipFile(path) as archive:
        check_size(path, sum(part.file_size for part in archive.infolist() if part.filename.endswith(".xml")))
    with path.open("rb") as file:
        page = mammoth.convert_to_html(file, convert_image=lambda image: []).value
    return _visible_text(page)


def _notebook(path: Path) -> str:
    """Its cells as they were typed. Outputs and attachments are logs, markup and base64."""
    import nbformat

    try:
        notebook = nbformat.convert(nbformat.reader.reads(read_text(path)), 4)
    except nbformat.reader.NotJSONError as error:  # its message quotes the file
        raise ValueError(f"not JSON ({error.__cause__})") from error
    return "\n\n".join(cell.source for cell in notebook.cells if cell.source.strip())


READERS: dict[str, Callable[[Path], str]] = {
    **dict.fromkeys((".html", ".htm", ".xhtml"), lambda path: _visible_text(read_text(path))),
    ".pdf": _pdf,
    ".docx": _word,
    ".ipynb": _notebook,
}
