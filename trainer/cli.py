"""`trainer`: the workstation's commands."""

import logging
import os
from dataclasses import fields
from pathlib import Path
from typing import Annotated, Any, Literal

import msgspec
from typer import Argument, Exit, Option

from calibration.cli.thresholds import CameraFilePath, MaxEscape, ReviewBudget, RulesPath, Verified
from edge_runtime.cli import command_context, create_app, print_json
from edge_runtime.cli.options import BackendOption
from trainer.settings import STUDENT, Device, Evidence, Layers, Method, Settings

log = logging.getLogger(__name__)
app = create_app(no_args_is_help=True, help="Train, check and export inspection models.")

NETWORK, TRAINING = "Network", "Training"

Data = Annotated[
    Path, Argument(help="Class directories, a table of path,label, or an annotated data set.")
]
ModelPath = Annotated[Path, Argument(help="A model directory, or one ONNX file from it.")]
Good = Annotated[str | None, Option(help="The class that passes.", show_default="good or ok")]
Corrections = Annotated[
    list[Path] | None,
    Option(exists=True, dir_okay=False, help="Labels to trust, new images too; repeatable."),
]
Bits = Annotated[
    int | None,
    Option(min=8, max=16, help="Bits in use in 16-bit images.", show_default="from the images"),
]
Seed = Annotated[int, Option(min=0, max=2**32 - 1, help="The same seed gives the same result.")]
Work = Annotated[Path | None, Option(help="Keep the cache here, for later runs to reuse.")]
Backbone = Annotated[
    str, Option(help="Any timm name.", show_default="by family", rich_help_panel=NETWORK)
]
Weights = Annotated[str, Option(help="pretrained, random or a file.", rich_help_panel=NETWORK)]
Auditor = Annotated[
    str,
    Option(
        help="Weights of DINOv2-S, which audits labels: auto, none or a file.",
        rich_help_panel=NETWORK,
    ),
]
CameraFile = Annotated[
    Path | None,
    Option(help="Correct raw images and masks with this camera file, as the station will."),
]
Size = Annotated[
    int | None, Option(min=16, max=2048, help="Force a square input.", rich_help_panel=NETWORK)
]
Tiers = Annotated[
    int, Option(min=1, max=10, help="Tiers, and so stages.", rich_help_panel=TRAINING)
]
Processor = Annotated[
    Device | None, Option(help="The compute device.", show_default="cuda if present")
]


def _build_settings(options: dict[str, Any]) -> Settings:
    """Each option that is a field of `Settings` has that field's name."""
    values = {
        field.name: options[field.name] for field in fields(Settings) if field.name in options
    }
    values["order"] = tuple(filter(None, values.get("order", "").split(",")))
    values["corrections"] = tuple(values["corrections"] or ())
    return Settings(**values)


@app.command("fit")
def fit_model(
    data: Data,
    out: Annotated[Path, Option(help="The model directory.")] = Path("model"),
    good: Good = None,
    ordinal: Annotated[bool, Option("--ordinal", help="The classes are grades.")] = False,
    order: Annotated[str, Option(help="Grades that are not numbers: low,medium,high.")] = "",
    max_escape: MaxEscape = None,
    review_budget: ReviewBudget = None,
    verified: Verified = False,
    corrections: Corrections = None,
    codes_from: Annotated[
        Path | None,
        Option(help="Keep this model's PLC codes and good class.", show_default="--out's codes"),
    ] = None,
    bits: Bits = None,
    camera_file: CameraFile = None,
    seed: Seed = Settings.seed,
    device: Processor = None,
    work: Work = None,
    backbone: Backbone = Settings.backbone,
    weights: Weights = Settings.weights,
    auditor: Auditor = Settings.auditor,
    size: Size = None,
    blocks: Annotated[
        int | None,
        Option(help="Force 3, 5, 8 or all 11 Inception blocks.", rich_help_panel=NETWORK),
    ] = None,
    evidence: Annotated[
        Evidence | None,
        Option(
            help="Force the model family.", show_default="from the data", rich_help_panel=NETWORK
        ),
    ] = None,
    method: Annotated[
        Method, Option(help="How to treat wrong labels.", rich_help_panel=TRAINING)
    ] = Settings.method,
    tiers: Tiers = Settings.tiers,
    layers: Annotated[
        Layers | None,
        Option(help="Layers to train.", show_default="top on a CPU", rich_help_panel=TRAINING),
    ] = None,
    steps: Annotated[
        int | None, Option(min=1, help="Steps of all stages together.", rich_help_panel=TRAINING)
    ] = None,
    batch_size: Annotated[
        int, Option(min=2, max=4096, help="Images in a step.", rich_help_panel=TRAINING)
    ] = Settings.batch_size,
    learning_rate: Annotated[
        float | None, Option(min=1e-8, help="The layers' peak rate.", rich_help_panel=TRAINING)
    ] = None,
    flips: Annotated[
        bool, Option(help="A mirrored image has the same class.", rich_help_panel=TRAINING)
    ] = Settings.flips,
) -> None:
    """Train on labelled images, many of them wrongly, and write a deployable model directory."""
    settings = _build_settings(locals())
    with command_context(extra="train"):
        from trainer.commands import fit as fit_command

        if os.environ.get("LOCAL_RANK", "0") != "0":  # Under torchrun, one process reports.
            logging.getLogger("trainer").setLevel(logging.ERROR)
        try:
            fit_command.fit(data, out, settings)
        except KeyboardInterrupt:
            log.info("Interrupted. The same command resumes from here.")
            raise


@app.command("audit")
def audit_labels(
    data: Data,
    out: Annotated[Path, Option(help="For suspects.csv and report.html.")] = Path("audit"),
    good: Good = None,
    corrections: Corrections = None,
    bits: Bits = None,
    camera_file: CameraFile = None,
    seed: Seed = Settings.seed,
    device: Processor = None,
    work: Work = None,
    backbone: Backbone = Settings.backbone,
    weights: Weights = Settings.weights,
    auditor: Auditor = Settings.auditor,
    size: Size = None,
) -> None:
    """Rank the labels that are probably wrong, without writing a model."""
    settings = _build_settings(locals())
    with command_context(extra="train"):
        from trainer.commands import audit as audit_command

        audit_command.audit(data, out, settings)


@app.command("convert")
def convert_dataset(
    data: Data,
    out: Annotated[Path, Option(help="The directory for labels.csv and the masks.")],
    unannotated: Annotated[
        Literal["good", "skip", "unlabelled"] | None,
        Option(help="How to treat images without an annotation."),
    ] = None,
) -> None:
    """Write a data set in any supported layout as a table with mask images."""
    with command_context(extra="cpu"):
        from trainer.commands import convert as convert_command

        convert_command.convert(data, out, unannotated)


@app.command("evaluate")
def evaluate_model(
    model: ModelPath,
    data: Data,
    against: Annotated[
        Path | None, Option(help="The running model: list the verdicts that would change.")
    ] = None,
    as_json: Annotated[bool, Option("--json", help="Print one JSON object.")] = False,
    backend: BackendOption = "auto",
) -> None:
    """Score a model on labelled images, through the station's code."""
    with command_context(extra="train"):
        from trainer.commands import evaluate as evaluate_command
        from trainer.output import console

        result = evaluate_command.evaluate(model, data, backend, against)
        if as_json:
            print_json(result)
        else:
            console.print_evaluation(result)


@app.command("score")
def score_images(
    model: ModelPath,
    images: Annotated[list[Path], Argument(help="Image files or directories.")],
    jsonl: Annotated[bool, Option("--jsonl", help="Print a JSON line for each.")] = False,
    watch: Annotated[bool, Option("--watch", help="Score a file whenever it is saved.")] = False,
    overlays: Annotated[
        Path | None, Option(file_okay=False, help="Draw each heat map into this directory.")
    ] = None,
    camera_file: CameraFilePath = None,
    rules: RulesPath = None,
    backend: BackendOption = "auto",
) -> None:
    """Grade images in the order given. Exits 1 if one cannot be inspected."""
    with command_context(extra="cpu"):
        from edge_runtime.camera.correction import load_correction
        from edge_runtime.common.images import format_path
        from edge_runtime.inspection.inspector import open_inspector
        from edge_runtime.inspection.rules_file import load_rules
        from trainer.commands.score import Overlays, score_files
        from trainer.output.console import print_finding

        correction = load_correction(camera_file) if camera_file else None
        defect_rules = load_rules(rules) if rules else None
        inspector = open_inspector(model, backend, correction=correction, rules=defect_rules)
        failed = False
        drawings = overlays and Overlays(overlays, images)
        for path, inspection in score_files(inspector, images, watch):
            if drawings:
                drawings.write(path, inspection)
            finding, source = inspection.finding, format_path(path)
            failed |= finding.label is None
            if jsonl:
                print_json({"source": source} | msgspec.to_builtins(finding))
            else:
                print_finding(source, finding)
    raise Exit(int(failed))


@app.command("export")
def export_variants(
    model: Annotated[Path, Argument(help="A model directory.")],
    fast: Annotated[bool, Option("--fast", help="Also distil a mobile network.")] = False,
    engine: Annotated[bool, Option("--engine", help="Also build a TensorRT engine here.")] = False,
    data: Annotated[Path | None, Option(help="The training data, if it has moved.")] = None,
    student: Annotated[str, Option(help="The timm name of the --fast network.")] = STUDENT,
    weights: Annotated[
        str, Option(help="The --fast network's weights: pretrained, random or a file.")
    ] = Settings.weights,
) -> None:
    """Write the faster variants that pass the accuracy gate. Exits 1 if --fast does not."""
    with command_context(extra="train"):
        from edge_runtime.backends import tensorrt
        from edge_runtime.model.variants import load_variant
        from trainer.commands import export as export_command
        from trainer.output import console

        if engine:
            tensorrt.describe_tensorrt()  # Fails now, not after minutes, if it is missing.
        outcomes = export_command.export(model, data, fast, student, weights)
        console.print_outcomes(outcomes)
        if engine:
            log.info("Engine: %s", tensorrt.build_engine(load_variant(model, "tensorrt")))
    raise Exit(int(fast and bool(outcomes[-1].objections)))
