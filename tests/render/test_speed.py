"""The sample's step takes 800 ms, on 4,000 tokens in 8 samples. Its 28.4T FLOPs take 400 ms at the peak."""

from dataclasses import replace

import pytest

from analyzer.estimates import FORMATS
from analyzer.render.estimate_view import EstimateView, Work
from analyzer.render.speed import asked_paragraphs, duration, speed_sentences
from tests.render.estimate_samples import CARD, fitting, timed


def asked(estimate=None, **view):
    return " ".join(map(" ".join, asked_paragraphs(estimate or timed(), EstimateView(**view))))


@pytest.mark.parametrize(
    ("ms", "text"), [(0.9996, "1.00 ms"), (999.4, "999 ms"), (999.6, "1.00 s"), (123_456, "123 s"), (0.005, "5.00 us")]
)
def test_a_duration_has_three_digits(ms, text):
    assert duration(ms) == text


@pytest.mark.parametrize("extension", [".md", ".tex", ".csv", ".html"])
def test_every_rendering_says_what_the_time_is_worth(extension):
    doubtful = timed(extrapolated=("the batch is 1", "nobody measured it"), untimed=("mylib::scan",))
    view = EstimateView(work=Work(36_000, "samples"), measured_ms=1000)
    text = FORMATS[extension](replace(doubtful, gpu=replace(CARD, memory="4GiB")), view)
    phrases = [
        "Predicted time: at least 800 ms a step (range 700 to 1,000 ms), or at most 5,000 tokens/s",
        "The run does not fit, so this is the time that it would take",
        "bytes: mylib::scan.",
        "Extrapolated, not checked against measurements: the batch is 1; nobody measured it.",
        "compiled with torch.compile",
        "Predicted for 36K samples, if the run fitted: at least 1.00 GPU-hours",
        "From the measured time: MFU 40.0",
    ]
    assert [phrase for phrase in phrases if text.count(phrase) != 1] == []
    assert "were checked" not in text and "were checked against measurements" in FORMATS[extension](timed())


def test_only_what_applies_is_said():
    inference = replace(timed(tokens=None, hardware_flops=timed().time.model_flops), training=None)
    assert speed_sentences(inference)[:3] == [
        "Predicted time: 800 ms a call (range 700 to 1,000 ms), or 10.0 samples/s.",
        "A call is taken to be 8 samples.",
        "Predicted MFU: 50.0% of the peak of 71 TFLOP/s in bfloat16.",
    ]
    assert "MFU" not in timed(model_flops=0, hardware_flops=0).table()
    assert "no kernel runs" in timed(entries=()).table()
    assert speed_sentences(fitting()) == [] and asked(fitting(), measured_ms=1) == asked() == ""


def test_a_job_and_its_cost():
    # 9M steps, which at a second each are 2,500 hours.
    text = asked(work=Work(36 * 10**9, "tokens"), price=2.5, measured_ms=1000)
    assert "Predicted for 36B tokens: 2,000 GPU-hours (range 1,750 to 2,500)." in text
    assert "Predicted cost at 2.50 a GPU-hour: 5,000 (range 4,380 to 6,250)." in text
    assert "At the measured rate, 36B tokens take 2,500 GPU-hours, which cost 6,250." in text
    assert "1.25 times the predicted time" in text and "MFU 40.0% and HFU 48.0%" in text


@pytest.mark.parametrize(("ms", "impossible", "over"), [(500, False, False), (450, False, True), (380, True, False)])
def test_a_measured_time_beyond_the_peak_is_pointed_out(ms, impossible, over):
    """At the peak, the FLOPs that are counted take 480 ms, and the 690 * 40G that really run take 389."""
    text = asked(measured_ms=ms)
    assert ("impossible" in text, "over the peak, but possible" in text) == (impossible, over)


@pytest.mark.parametrize(
    ("tokens", "length"),
    [(18 * 10**6, "1.00 hours (range 0.875 to 1.25)"), (864 * 10**6, "2.00 days (range 1.75 to 2.50)")],
)
def test_the_length_of_a_job_on_many_gpus_has_a_range(tokens, length):
    assert f"On 4 GPUs they take {length}." in asked(timed(gpus=4), work=Work(tokens, "tokens"))
