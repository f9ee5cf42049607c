"""The report's page: one HTML file that needs no other, with its figures and tables also saved beside it."""

from __future__ import annotations

import base64
import contextlib
import html
import io
import re
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path

from matplotlib.figure import Figure
from PIL import ImageOps

from clipstudy import figure_forms, files, naming, table_forms
from clipstudy.cli import UserError
from clipstudy.files import Json
from clipstudy.manifests import DomainManifest

PIXELS_PER_INCH = 140  # of a figure on the page
THUMBNAIL = 72  # pixels
LONGEST_NAME = 230  # of a figure or a table, so that its file's name is one that a disk accepts
LINKED_FILE = re.compile(r'<a href="((?:figures|tables)/[\w-]+\.\w+)"')

HEAD = """<!doctype html><html lang="en"><meta charset="utf-8"><title>clipstudy</title>
<meta name="viewport" content="width=device-width, initial-scale=1"><style>
body { font: 16px/1.5 system-ui, sans-serif; max-width: 60rem; margin: 1rem auto 4rem; padding: 0 1rem; color: #222 }
h1 { font-size: 1.7rem; line-height: 1.25 }
h2 { margin-top: 3rem; border-bottom: 1px solid #ccc }
h3 { margin: 2rem 0 .5rem; font-size: 1.1rem }
p, h3, summary, figcaption { overflow-wrap: anywhere }
summary { cursor: pointer; margin: .5rem 0; color: #0b5394 }
figure { margin: 1rem 0; display: flex; flex-wrap: wrap; gap: .4rem 1.5rem; align-items: center }
figure > img { max-width: 100% }
figure > div > img { max-width: 100%; min-width: 42rem } /* on a phone, it scrolls and stays readable */
figure > div { overflow-x: auto; width: 100% }
figcaption { flex: 1 1 18rem; color: #555; font-size: 14px }
table { border-collapse: collapse; font-size: 14px }
th, td { padding: .25rem .6rem; border-bottom: 1px solid #ddd; text-align: left; vertical-align: top }
td { min-width: 12rem }
td.short { min-width: 0; white-space: nowrap; font-variant-numeric: tabular-nums }
.notice { background: #fff3cd; padding: .4rem 1rem }
.term { margin: .3rem 0 .3rem 1rem }
.aside { color: #555; font-size: 14px }
.cards { display: flex; flex-wrap: wrap; gap: .8rem; margin: 1rem 0 }
.cards figure { display: block; margin: 0; width: 9.3rem; white-space: pre-line }
.cards figcaption { font-size: 13px; line-height: 1.35 }
</style>"""


def image_tag(png: bytes, description: str, width: int) -> str:
    source = "data:image/png;base64," + base64.b64encode(png).decode()
    return f'<img alt="{html.escape(description)}" width="{width}" src="{source}">'


def rendered(figure: Figure, suffix: str) -> bytes:
    file = io.BytesIO()
    figure.savefig(file, format=suffix, metadata={"CreationDate": None})  # no date, so equal figures are equal files
    return file.getvalue()


def file_stem(folder: str, name: str) -> str:
    return f"{folder}/{naming.shorten(naming.slug(name), LONGEST_NAME)}"


class Page:
    """Collects the page and its files. Every string that it is given is shown as text, and never read as HTML."""

    def __init__(self, data: DomainManifest, folder: Path) -> None:
        self.data = data
        self.folder = folder
        self.parts = [HEAD]
        self.files: dict[str, bytes] = {}  # by their paths in the report's folder

    def text(self, content: str, tag: str = "p", style: str = "", lead: str = "") -> None:
        """Add a paragraph or a heading. `style` is a class in HEAD, and `lead` comes first, in bold."""
        bold = f"<b>{html.escape(lead)}</b> " if lead else ""
        self.parts.append(f'<{tag} class="{style}">{bold}{html.escape(content)}</{tag}>')

    @contextlib.contextmanager
    def section(self, title: str, tag: str = "h2") -> Iterator[None]:
        """Put a title over what the `with` block adds, if it adds anything. The tag `summary` folds it away."""
        start = len(self.parts)
        yield
        if len(self.parts) == start:
            return
        self.parts.insert(start, f"<{tag}>{html.escape(title)}</{tag}>")
        if tag == "summary":
            self.parts.insert(start, "<details>")
            self.parts.append("</details>")

    def attach(self, markup: str, caption: str, stem: str, contents: dict[str, bytes]) -> None:
        """Add some HTML with a caption, which links to a file for each suffix in `contents`."""
        while any(f"{stem}.{suffix}" in self.files for suffix in contents):
            stem += "_"  # two names can have one slug
        links = []
        for suffix, content in contents.items():
            self.files[f"{stem}.{suffix}"] = content
            links.append(f'<a href="{stem}.{suffix}">{suffix}</a>')
        self.parts.append(f"<figure>{markup}<figcaption>{html.escape(caption)} {' '.join(links)}</figcaption></figure>")

    def figure(self, name: str, figure: Figure, caption: str) -> None:
        """Add a figure, which is also saved as figures/NAME.pdf and figures/NAME.png."""
        # Lay the figure out once. If the engine stayed in place, each format would be drawn twice.
        layout = figure.get_layout_engine()
        if layout:
            layout.execute(figure)
            figure.set_layout_engine(None)

        # A PDF takes most of a figure's time. So the last report's PDF is kept if the figure looks exactly the same.
        stem = file_stem("figures", name)
        png = rendered(figure, "png")
        pdf = self.stored(f"{stem}.pdf") if self.stored(f"{stem}.png") == png else b""
        contents = {"pdf": pdf or rendered(figure, "pdf"), "png": png}
        image = image_tag(png, f"Figure: {name}", round(PIXELS_PER_INCH * figure.get_figwidth()))
        if figure.get_figwidth() > figure_forms.COLUMN_WIDTH:
            image = f"<div>{image}</div>"
        self.attach(image, caption, stem, contents)

    def stored(self, name: str) -> bytes:
        """Read a file of the last report. A missing file is empty."""
        path = self.folder / name
        return path.read_bytes() if path.is_file() else b""

    def table(self, name: str, rows: list[Json], caption: str, digits: int = 1) -> None:
        """Add a table, which is also saved as tables/NAME.csv and tables/NAME.tex.

        A cell that has an `estimate`, as a results.Score does, shows that. Only the CSV keeps empty columns.
        """
        if not rows:
            return
        columns = {}
        for heading in rows[0]:
            columns[heading] = [getattr(row[heading], "estimate", row[heading]) for row in rows]
        filled = {heading: values for heading, values in columns.items() if any(map(table_forms.shown, values))}

        markup = f"<div>{table_forms.as_html(filled, digits)}</div>"
        contents = {"csv": table_forms.as_csv(columns), "tex": table_forms.as_latex(filled, digits)}
        self.attach(markup, caption, file_stem("tables", name), contents)

    def thumbnail(self, row: int) -> str:
        png = io.BytesIO()
        ImageOps.fit(self.data.image(row), (THUMBNAIL, THUMBNAIL)).save(png, "PNG")
        return image_tag(png.getvalue(), self.data[row]["path"], THUMBNAIL)

    def cards(self, items: Iterable[tuple[Sequence[int], str]]) -> None:
        """Add a card for each item: some of the dataset's images, by their rows in the manifest, over a text."""
        cards = []
        try:
            for rows, text in items:
                images = " ".join(map(self.thumbnail, rows))
                cards.append(f"<figure>{images}<figcaption>{html.escape(text)}</figcaption></figure>")
        except UserError as error:  # a report can be made on a machine that does not have the dataset
            self.text(f"Images are not shown: {error}.", style="aside")
        if cards:
            self.parts.append(f'<div class="cards">{"".join(cards)}</div>')

    def write(self) -> None:
        """Write index.html and its files, and delete the files that only the previous page linked to.

        Those would be mistaken for current results. Any other file in the folder is the user's, and stays.
        """
        with files.lock(self.folder / ".lock", wait=True):
            previous = self.stored("index.html").decode(errors="replace")
            for name in set(LINKED_FILE.findall(previous)) - self.files.keys():
                (self.folder / name).unlink(missing_ok=True)
            for name, content in self.files.items():
                files.write_bytes(self.folder / name, content)
            files.write_bytes(self.folder / "index.html", "\n".join(self.parts).encode(errors="replace"))
