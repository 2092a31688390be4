import shutil
import subprocess

import pytest

from analyzer.render.latex import latex_text
from tests.render.estimate_samples import awkward_estimate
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


@pytest.mark.skipif(not shutil.which("pdflatex"), reason="pdflatex is not on PATH")
@pytest.mark.parametrize("packages", ["booktabs", "booktabs,graphicx"])
def test_it_compiles_in_the_text_and_in_a_float(tmp_path, packages):
    awkward().save(tmp_path / "awkward.tex")
    awkward_estimate().save(tmp_path / "estimate.tex")
    stack(train=True).save(tmp_path / "training.tex")
    report_of(module(""), *(module(f"{n}", macs=n) for n in range(130))).save(tmp_path / "long.tex")
    (tmp_path / "paper.tex").write_text(
        rf"\documentclass{{article}}\usepackage{{{packages}}}\begin{{document}}\input{{awkward}}"
        r"\begin{table}\centering\caption{Cost}\input{training}\end{table}\input{long}\input{estimate}\end{document}"
    )
    command = ["pdflatex", "-interaction=nonstopmode", "-halt-on-error", "-no-shell-escape", "paper.tex"]
    done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, errors="replace", timeout=120)
    assert done.returncode == 0, done.stdout
    assert "Overfull \\vbox" not in done.stdout
    assert "graphicx" not in packages or "Overfull" not in done.stdout
