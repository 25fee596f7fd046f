"""`edge-calibrate thresholds`, and the options that `trainer fit` shares with it."""

from pathlib import Path
from typing import Annotated

from typer import Argument, Option, echo

from edge_runtime.cli import command_context
from edge_runtime.cli.options import BackendOption


def parse_fraction(text: str) -> float:
    return float(text.removesuffix("%")) / (100 if text.endswith("%") else 1)


ModelPath = Annotated[Path, Argument(help="A model directory, or one ONNX file from it.")]
MaxEscape = Annotated[
    float | None,
    Option(
        parser=parse_fraction, metavar="FRACTION", help="Defective parts that may pass: 0.01 or 1%."
    ),
]
ReviewBudget = Annotated[
    float | None,
    Option(parser=parse_fraction, metavar="FRACTION", help="Parts that may go to review."),
]
Verified = Annotated[
    bool, Option("--verified", help="Every label has been checked, so a bound may be claimed.")
]
CameraFilePath = Annotated[
    Path | None, Option("--camera-file", help="The station's camera file, for raw images.")
]
RulesPath = Annotated[Path | None, Option("--rules", help="The station's defect rules.")]


def fit_thresholds(
    model: ModelPath,
    data: Annotated[Path, Argument(help="Labelled images that the model has not seen.")],
    max_escape: MaxEscape = None,
    review_budget: ReviewBudget = None,
    verified: Verified = False,
    camera_file: CameraFilePath = None,
    rules: RulesPath = None,
    backend: BackendOption = "cpu",
) -> None:
    """Fit the temperature, novelty limit and thresholds again, and rewrite the model."""
    with command_context(extra="cpu"):
        from calibration.recalibration import recalibrate
        from calibration.request import Request

        request = Request(max_escape, review_budget, verified)
        results = recalibrate(model, data, request, backend, camera_file=camera_file, rules=rules)
        for index, result in enumerate(results):
            thresholds = result.model.metadata.thresholds
            values = f"pass_at {thresholds.pass_at:.6g}, reject_at {thresholds.reject_at:.4g}"
            values += f", novelty_limit {thresholds.novelty_limit:.4g}"
            lines = result.record.format_lines() if index else result.format_figures()
            echo("\n  ".join([f"Rewrote {result.model.path}: {values}.", *lines]))
        echo("\n  ".join(results[0].format_conclusion()))
