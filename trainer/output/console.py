"""Results as tables and lines for a terminal."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from typing import TYPE_CHECKING, get_args

from rich import box
from rich.console import Console
from rich.table import Column, Table

from edge_runtime.protocol.messages import Verdict

if TYPE_CHECKING:
    from edge_runtime.protocol.messages import Defect, Finding
    from export.gate import Outcome
    from trainer.commands.compare import Comparison, Prediction
    from trainer.commands.evaluate import Evaluation

MAX_PRINTED_IMAGES = 100


def _create_console() -> Console:
    console = Console(markup=False, highlight=False, emoji=False, soft_wrap=True)
    if not console.is_terminal:
        console.width = 200
    return console


def _print_table(header: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    columns = (Column(title, overflow="fold") for title in header)
    table = Table(*columns, box=box.SIMPLE_HEAD, pad_edge=False)
    for row in rows:
        table.add_row(*("-" if cell is None else str(cell) for cell in row))
    _create_console().print(table, soft_wrap=False)


def _print_lines(*lines: str) -> None:
    _create_console().print(*lines, sep="\n")


def _print_image_table(header: Sequence[str], rows: Sequence[Sequence[object]]) -> None:
    _print_table(header, rows[:MAX_PRINTED_IMAGES])
    if len(rows) > MAX_PRINTED_IMAGES:
        _print_lines(f"--json lists the other {len(rows) - MAX_PRINTED_IMAGES}.")


def print_evaluation(result: Evaluation) -> None:
    if result.counts:
        _print_lines(*result.counts.format_lines())
    if result.escapes:
        rows = [(image.path, image.label) for image in result.escapes]
        _print_image_table(("Image that escaped", "Label"), rows)
    scored_count = sum(scores.images > 0 for scores in result.classes.values())
    _print_lines(
        f"Accuracy on {result.images} images: {result.estimate}",
        f"Balanced accuracy, over {scored_count} of {len(result.classes)} classes: "
        f"{result.balanced_accuracy:.1%}",
        "Verdicts: " + ", ".join(f"{n} {verdict}" for verdict, n in result.verdicts.items()),
    )
    if result.mean_absolute_error is not None:
        _print_lines(f"Mean absolute error of the expected grade: {result.mean_absolute_error:.3f}")
    if result.rank_correlation is not None:
        _print_lines(f"Rank correlation: {result.rank_correlation:.3f}")
    _print_table(
        ("Class", "Images", "Sensitivity", "Specificity"),
        (
            (name, f"{scores.images:.0f}", scores.sensitivity or "no image", scores.specificity)
            for name, scores in result.classes.items()
        ),
    )
    if result.comparison:
        _print_comparison(result.comparison)
    _print_lines("\n  ".join(result.conclusion))


def _print_comparison(comparison: Comparison) -> None:
    changes, models = comparison.changes, (comparison.running, comparison.new)
    names = comparison.running.codes | comparison.new.codes
    _print_table(
        ("", "Running", "New"),
        [
            ("Model", *(counts.model for counts in models)),
            ("Right class", *(counts.right for counts in models)),
            ("Defects passed", *(counts.defects_passed for counts in models)),
            ("Good parts not passed", *(counts.good_held_back for counts in models)),
            *((f"Verdict {v}", *(t.verdicts.get(v, 0) for t in models)) for v in get_args(Verdict)),
            *((f"PLC code of {name}", *(t.codes.get(name) for t in models)) for name in names),
        ],
    )
    verdict_count = sum(change.running.verdict != change.new.verdict for change in changes)
    class_count = len(changes) - verdict_count
    _print_lines(f"Verdicts that change: {verdict_count}. Only the class changes: {class_count}.")
    if rows := [
        (c.path, c.label, _format_prediction(c.running), _format_prediction(c.new)) for c in changes
    ]:
        _print_image_table(("Image", "Label", "Running", "New"), rows)
    if escapes := sum(change.escapes for change in changes):
        _print_lines(
            f"Warning: the new model passes defects that the running one stops: {escapes}."
        )


def _format_verdict(prediction: Prediction | Finding) -> str:
    return prediction.verdict + (f" ({prediction.reason})" if prediction.reason else "")


def _format_prediction(prediction: Prediction) -> str:
    return ", ".join(filter(None, [_format_verdict(prediction), prediction.label]))


def print_outcomes(outcomes: Sequence[Outcome]) -> None:
    _print_table(
        ("Variant", "Size", "Accuracy", "Agreement", "CPU time", "Written"),
        (
            (
                outcome.model.path.name,
                f"{len(outcome.model.content) / 1e6:.1f} MB",
                None if outcome.accuracy is None else f"{outcome.accuracy:.1%}",
                f"{outcome.agreement:.1%} of {outcome.images}",
                f"{outcome.time_ms:.2f} ms",
                "no" if outcome.objections else "yes",
            )
            for outcome in outcomes
        ),
    )
    for outcome in outcomes:
        name = outcome.model.path.name
        if outcome.objections:
            attempt = outcome.note and f", even with {outcome.note}"
            _print_lines(f"{name} is not written{attempt}: {'; '.join(outcome.objections)}.")
        elif outcome.note:
            _print_lines(f"{name} has {outcome.note}.")


def print_finding(source: str, finding: Finding) -> None:
    line = f"{source}: {_format_verdict(finding)}"
    if finding.probabilities:
        grade = f", expected grade {finding.score:.2f}" if isinstance(finding.score, float) else ""
        distribution = ", ".join(f"{name} {p:.0%}" for name, p in finding.probabilities.items())
        line += f", {finding.label}{grade} [{distribution}]"
    if finding.rule:
        line += f", by the rule {finding.rule!r}"
    measured_defects = (defect for defect in finding.defects or () if defect.length_px)
    _print_lines(line, *map(_format_defect, measured_defects))


def _format_defect(defect: Defect) -> str:
    length = f"{defect.length_mm:.2f} mm" if defect.length_mm else f"{defect.length_px:.0f} px"
    zone = f", in {defect.zone}" if defect.zone else ""
    return f"  {defect.label}: {length} long, at x={defect.box[0]}, y={defect.box[1]}{zone}"
