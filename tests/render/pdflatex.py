"""Compile a small paper around the LaTeX files that a test has written."""

import shutil
import subprocess

import pytest

needs_pdflatex = pytest.mark.skipif(not shutil.which("pdflatex"), reason="pdflatex is not on PATH")


def compile_paper(folder, packages, body):
    (folder / "paper.tex").write_text(
        rf"\documentclass{{article}}\usepackage{{{packages}}}\begin{{document}}{body}\end{{document}}"
    )
    command = ["pdflatex", "-interaction=nonstopmode", "-halt-on-error", "-no-shell-escape", "paper.tex"]
    return subprocess.run(command, cwd=folder, capture_output=True, text=True, errors="replace", timeout=120)
