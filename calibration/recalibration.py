"""`edge-calibrate thresholds`: calibrating every file of a model again, on the line's images."""

from pathlib import Path

import numpy as np
import onnx
from msgspec.structs import replace

from calibration.error_rates import build_ground_truth
from calibration.manifest import MANIFEST_FILE, read_manifest
from calibration.metadata_fitting import count_threshold_parts
from calibration.model_calibration import Calibrated, calibrate_on_sample
from calibration.observations import replace_thresholds
from calibration.plots import PLOT_FILE, plot_calibration
from calibration.request import Request
from calibration.sample import Sample
from calibration.stats.binomial import count_required_trials
from calibration.unseen_parts import load_unseen_parts
from edge_runtime.backends.base import BackendName
from edge_runtime.camera.correction import Correction, load_correction
from edge_runtime.common.files import write_atomically
from edge_runtime.errors import UserError
from edge_runtime.inspection.rules_file import load_rules
from edge_runtime.model.frame_spec import add_camera_stamps
from edge_runtime.model.model_file import (
    Model,
    compute_graph_digest,
    create_model,
    load_model,
)


def recalibrate(
    path: Path | str,
    data: Path | str,
    request: Request,
    backend: BackendName = "cpu",
    *,
    camera_file: Path | str | None = None,
    rules: Path | str | None = None,
) -> list[Calibrated]:
    """Rewrite one model file, or a directory's main file and its variants; all of them or none."""
    main = load_model(path)
    variants = _find_variants(main) if Path(path).is_dir() else []
    if request.max_escape and main.metadata.good is None:
        raise UserError("This model has no good class, so nothing escapes. Omit --max-escape.")
    correction = load_correction(camera_file) if camera_file else None
    defect_rules = load_rules(rules) if rules else None
    sample, has_similar_images = _load_sample(Path(data), main, request, correction)

    def calibrate_file(model: Model, parent: str | None) -> Calibrated:
        frames = add_camera_stamps(model.metadata.frames, sample.paths)
        if frames and correction and correction.stamp:
            frames = replace(
                frames, camera_stamps=sorted({*frames.camera_stamps, correction.stamp})
            )
        metadata = replace(model.metadata, parent=parent, frames=frames)
        if metadata.calibration is None and parent:  # Exported since the last calibration.
            metadata = replace_thresholds(metadata, pass_at=main.metadata.thresholds.pass_at)
            temperature, record = main.metadata.temperature, main.metadata.calibration
            metadata = replace(metadata, temperature=temperature, calibration=record)
        adopted = create_model(onnx.load_from_string(model.content), metadata, model.path)
        result = calibrate_on_sample(adopted, sample, request, backend, correction, defect_rules)
        if problem := result.record.find_unmet_request(skip_escape=has_similar_images):
            raise UserError(f"{problem} The model is unchanged.")
        is_good_only = count_threshold_parts(metadata) == 0
        if metadata.good and not is_good_only and not result.record.defective_parts:
            raise UserError(
                f"{data} has no defective parts that can be inspected, so it says nothing of "
                "escapes. Add some."
            )
        return result

    results = [calibrate_file(main, main.metadata.parent)]
    results += [calibrate_file(variant, results[0].model.digest) for variant in variants]
    plot = plot_calibration(results[0])
    # Until a variant follows its new parent, a station that is given the directory ignores it.
    for result in results:
        write_atomically(result.model.path, result.model.content)
    write_atomically(main.path.with_name(PLOT_FILE), plot)
    return results


def _find_variants(main: Model) -> list[Model]:
    directory, parents = main.path.parent, [main.digest]
    manifest = read_manifest(directory) if (directory / MANIFEST_FILE).exists() else None
    if manifest and manifest.graph == compute_graph_digest(main.content):
        parents.append(manifest.calibrated)  # Exported since the last calibration.
    models = map(load_model, sorted(directory.glob("model.*.onnx")))
    return [model for model in models if model.metadata.parent in parents]


def _load_sample(
    data: Path, model: Model, request: Request, correction: Correction | None
) -> tuple[Sample, bool]:
    """Also return whether only the merging of similar images leaves too few for `max_escape`.

    Similarity is a heuristic, so it withholds the claim but does not prevent the calibration,
    which then stops every defective image.
    """
    metadata = model.metadata
    dataset, labels, assignment = load_unseen_parts(
        data, model, with_calibration=False, correction=correction
    )
    truth = build_ground_truth(labels, assignment.parts, metadata)
    if metadata.good and not truth.is_good.any():
        raise UserError(f"{data} has no {metadata.good!r} parts to show false rejects. Add some.")
    keys = set[str]().union(*assignment.keys)
    sample = Sample(dataset.paths, labels, assignment.parts, on_site=True, keys=keys)
    required_count = count_required_trials(request.max_escape) if request.max_escape else 0
    declared_count = len(np.unique(assignment.declared_parts[truth.is_defective]))
    return sample, truth.count_parts(truth.is_defective) < required_count <= declared_count
