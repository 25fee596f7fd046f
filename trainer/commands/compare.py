"""The verdicts that would change if one model replaced another."""

from collections import Counter
from collections.abc import Sequence

import msgspec

from edge_runtime.common.images import format_path
from edge_runtime.common.names import normalize_name
from edge_runtime.datasets.dataset import Dataset, get_given_labels
from edge_runtime.model.model_file import Model
from edge_runtime.protocol.messages import Finding, Verdict


class Prediction(msgspec.Struct, frozen=True):
    verdict: Verdict
    reason: str | None
    label: str | None
    code: int | None


class VerdictChange(msgspec.Struct, kw_only=True):
    path: str
    label: str
    running: Prediction
    new: Prediction
    escapes: bool
    """A defect that the running model stops and the new one passes."""


class ModelCounts(msgspec.Struct, kw_only=True):
    model: str
    right: int
    verdicts: dict[str, int]
    defects_passed: int
    good_held_back: int
    codes: dict[str, int]


class Comparison(msgspec.Struct, kw_only=True):
    running: ModelCounts
    new: ModelCounts
    changes: list[VerdictChange]
    """Images whose verdict or class differs: escapes first, then the other changes of verdict."""


Run = tuple[Model, Sequence[Finding]]
"""A model, and its finding for each image of the data set."""


def compare_models(dataset: Dataset, running: Run, new: Run) -> Comparison:
    """The data set has the new model's classes; the running one need not know them all."""
    good, good_index = new[0].metadata.good, new[0].metadata.good_index
    labels = [dataset.classes[i] for i in get_given_labels(dataset.label_counts, good_index)]
    changes = [
        VerdictChange(
            path=format_path(path),
            label=label,
            running=_to_prediction(baseline),
            new=_to_prediction(candidate),
            escapes=label != good and candidate.verdict == "pass" != baseline.verdict,
        )
        for path, label, baseline, candidate in zip(
            dataset.paths, labels, running[1], new[1], strict=True
        )
        if (baseline.verdict, baseline.label) != (candidate.verdict, candidate.label)
    ]
    changes.sort(key=lambda c: (not c.escapes, c.running.verdict == c.new.verdict))
    return Comparison(
        running=_count_results(running, labels, good),
        new=_count_results(new, labels, good),
        changes=changes,
    )


def _to_prediction(finding: Finding) -> Prediction:
    return Prediction(finding.verdict, finding.reason, finding.label, finding.code)


def _count_results(run: Run, labels: Sequence[str], good: str | None) -> ModelCounts:
    model, findings = run
    pairs = list(zip(labels, findings, strict=True))
    return ModelCounts(
        model=model.digest,
        right=sum(normalize_name(label) == normalize_name(f.label or "") for label, f in pairs),
        verdicts=dict(Counter(finding.verdict for finding in findings)),
        defects_passed=sum(label != good and f.verdict == "pass" for label, f in pairs),
        good_held_back=sum(label == good and f.verdict != "pass" for label, f in pairs),
        codes={info.name: info.code for info in model.metadata.classes},
    )
