"""What every rendering says of a predicted time: the figure, what follows from it, and how far to trust it."""

from __future__ import annotations

from analyzer.predict.records import Prediction
from analyzer.predict.times import Time
from analyzer.render.estimate_view import EstimateView, Span
from analyzer.render.profile_table import figure, rate
from analyzer.render.units import format_count

_HOURS_PER_DAY = 24


def rough(value: float) -> str:
    """Three significant digits, since a prediction has no more.

    >>> rough(19_274.6), rough(4.7)
    ('19,300', '4.70')
    """
    return figure(float(f"{value:.3g}"))


def duration(*times_ms: float) -> str:
    """One time, or the two ends of a range, in the unit that suits the first.

    >>> duration(0.0421), duration(850), duration(1200, 1530)
    ('42.1 us', '850 ms', '1.20 to 1.53 s')
    """
    first = float(f"{times_ms[0]:.3g}")
    unit, size = ("s", 1e3) if first >= 1e3 else ("us", 1e-3) if 0 < first < 1 else ("ms", 1.0)
    return f"{' to '.join(rough(ms / size) for ms in times_ms)} {unit}"


def percent(share: float) -> str:
    return "<0.1%" if 0 < share < 0.001 else f"{share:,.1%}"


def span_range(span: Span) -> str:
    return f"{rough(span.low)} to {rough(span.high)}"


def price_text(price: float) -> str:
    """As it was given, with at least the cents."""
    return f"{price:,.2f}" if round(price, 2) == price else f"{price:,g}"


def work_text(amount: int, unit: str) -> str:
    return f"{format_count(amount, units='KMBT')} {unit}"


def period(prediction: Prediction) -> str:
    """What the time is of."""
    if prediction.report.generation is not None:
        return "a request" if prediction.report.generation.sequences == 1 else "a batch"
    return "a call" if prediction.training is None else "a step"


def peak_text(time: Time) -> str:
    return f"{rate(time.peak_flops, 'FLOP/s')} in {time.peak_dtype}"


def throughput(time: Time, ms: float) -> list[tuple[str, float]]:
    """Tokens and samples a second, where the inputs show them."""
    is_generation = time.first_token_ms is not None
    amounts = (("tokens", time.tokens), ("samples", None if is_generation else time.samples))
    return [(unit, amount / ms * 1e3) for unit, amount in amounts if amount and ms]


def speed_sentences(prediction: Prediction) -> list[str]:
    """The time first, and then all else that is said of it. Empty where there is no time."""
    if (time := prediction.time) is None:
        return []
    return [
        _time_sentence(prediction, time),
        *(_generation_sentences(prediction, time) or _batch_sentences(prediction, time)),
        *_waiting_sentences(prediction, time),
        *_qualifications(prediction, time),
        *_utilization_sentences(prediction, time),
        basis_sentence(time),
    ]


def asked_paragraphs(prediction: Prediction, view: EstimateView) -> list[list[str]]:
    """A paragraph on the whole job, and one on the measured time, each if it was asked for."""
    if (time := prediction.time) is None:
        return []
    return list(filter(None, [_job_sentences(prediction, time, view), _measured_sentences(prediction, time, view)]))


def _time_sentence(prediction: Prediction, time: Time) -> str:
    if not time.ms:
        return "Predicted time: none, since no kernel runs."
    least = "at least " if time.untimed else ""
    figures = f"{least}{duration(time.ms)} {period(prediction)} (range {duration(*time.ms_range)})"
    return f"Predicted time: {figures}{_rates(time, time.ms, 'at most ' if time.untimed else '')}."


def _rates(time: Time, ms: float, qualifier: str = "") -> str:
    rates = " and ".join(f"{rough(amount)} {unit}/s" for unit, amount in throughput(time, ms))
    return rates and f", or {qualifier}{rates}{'' if time.first_token_ms is None else ' overall'}"


def _generation_sentences(prediction: Prediction, time: Time) -> list[str]:
    generation, per_token = prediction.report.generation, prediction.ms_per_token
    if generation is None or not time.first_token_ms:
        return []
    sentences = [f"Predicted time to the first token (prefill): {duration(time.first_token_ms)}."]
    if per_token:
        speed = f"{rough(1e3 / per_token)} tokens/s"
        if (at_once := generation.sequences * (generation.new_tokens - 1) / time.decoding_steps) >= 1.5:
            speed += f" in each sequence and {rough(1e3 * at_once / per_token)} in all"
        sentences.append(f"Predicted decoding: {duration(per_token)} a token, or {speed}.")
    return sentences


def _batch_sentences(prediction: Prediction, time: Time) -> list[str]:
    """The batch is read from the inputs' shapes, so the reader must be able to check it."""
    if not time.samples or not time.ms:
        return []
    tokens = f", with {time.tokens:,} token{'s' * (time.tokens != 1)} in all" if time.tokens else ""
    return [
        f"{period(prediction).capitalize()} is taken to be {time.samples:,} sample{'s' * (time.samples != 1)}{tokens}."
    ]


def _waiting_sentences(prediction: Prediction, time: Time) -> list[str]:
    """On many GPUs, the time in which one has nothing to do."""
    phases, parallel = prediction.by_phase(), prediction.parallel
    has_stages = parallel is not None and parallel.pipeline > 1
    waits = {"communication": "communication that nothing overlaps"} if parallel or "communication" in phases else {}
    waits |= {"bubble": "the pipeline's bubble"} if has_stages and prediction.training else {}
    times = {what: phases.get(phase, 0.0) for phase, what in waits.items() if time.ms}
    shares = [f"{duration(ms)} ({percent(ms / time.ms)}) is {what}" for what, ms in times.items()]
    sentences = [f"Of that time, {', and '.join(shares)}."] if shares else []
    in_turn = "The stages run in turn, so all but one are idle at any time. Calls that overlap would raise the rate."
    return [*sentences, in_turn] if has_stages and not prediction.training else sentences


def job_proviso(prediction: Prediction) -> str:
    if prediction.parallel is None:
        return "That is at one GPU's rate, without communication, data loading or restarts."
    return "That is without data loading or restarts."


def _qualifications(prediction: Prediction, time: Time) -> list[str]:
    misfit = f"The run does not fit, so this is the time that it would take if {prediction.gpu.name} had the memory."
    return [*([] if prediction.fits else [misfit]), *([untimed_sentence(time.untimed)] if time.untimed else [])]


def untimed_sentence(operators: tuple[str, ...]) -> str:
    return (
        "The time and its range are lower bounds, since unknown operators are charged only for their operands' bytes: "
        f"{', '.join(operators)}."
    )


def _utilization_sentences(prediction: Prediction, time: Time) -> list[str]:
    if not prediction.mfu or not prediction.hfu:
        return []
    repeated = f"; HFU, with the recomputation, {percent(prediction.hfu)}" if prediction.hfu != prediction.mfu else ""
    sentence = f"Predicted MFU: {percent(prediction.mfu)} of the peak of {peak_text(time)}{repeated}."
    return [sentence, *dense_attention(prediction)]


def dense_attention(prediction: Prediction) -> list[str]:
    has_attention = any(entry.category == "attention" for entry in prediction.report.entries)
    return ["MFU counts attention as dense, as papers do."] if has_attention else []


def basis_sentence(time: Time) -> str:
    if time.extrapolated:
        return f"Extrapolated, not checked against measurements: {'; '.join(time.extrapolated)}."
    return "Predictions for this GPU and this kind of workload were checked against measurements."


def _job_sentences(prediction: Prediction, time: Time, view: EstimateView) -> list[str]:
    hours, cost = view.gpu_hours(time), view.cost(time)
    if view.work is None or hours is None:
        return []
    least, proviso = "at least " if time.untimed else "", "" if prediction.fits else ", if the run fitted"
    work = work_text(*view.work)
    sentences = [f"Predicted for {work}{proviso}: {least}{rough(hours.value)} GPU-hours (range {span_range(hours)})."]
    if cost is not None and view.price is not None:
        figures = f"{least}{rough(cost.value)} (range {span_range(cost)})"
        sentences.append(f"Predicted cost at {price_text(view.price)} a GPU-hour: {figures}.")
    if time.gpus > 1:
        unit, size = ("hours", 1) if hours.value / time.gpus < _HOURS_PER_DAY else ("days", _HOURS_PER_DAY)
        length = hours.times(1 / (time.gpus * size))
        figures = f"{least}{rough(length.value)} {unit} (range {span_range(length)})"
        sentences.insert(1, f"On {time.gpus:,} GPUs they take {figures}.")
    return [*sentences, job_proviso(prediction)]


def _measured_sentences(prediction: Prediction, time: Time, view: EstimateView) -> list[str]:
    ms, shares = view.measured_ms, view.measured_utilization(time)
    if ms is None or shares is None:
        return []
    mfu, hfu = shares
    ratio = f" That is {figure(ms / time.ms)} times the predicted time." if time.ms else ""
    sentences = [
        f"Measured time, as given: {duration(ms)} {period(prediction)}{_rates(time, ms)}.{ratio}",
        f"From the measured time: MFU {percent(mfu)} and HFU {percent(hfu)} of the peak of {peak_text(time)}.",
    ]
    if view.work is not None and (factor := view.hours_per_ms(time)):
        cost = "" if view.price is None else f", which cost {rough(factor * ms * view.price)}"
        sentences.append(f"At the measured rate, {work_text(*view.work)} take {rough(factor * ms)} GPU-hours{cost}.")
    return [*sentences, *_doubts(time, ms, hfu)]


def _doubts(time: Time, measured_ms: float, hfu: float) -> list[str]:
    least_ms = sum(entry.flops for entry in time.entries) / time.peak_flops * 1e3
    if measured_ms < least_ms:
        return [
            f"The measured time is impossible for this run: at the peak, its products alone take {duration(least_ms)}. "
            "Check the batch, the dtype and TF32, and that the clock was read after torch.cuda.synchronize()."
        ]
    if hfu > 1:
        return [
            "That is over the peak, but possible: the count has work that the kernels skip, as under a causal mask."
        ]
    return []
