"""On meta weights, a result that is only looked at gets placeholder values."""

import math

import pytest
import torch

from analyzer import AnalysisError, analyze
from analyzer.trace.standins import assumptions
from tests.nets import Net, dense

X = torch.ones(4, 6)
LOOKS = {
    "item": lambda y: math.exp(y.mean().item()),
    "logarithm": lambda y: math.log(float(y.mean())),
    "format": lambda y: f"{y.mean():.3f}",
    "list": lambda y: sorted(y.cpu().flatten().tolist()),
    "label": lambda y: "abcde"[y[0].argmax().item()],
    "picture": lambda y: (y.detach().clamp(0, 1).cpu().numpy() * 255).round(),
    "row by row": lambda y: [(row / 2).tolist() for row in y],
}


def model_that(look):
    return Net(lambda m, x: look(m, m.layer(x)), layer=dense(6, 5), head=dense(5, 3)).to("meta")


@pytest.mark.parametrize("look", LOOKS)
def test_a_result_may_be_looked_at(look):
    report = analyze(model_that(lambda m, y: LOOKS[look](y)), X)
    assert report.macs == 4 * 6 * 5
    assert "got placeholder values for" in report.notes[0] and "test_placeholders.py" in report.notes[0]


def test_a_loss_may_be_printed_before_the_backward_pass():
    report = analyze(model_that(lambda m, y: (print(y.sum().item()), y.sum())[1]), X, backward=True)
    assert report.by_phase() == {"forward": 4 * 6 * 5, "backward": 4 * 6 * 5}


def until_small(m, y):
    while y.sum().item() > 0:
        y = y / 2


# A product of y alone names no module, so only another placeholder can show it.
DECISIONS = {
    "work follows": lambda m, y: (y.sum().item(), m.head(y)),
    "yes or no": lambda m, y: y.max() > 0 and m.head(y),
    "high": lambda m, y: y.max().item() > 100 and y @ y.T,
    "low": lambda m, y: y.max().item() < 0 and y @ y.T,
    "array": lambda m, y: (y.numpy() > 5).any() and y @ y.T,
    "list": lambda m, y: [row @ row for row, scores in zip(y, y.tolist()) if scores[0] > 2],
    "count": lambda m, y: [y @ y.T for _ in range(int((y > 0).sum()))],
    "no product": lambda m, y: y.max().item() > 100 and y.exp(),
    "one class": lambda m, y: y[0].argmax().item() == 3 and m.head(y),
    "error": lambda m, y: 1 / y[0].argmax().item(),
    "endless": until_small,
}


@pytest.mark.parametrize("decision", DECISIONS)
def test_a_result_that_may_decide_work_is_refused(decision, monkeypatch):
    monkeypatch.setattr(assumptions, "_MOST_PLACEHOLDERS", 10)
    with pytest.raises(AnalysisError, match=r"needs values for .* at .*test_placeholders.py:\d+"):
        analyze(model_that(DECISIONS[decision]), X)


def test_work_may_follow_a_picture_that_diffusers_makes():
    processor = pytest.importorskip("diffusers.image_processor", exc_type=ImportError).VaeImageProcessor()

    def check_the_picture(m, y):
        [picture] = processor.postprocess(y.expand(1, 3, 4, 5))
        return m.head(torch.ones(picture.height, picture.width))

    report = analyze(model_that(check_the_picture), X)
    assert report.macs == 4 * 6 * 5 + 4 * 5 * 3
    assert ["taken to be black" in note for note in report.notes] == [True]
    real = model_that(check_the_picture).to_empty(device="cpu")
    assert analyze(lambda: real(X)).notes == report.notes
