"""The reliability plot, and the trade-off between escapes and false rejects."""

import base64
import io
from collections.abc import Sequence

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import PercentFormatter

from calibration.error_rates import GroundTruth, count_errors
from calibration.model_calibration import Calibrated
from calibration.observations import compute_pass_scores, decide_verdicts, stack_probabilities
from calibration.stats.temperature import compute_reliability
from calibration.thresholds import max_by_part
from edge_runtime.inspection.verdicts import Observation
from edge_runtime.model.model_file import Metadata

PLOT_FILE = "calibration.png"
TEXT_COLOR, LINE_COLOR, MARKER_COLOR = "#44505c", "#0b62a4", "#e26810"


def encode_figure(figure: Figure) -> bytes:
    content = io.BytesIO()
    figure.savefig(content, format="png", dpi=150, metadata={"Software": None})
    return content.getvalue()


def encode_data_uri(content: bytes, media_type: str = "image/png") -> str:
    return f"data:{media_type};base64,{base64.b64encode(content).decode()}"


def style_axes(axes: Axes, title: str, x_label: str, y_label: str = "") -> Axes:
    axes.set(xlabel=x_label, ylabel=y_label)
    axes.set_title(title, fontsize=10, color=TEXT_COLOR, loc="left")
    axes.spines[["top", "right"]].set_visible(False)
    return axes


def plot_calibration(result: Calibrated) -> bytes:
    figure, metadata = Figure(figsize=(10, 3.6), layout="constrained"), result.model.metadata
    probabilities = stack_probabilities(result.observations, metadata)
    is_label = np.array(result.sample.labels)[:, None] == np.array(metadata.names)
    mask = probabilities.any(1) & is_label.any(1)
    confidence, accuracy, counts = compute_reliability(
        probabilities[mask], is_label[mask].argmax(1)
    )
    title = "Reliability; larger dots hold more images"
    axes = style_axes(figure.add_subplot(1, 2, 1), title, "Confidence", "Accuracy")
    axes.plot([0, 1], [0, 1], color=TEXT_COLOR, lw=1, ls="--")
    sizes = 12 + 200 * counts / counts.sum()
    axes.scatter(confidence, accuracy, sizes, color=LINE_COLOR, clip_on=False)
    for axis in (axes.xaxis, axes.yaxis):
        axis.set_major_formatter(PercentFormatter(1))
    if result.record.escape and result.record.held_back:
        draw_trade_off(figure.add_subplot(1, 2, 2), result.observations, result.truth, metadata)
    return encode_figure(figure)


def draw_trade_off(
    axes: Axes, observations: Sequence[Observation], truth: GroundTruth, metadata: Metadata
) -> None:
    """Draw both rates for every `pass_at`. The sample needs good and defective parts."""
    scores = compute_pass_scores(observations, metadata)
    defective = np.sort(max_by_part(scores[truth.is_defective], truth.parts[truth.is_defective]))
    good = np.sort(-max_by_part(-scores[truth.is_good], truth.parts[truth.is_good]))
    candidates = np.unique(np.r_[0, defective, good])
    escape_rates = 1 - defective.searchsorted(candidates, "right") / len(defective)
    false_reject_rates = good.searchsorted(candidates, "right") / len(good)
    style_axes(axes, "Trade-off over all pass thresholds", "Escapes", "False rejects")
    axes.plot(
        escape_rates, false_reject_rates, color=LINE_COLOR, drawstyle="steps-pre", clip_on=False
    )
    counts = count_errors(decide_verdicts(observations, metadata)[0].tolist(), truth)
    point = counts.escapes / counts.defective_parts, counts.false_reject_count / counts.good_parts
    label = f"Operating point: pass_at {metadata.thresholds.pass_at:.6g}"
    axes.plot(*point, "o", color=MARKER_COLOR, label=label, clip_on=False, zorder=5)
    axes.legend(fontsize=9, loc="upper right")
    # The scale is linear up to 1% and logarithmic above, as the useful rates are the small ones.
    for axis, set_scale in ((axes.xaxis, axes.set_xscale), (axes.yaxis, axes.set_yscale)):
        set_scale("symlog", linthresh=0.01, linscale=0.4)
        axis.set_ticks([0, 0.01, 0.02, 0.05, 0.1, 0.2, 0.5, 1])
        axis.set_major_formatter(PercentFormatter(1, decimals=0))
    axes.set(xlim=(-0.001, 1), ylim=(-0.001, 1))
