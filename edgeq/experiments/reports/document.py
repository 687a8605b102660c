"""The report's content model. The HTML page and the Markdown are two renderings of it."""

import re
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any

from edgeq.experiments.reports.analysis import Analysis

_MAX_EXPANDED_ROWS = 10


@dataclass(frozen=True)
class Heading:
    """A subheading within a section."""

    text: str


class Table:
    """A table of text. It is false, and left out of its section, if it has no rows.

    Args:
        rows: The cells of each row by column name. A dash fills gaps; an empty column is left out.
        caption: The text below it.
        collapsible: Whether the page collapses it to its caption if it is long.
    """

    def __init__(
        self, rows: Iterable[Mapping[str, str]], caption: str = "", *, collapsible: bool = False
    ) -> None:
        rows = list(rows)
        columns = dict.fromkeys(column for row in rows for column in row)
        self.columns = [name for name in columns if any(row.get(name, "-") != "-" for row in rows)]
        self.rows = [[row.get(column, "-") for column in self.columns] for row in rows]
        self.caption = caption
        self.is_collapsed = collapsible and len(rows) > _MAX_EXPANDED_ROWS

    def __bool__(self) -> bool:
        return bool(self.rows)


@dataclass(frozen=True)
class Figure:
    """A rendered plot."""

    title: str
    caption: str
    svg: bytes = field(repr=False)

    @property
    def has_image(self) -> bool:
        """Whether it shows a frame, whose colors a dark theme must not invert."""
        return b"<image" in self.svg

    @property
    def file_stem(self) -> str:
        """The title, reduced to characters that are safe in a file name."""
        return re.sub(r"[^a-z0-9.]+", "-", self.title.lower()).strip("-.")[:100]


# A paragraph, a heading, a table, or a row of figures in which None is one that has no data.
Block = str | Heading | Table | list[Figure | None]


@dataclass(frozen=True)
class Section:
    """The definition of a titled part of the report.

    Attributes:
        title: Its heading.
        introduction: Its first paragraph, which may be empty.
        generate_blocks: Yields its content. Empty blocks are left out, and so is an empty section.
        is_about_papers: Whether it covers only the papers' studies, unless `--claims` is given.
    """

    title: str
    introduction: str
    generate_blocks: Callable[[Analysis], Iterable[Block]]
    is_about_papers: bool = False

    def build(self, analysis: Analysis) -> dict[str, Any]:
        """Return its `title` and its nonempty `blocks`, which begin with the introduction."""
        blocks = self.generate_blocks(analysis)
        blocks = ([*filter(None, block)] if isinstance(block, list) else block for block in blocks)
        content = [*filter(None, blocks)]
        return {
            "title": self.title,
            "blocks": content and [*filter(None, [self.introduction]), *content],
        }
