"""A result's page as the output of a notebook's cell."""

from __future__ import annotations

import html

from analyzer.render.table_text import preformatted

_HEIGHT = 720  # pixels: the table of modules fits, with its heading and search box
_FRAME_STYLE = f"width: 100%; height: {_HEIGHT}px; box-sizing: border-box; border: 1px solid #8884; resize: vertical"


def framed(page: str, table: str) -> str:
    """The page in a frame, which keeps its ids, styles and scripts apart from the notebook's and from other pages'.

    An untrusted notebook or a static viewer removes frames. The rule that hides ``table`` then matches nothing, so the
    table shows in the page's place.
    """
    return (
        "<div><style>iframe.flop-analyzer + pre { display: none; }</style>"
        f'<iframe class="flop-analyzer" title="flop-analyzer" sandbox="allow-scripts" style="{_FRAME_STYLE}" '
        f'srcdoc="{html.escape(page)}"></iframe>{preformatted(table)}</div>'
    )
