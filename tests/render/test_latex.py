import pytest

from analyzer.render.latex import latex_text
from tests.render.estimate_samples import awkward_estimate
from tests.render.pdflatex import compile_paper, needs_pdflatex
from tests.render.samples import awkward, module, report_of, stack


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("q_proj & 5% #1 $", r"q\_proj \& 5\% \#1 \$"),
        ("\\x^~", r"\textbackslash{}x\textasciicircum{}\textasciitilde{}"),
        ("<0.1", r"\textless{}0.1"),
        ("[1em]*", "{[}1em]{*}"),
        ("a---b", "a-{}-{}-b"),
        ("größe", r"gr\"{o}\ss{}e"),
        ("e\u0301", r"\'{e}"),
        ("Δλ Ł", r"$\Delta$$\lambda$ \L{}"),
        ("层", "{[}U+5C42]"),
        ("a\nb", r"a\textbackslash{}nb"),
    ],
)
def test_escapes(text, expected):
    assert latex_text(text) == expected


@needs_pdflatex
@pytest.mark.parametrize("packages", ["booktabs", "booktabs,graphicx"])
def test_it_compiles_in_the_text_and_in_a_float(tmp_path, packages):
    awkward().save(tmp_path / "awkward.tex")
    awkward_estimate().save(tmp_path / "estimate.tex")
    stack(train=True).save(tmp_path / "training.tex")
    report_of(module(""), *(module(f"{n}", macs=n) for n in range(130))).save(tmp_path / "long.tex")
    body = (
        r"\input{awkward}\begin{table}\centering\caption{Cost}\input{training}\end{table}"
        r"\input{long}\input{estimate}"
    )
    done = compile_paper(tmp_path, packages, body)
    assert done.returncode == 0, done.stdout
    assert "Overfull \\vbox" not in done.stdout
    assert "graphicx" not in packages or "Overfull" not in done.stdout
