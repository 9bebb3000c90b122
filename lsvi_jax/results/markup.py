"""Tables as LaTeX or Markdown, in which a user's names stay text."""

import re
import unicodedata
import warnings
from collections.abc import Sequence

from pylatexenc.latexencode import unicode_to_latex

Rows = Sequence[Sequence[str]]
# What pdfLaTeX prints with no package. The tests compile each of these.
_PRINTABLE = re.compile(
    "(?![«»ÐÞðþĄąĐđĘęĮįŉŊŋŲų¸])[ -~¡-žΑ-ΡΣ-Ωα-ωϑϕϖϱϵ–—‘’“”†‡•…′⁰⁴-⁹⁺⁻₀-₉€ℓ™←-↕⇐-⇔∀∂∃∆∇∈∉∏∑−∗∘√∝∞"
    "∥∧∨∩∪∼≃≈≠≡≤≥≪≫⊂⊃⊆⊇⊕⊗⊤⊥⋅⋆]"
)
_ACCENTS = {"\u0302": "hat", "\u0303": "tilde", "\u0304": "bar", "\u0307": "dot", "\u030c": "check"}


def _latex_letter(match: re.Match[str]) -> str:
    if match["accent"]:
        return rf"\ensuremath{{\{_ACCENTS[match['accent']]}{{{unicode_to_latex(match[1])}}}}}"
    if not _PRINTABLE.match(match[0]):
        warnings.warn(
            f"pdfLaTeX may not print {match[0]!r} in {match.string!r} without a package for it. "
            "Give that name LaTeX of your own with labels=",
            stacklevel=2,
        )
    return unicode_to_latex(match[0], unknown_char_warning=False)


def latex_text(text: str) -> str:
    """Return LaTeX that prints `text`, with a warning where it may not."""
    text = unicodedata.normalize("NFC", " ".join(text.split())).replace("★", "⋆")
    text = re.sub(f"([A-Za-zΑ-ΡΣ-Ωα-ω])(?P<accent>[{''.join(_ACCENTS)}])|.", _latex_letter, text)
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
