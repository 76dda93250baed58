"""The design that every HTML page shares, and the elements that pages are built from.

A page is one file, with no script and no link to another. Each function here escapes the text that
it is given, unless it says that it takes HTML.
"""

import base64
import html
from collections.abc import Callable, Iterable, Mapping
from pathlib import Path
from typing import TYPE_CHECKING

from starreach.base.files import check_replaceable, head, write_atomically
from starreach.base.text import one_line
from starreach.reports.tables import Table

if TYPE_CHECKING:
    from matplotlib.figure import Figure

#: How every page begins, by which `_is_page` knows one, together with the rule under its headings.
_START = (
    '<!doctype html>\n<html lang="en">\n<head><meta charset="utf-8">'
    '<meta name="viewport" content="width=device-width, initial-scale=1"><title>'
)
_MARK = "h2 { font-size: 1.2rem; margin-top: 2.2rem; border-bottom: 2px solid #0072b2; }"
#: No outcome or verdict is told by its colour alone, so a page also prints in black and white.
_STYLE = """
html { font: 15px/1.5 system-ui, sans-serif; color: #1c2430; background: #fff;
       print-color-adjust: exact; -webkit-print-color-adjust: exact; }
body { max-width: 62rem; margin: 2rem auto; padding: 0 1rem; overflow-wrap: break-word; }
h1 { font-size: 1.7rem; line-height: 1.2; margin: 0 0 .3rem; }
h3 { font-size: 1.05rem; margin: 1.6rem 0 .4rem; }
h1, h2, h3, h4, summary { break-after: avoid; }
h4 { margin: 1rem 0 .2rem; }
p, ul { margin: .5rem 0; }
ul { padding-left: 1.3rem; }
a { color: #005a8e; }
small, .quiet, dt { color: #505a68; }
code, pre { font: .88rem ui-monospace, monospace; overflow-wrap: anywhere; }
pre { white-space: pre-wrap; background: #f4f7fa; padding: .7rem; }
dl { display: grid; grid-template-columns: fit-content(35%) 1fr; gap: .2rem 1.2rem; }
dd { margin: 0; overflow-wrap: anywhere; }
.scroll { overflow-x: auto; margin: .5rem 0; }
table { border-collapse: collapse; font-size: .9rem; font-variant-numeric: tabular-nums; }
th, td { padding: .25rem .6rem; border-bottom: 1px solid #dde3ea; vertical-align: top; }
th { background: #eef3f8; text-align: left; vertical-align: bottom; }
td[style$="right"] { white-space: nowrap; }
tr, figure, .failure, #signature, .line { break-inside: avoid; }
.banner { font-size: 1.1rem; font-weight: 600; padding: .6rem .9rem; margin: 1rem 0;
          border-left: .4rem solid; }
.outcome { font-weight: 700; padding: .1rem .55rem; border: 1px solid; border-radius: .3rem;
           white-space: nowrap; font-size: .95rem; }
.met { color: #0b5e3c; background: #e3f5ec; }
.failed { color: #9c2f00; background: #fdeae1; }
.undecided { color: #6b4e00; background: #fff5d1; }
.requirement { padding: .7rem 0; border-bottom: 1px solid #dde3ea; break-inside: avoid; }
.requirement > h3 { display: flex; justify-content: space-between; align-items: baseline;
                    gap: 1rem; margin: 0; overflow-wrap: anywhere; }
p.undecided { padding: 0 .4rem; }
.requirement > h3 > :last-child { white-space: nowrap; }
.requirement a { color: inherit; text-decoration: none; }
.line { display: grid; grid-template-columns: 3fr 2fr; gap: .1rem 2rem; margin-top: .35rem;
        overflow-wrap: anywhere; }
.bar { display: flex; height: .55rem; gap: 1px; margin: .45rem 0 .15rem; }
.bar i { min-width: 3px; }
.proved { background: #0072b2; }
.open, .ended { background: #e6c200; }
.refuted { background: #d55e00; }
.wrong { background: #555; }
.failure { margin: 1rem 0; padding: .6rem .8rem; border: 1px solid #dde3ea; border-radius: .4rem; }
.failure > p { margin: 0; overflow-wrap: anywhere; }
.panels { display: grid; grid-template-columns: repeat(auto-fill, minmax(min(15rem, 100%), 1fr));
          gap: .6rem; }
figure { margin: .5rem 0; }
img { max-width: 100%; display: block; }
audio { width: 100%; height: 2.2rem; }
summary { cursor: pointer; margin: .5rem 0; color: #005a8e; }
.signature { display: grid; grid-template-columns: repeat(auto-fit, minmax(11rem, 1fr));
             gap: 0 1.5rem; }
.signature span { margin-top: 3rem; border-top: 1px solid; color: #505a68; }
@media screen and (max-width: 40rem) {
  .line, dl { grid-template-columns: 1fr; }
  dd { margin-bottom: .4rem; }
  figure { overflow-x: auto; }
  :not(.panels) > figure > img { max-width: 36rem; }
}
@media print {
  html { font-size: 9.5pt; }
  body { max-width: none; margin: 0; padding: 0 1px; }
  audio, nav, details:not([open]) { display: none; }
  .scroll { overflow: visible; }
  table { font-size: .8rem; }
  th, td { padding: .15rem .3rem; }
  td[style$="left"] { overflow-wrap: anywhere; min-width: 4rem; }
  td[style$="right"] { white-space: normal; }
  figure > img { max-height: 8cm; }
}
@page {
  margin: 16mm;
  @bottom-right { content: "Page " counter(page) " of " counter(pages); font: 8pt sans-serif; }
}
"""


def document(title: str, opening: str, sections: Mapping[str, str]) -> str:
    """Return a whole page.

    Args:
        title: Its heading.
        opening: The HTML under that heading.
        sections: The HTML of each section, by its heading. An empty one is left out.
    """
    shown = {name: body for name, body in sections.items() if body}
    anchors = {name: name.lower().replace(" ", "-") for name in shown}
    links = " · ".join(f'<a href="#{anchor}">{name}</a>' for name, anchor in anchors.items())
    body = "\n".join(
        f'<section id="{anchors[name]}"><h2>{name}</h2>\n{body}</section>'
        for name, body in shown.items()
    )
    return (
        f"{_START}{text(title)}</title><style>{_MARK}{_STYLE}</style></head>\n<body>\n"
        f"<h1>{text(title)}</h1>\n{opening}<nav>{links}</nav>\n{body}\n</body></html>\n"
    )


def _is_page(path: Path) -> bool:
    start = head(path, 1 << 16).replace(b"\r\n", b"\n")
    return start.startswith(_START.encode()) and _MARK.encode() in start


def check_page_file(path: str | Path) -> None:
    """Refuse a path at which a page would replace anything but an earlier page."""
    check_replaceable(path, "a report by starreach", _is_page)


def written_page(make: Callable[[], str], path: str | Path | None) -> str:
    """Make a page and return it, after writing it if there is a path."""
    if path is None:
        return make()
    check_page_file(path)
    write_atomically(path, page := make())
    return page


def text(words: object) -> str:
    return html.escape(one_line(str(words)))


def element(tag: str, words: object, css_class: str = "") -> str:
    attribute = f' class="{css_class}"' if css_class else ""
    return f"<{tag}{attribute}>{text(words)}</{tag}>"


def bullets(lines: Iterable[object]) -> str:
    items = "".join(element("li", line) for line in lines)
    return items and f"<ul>{items}</ul>"


def facts(pairs: Iterable[tuple[str, object]]) -> str:
    """Return a list of terms and values. A hash is set in a fixed-width font."""
    items = (
        f"<dt>{text(term)}</dt><dd>{element('code' if 'SHA' in term else 'span', value)}</dd>"
        for term, value in pairs
    )
    return f"<dl>{''.join(items)}</dl>"


def listing(source: str) -> str:
    """Return a file's text with its line breaks."""
    return "<pre>" + "\n".join(map(text, source.splitlines())) + "</pre>"


def table(content: Table) -> str:
    """Return a table that scrolls by itself on a narrow screen."""
    return f'<div class="scroll">{content.to_html()}</div>'


def folded(summary: str, body: str) -> str:
    """Return HTML that shows only when a reader opens it, and is printed only then."""
    return f"<details>{element('summary', summary)}{body}</details>"


def image(figure: "Figure", description: str, below: str = "") -> str:
    """Return a plot as a figure, with the HTML `below` under it."""
    from starreach.reports.figures import rendered

    source = embedded("image/png", rendered(figure))
    return f'<figure><img alt="{text(description)}" src="{source}">{below}</figure>'


def embedded(media_type: str, content: bytes) -> str:
    return f"data:{media_type};base64,{base64.b64encode(content).decode()}"
