"""The text of books: an EPUB's chapters, and a Project Gutenberg file without its header and licence."""

import html.parser
import posixpath
import re
from collections.abc import Iterator
from dataclasses import replace
from urllib.parse import unquote
from xml.etree import ElementTree

from gptcli.data.readers.archives import Archive
from gptcli.data.readers.report import Report
from gptcli.data.readers.sources import Source
from gptcli.data.readers.text import open_text
from gptcli.errors import InputError

_GUTENBERG_START = re.compile(
    r"^\*\*\*\s?START\sOF\sTH(E|IS)\sPROJECT\sGUTENBERG[^*]{0,500}\*\*\*.*\n*", re.M
)
_GUTENBERG_END = re.compile(
    r"^(\*\*\*\s?END\sOF\sTH(E|IS)\sPROJECT\sGUTENBERG|End of (the )?Project Gutenberg)", re.M
)
_BLOCK_TAGS = {"p", "div", "li", "tr", "dt", "dd", "pre", "blockquote", "hr", *(f"h{n}" for n in range(1, 7))}


def without_gutenberg_licence(blocks: Iterator[str], name: str, report: Report) -> Iterator[str]:
    """The text between the START and END lines of each book. Any other text passes unchanged."""
    block = next(blocks, "")
    if "gutenberg" not in block[:1000].lower() or not _GUTENBERG_START.search(block):
        yield block
        yield from blocks
        return
    report.remark("gutenberg", f"Project Gutenberg's header and licence are left out, as in {name}.")
    in_book = False
    while block:
        marker = (_GUTENBERG_END if in_book else _GUTENBERG_START).search(block)
        if in_book:
            yield block[: marker.start() if marker else None]
        block = (block[marker.end() :] if marker else "") or next(blocks, "")
        in_book ^= bool(marker)


def epub_as_text(source: Source, archive: Archive) -> Source:
    """The chapters in reading order, with a blank line between paragraphs."""
    wanted = (".xml", ".opf", ".xhtml", ".html", ".htm")
    chosen = {name: False for name, _ in archive.names() if name.lower().endswith(wanted)}
    files = {}
    for member in archive.members(chosen):
        try:
            with open_text(member, None) as file:
                files[member.name.removeprefix(f"{source.name}/")] = file.read()
        except InputError:
            raise InputError(f"{member.name} is not UTF-8 text. A book with DRM cannot be read.") from None
    parser = _ParagraphParser()
    try:
        container = ElementTree.fromstring(files["META-INF/container.xml"])
        path = container.findall(".//{*}rootfile")[0].attrib["full-path"]
        package = ElementTree.fromstring(files[path])
        items = {item.attrib["id"]: item.attrib for item in package.iterfind(".//{*}item")}
        for key in dict.fromkeys(entry.attrib["idref"] for entry in package.iterfind(".//{*}itemref")):
            if "html" in items[key].get("media-type", "html"):  # a cover may be a picture
                chapter = posixpath.join(posixpath.dirname(path), unquote(items[key]["href"]))
                parser.feed(files.pop(posixpath.normpath(chapter)))  # once, however often it is listed
                parser.close()
    except (LookupError, ElementTree.ParseError, AssertionError) as error:
        raise InputError(f"{source.name} is not a whole EPUB book ({error!r:.80}).") from None
    text = re.sub(r"\n{3,}", "\n\n", "\n".join(map(str.rstrip, "".join(parser.pieces).split("\n"))))
    return replace(source, suffix=".txt", content=(text.strip("\n") + "\n").encode(errors="replace"))


class _ParagraphParser(html.parser.HTMLParser):
    """HTML as plain paragraphs. A run resumes only on the same text, so this layout must not change."""

    def __init__(self) -> None:
        super().__init__()
        self.pieces = ["\n"]
        self._open = dict.fromkeys(("head", "script", "style", "rt", "pre"), False)

    def handle_starttag(self, tag: str, attrs: object) -> None:
        self._mark(tag, True)
        if tag in ("br", "td", "th"):
            self.pieces.append("\n" if tag == "br" else " ")

    def handle_endtag(self, tag: str) -> None:
        self._mark(tag, False)

    def handle_data(self, data: str) -> None:
        if any(is_open for tag, is_open in self._open.items() if tag != "pre"):
            return
        if not self._open["pre"]:
            data = re.sub(r"[ \t\n]+", " ", data)
            data = data.lstrip(" ") if self.pieces[-1][-1] in " \n" else data
        if data:
            self.pieces.append(data)

    def _mark(self, tag: str, is_open: bool) -> None:
        if tag in self._open:
            self._open[tag] = is_open
        if tag in _BLOCK_TAGS or tag == "body":
            self.pieces.append("\n\n")
