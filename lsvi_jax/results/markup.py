"""Tables as LaTeX or Markdown, in which a user's names stay text."""

import re
from collections.abc import Sequence

from pylatexenc.latexencode import unicode_to_latex

Rows = Sequence[Sequence[str]]


def latex_text(text: str) -> str:
    """Return LaTeX that prints `text`."""
    text = unicode_to_latex(" ".join(text.split()), unknown_char_warning=False)
    # Left alone, | prints as a dash, -- and !` join up, and a row's first [ or * belongs to \\.
    text = re.sub(r"(?<=-)(?=-)|(?<=[!?])(?=`)|^(?=[\[*])", "{}", text)
    return text.replace("|", r"\textbar{}")


def markdown_text(text: str) -> str:
    return re.sub(r"[\\`*_\[\]<>|&~$]", r"\\\g<0>", " ".join(text.split()))


def latex_table(rows: Rows, note: str) -> str:
    """Return a booktabs tabular. The first row is its head, and the first column holds names."""
    head, *body = (" & ".join(row) + r" \\" for row in rows)
    begin = r"\begin{tabular}{l" + "c" * (len(rows[0]) - 1) + "}"
    lines = [begin, r"\toprule", head, r"\midrule", *body, r"\bottomrule", r"\end{tabular}"]
    return "\n".join([f"% {' '.join(note.split())}", *lines, ""])


def markdown_table(rows: Rows, note: str) -> str:
    rule = [":--", *[":-:"] * (len(rows[0]) - 1)]
    lines = [f"| {' | '.join(row)} |" for row in (rows[0], rule, *rows[1:])]
    return "\n".join([*lines, "", markdown_text(note), ""])
