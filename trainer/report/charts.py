"""Thumbnails and charts as data URIs, so that the report is one file."""

from collections.abc import Sequence

import cv2
from matplotlib.figure import Figure
from matplotlib.ticker import PercentFormatter

from calibration.plots import LINE_COLOR, TEXT_COLOR, encode_data_uri, encode_figure, style_axes
from edge_runtime.common.images import Image, encode_image
from trainer.training.checkpoint import HistoryEntry


def encode_thumbnail(tile: Image) -> str:
    content = encode_image(tile[..., ::-1], ".jpg", cv2.IMWRITE_JPEG_QUALITY, 85)
    return encode_data_uri(content, "image/jpeg")


def plot_learning_curves(entries: Sequence[HistoryEntry], label_accuracy: float) -> str:
    figure = Figure(figsize=(10, 2.8), layout="constrained")
    series: dict[str, Sequence[float | None]] = {
        "Training loss": [entry.loss for entry in entries],
        "Held-out loss, allowing for wrong labels": [entry.held_out_loss for entry in entries],
        "Agreement with held-out labels": [entry.held_out_agreement for entry in entries],
    }
    series = {title: values for title, values in series.items() if values[0] is not None}
    last_steps = {entry.stage: entry.step for entry in entries}
    for index, (title, optional_values) in enumerate(series.items(), 1):
        axes = figure.add_subplot(1, len(series), index)
        style_axes(axes, title, "Step, and the end of each stage")
        values = [value for value in optional_values if value is not None]
        axes.plot([entry.step for entry in entries], values, "o-", color=LINE_COLOR, ms=4)
        axes.set(xlim=(0, 1.03 * entries[-1].step), ylim=(0, 1.2 * max(*values, 1e-6)))
        transform = axes.get_xaxis_transform()
        for stage, step in last_steps.items():
            axes.axvline(step, color="#c9d0d6", lw=1, zorder=0)
            axes.text(
                step, 0.99, f"{stage + 1} ", transform=transform, ha="right", va="top", size=7
            )
    if len(series) > 1:
        label = "expected of a perfect model"
        axes.axhline(label_accuracy, color=TEXT_COLOR, lw=1, ls="--", label=label)
        axes.legend(loc="lower right", fontsize=8, frameon=False)
        axes.set(ylim=(0, 1.12), yticks=[0, 0.25, 0.5, 0.75, 1])
        axes.yaxis.set_major_formatter(PercentFormatter(1))
    return encode_data_uri(encode_figure(figure))
