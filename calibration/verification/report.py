"""The acceptance report: one HTML file that works offline and prints on A4."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from importlib.metadata import version
from pathlib import Path

import jinja2
import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import LogLocator, NullFormatter, PercentFormatter, ScalarFormatter

from calibration import plots
from calibration.error_rates import GroundTruth
from calibration.stats.detection import TARGET_PROBABILITY, DetectionCurve
from calibration.verification.result import Verification
from edge_runtime.common.files import write_atomically
from edge_runtime.common.images import encode_image
from edge_runtime.errors import UserError
from edge_runtime.inspection.heatmap import Inspection, overlay
from edge_runtime.inspection.verdicts import Observation
from edge_runtime.model.model_file import Metadata

TITLE_ELEMENT = b"<title>Acceptance report</title>"
OVERLAY_SIDE = 400


@dataclass(frozen=True)
class ReportContent:
    result: Verification
    metadata: Metadata
    truth: GroundTruth
    observations: Sequence[Observation]
    detection_curve: DetectionCurve | None
    overlays: Mapping[str, str]
    """Data URIs by image path."""


def check_report_path(path: Path) -> None:
    """Refuse, before any inspection, a path that is unsuitable or holds another file."""
    if path.suffix.lower() == ".pdf" or path.is_dir():
        raise UserError(f"--report ({path}) must name an HTML file. A browser prints it as a PDF.")
    if path.is_file() and (content := path.read_bytes()) and TITLE_ELEMENT not in content:
        raise UserError(f"--report ({path}) exists and is no acceptance report. Give another name.")
    path.parent.mkdir(parents=True, exist_ok=True)


def encode_overlay(inspection: Inspection) -> str:
    content = encode_image(overlay(inspection, OVERLAY_SIDE), ".jpg")
    return plots.encode_data_uri(content, "image/jpeg")


def create_environment(package: str) -> jinja2.Environment:
    """Return the template environment for the reports in `package`."""
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader(package, "."),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.filters["percent"] = lambda fraction, digits=0: f"{fraction:.{digits}%}"
    return environment


def write_report(path: Path, content: ReportContent) -> None:
    page = (
        create_environment(__package__)
        .get_template("report.html")
        .render(
            result=content.result,
            overlays=content.overlays,
            chart=_plot_charts(content),
            version=version("edge-inspect"),
        )
    )
    write_atomically(path, page.encode())


def _plot_charts(content: ReportContent) -> str | None:
    truth, figure = content.truth, Figure(figsize=(9, 3.2), layout="constrained")
    if truth.is_good.any() and truth.is_defective.any():
        axes = figure.add_subplot(1, 2, 1)
        plots.draw_trade_off(axes, content.observations, truth, content.metadata)
    if content.detection_curve:
        _draw_detection_curve(
            figure.add_subplot(1, 2, len(figure.axes) + 1), content.detection_curve
        )
    return plots.encode_data_uri(plots.encode_figure(figure)) if figure.axes else None


def _draw_detection_curve(axes: Axes, curve: DetectionCurve) -> None:
    title = "Detection by defect size; each tick is a part"
    plots.style_axes(axes, title, "Length of the longest defect, pixels", "Detected")
    sizes = np.geomspace(curve.sizes.min(), curve.sizes.max(), 100)
    axes.plot(sizes, curve.predict_probability(sizes), color=plots.LINE_COLOR)
    axes.plot(curve.sizes, curve.is_detected, "|", color=plots.TEXT_COLOR)
    axes.axhline(TARGET_PROBABILITY, color=plots.TEXT_COLOR, lw=0.7, ls="--")
    if size := curve.min_detected_size:
        label = f"90% from {size:.0f} px"
        axes.plot(size, TARGET_PROBABILITY, "o", color=plots.MARKER_COLOR, label=label)
        axes.legend(fontsize=9, loc="center right")
    axes.set(xscale="log", ylim=(-0.05, 1.05))
    axes.xaxis.set_major_locator(LogLocator(subs=(1, 2, 5)))
    axes.xaxis.set_major_formatter(ScalarFormatter())
    axes.xaxis.set_minor_formatter(NullFormatter())
    axes.yaxis.set_major_formatter(PercentFormatter(1))
