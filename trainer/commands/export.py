"""`trainer export`: the faster variants of a model directory that pass the gate."""

import logging
from collections.abc import Callable
from dataclasses import dataclass, replace
from pathlib import Path

import msgspec
import numpy as np
import onnx

from calibration.manifest import ImageRecord, Manifest, read_manifest
from calibration.model_calibration import create_calibrator
from calibration.sample import HELD_OUT_SPLITS, get_calibration_sample
from calibration.stats.arrays import Ints, assign_folds
from edge_runtime.backends.onnx_runtime import OnnxRuntime
from edge_runtime.common.files import write_atomically
from edge_runtime.datasets.dataset import load_dataset
from edge_runtime.errors import UserError
from edge_runtime.inspection.tiles import split_into_tiles
from edge_runtime.model.input_spec import InputSpec
from edge_runtime.model.model_file import Model, compute_graph_digest, create_model, load_model
from export.gate import Gate, Outcome
from export.variants import fp16_variant, int8_variant
from trainer.data.model_inputs import ModelInputs, scale_image_count
from trainer.data.row_file import RowFile
from trainer.data.splits import sample_evenly
from trainer.data.tile_cache import decode_to_specs
from trainer.output.workspace import open_cache_directory
from trainer.settings import STUDENT, Settings

log = logging.getLogger(__name__)

INT8_IMAGE_COUNT = 96
GATE_IMAGE_COUNT = 3000
STUDENT_FOLD_COUNT = 7
"""One fold of the training parts is withheld from the student, for the gate."""


@dataclass(frozen=True)
class _ImagePool:
    """The model's images that export may use, as rows of the tile files."""

    records: dict[int, ImageRecord]
    paths: list[Path]
    tiles: dict[InputSpec, RowFile]
    calibrate: Callable[[Model], Model]

    def get_model_inputs(self, input_spec: InputSpec, rows: Ints) -> ModelInputs:
        return ModelInputs(input_spec, self.paths, self.tiles.get(input_spec), rows)

    def get_training_rows(self) -> Ints:
        return np.array([row for row, record in self.records.items() if record.split == "train"])

    def get_parts(self, rows: Ints) -> Ints:
        return np.array([self.records[row].part for row in rows], int)

    def get_unseen_rows(self, model: Model, fitted_on: Ints) -> Ints:
        """Rows of the parts that a variant was not fitted on, the held-out ones first."""
        fitted_parts = set(self.get_parts(fitted_on))
        order = np.random.default_rng(0).permutation(list(self.records))
        candidates = [row for row in order if self.records[row].part not in fitted_parts]
        rows = sorted(candidates, key=lambda row: self.records[row].split == "train")
        rows = rows[: scale_image_count(GATE_IMAGE_COUNT, model.metadata.input)]
        if not rows:
            raise UserError("There are too few parts to test a variant. Train on more images.")
        return np.array(rows)

    def create_gate(self, model: Model, rows: Ints) -> Gate:
        records = [self.records[row] for row in rows]
        labels = [r.label if r.trusted and r.split != "train" else None for r in records]
        model_inputs = self.get_model_inputs(model.metadata.input, rows)
        known_good = [r.trusted and r.label == model.metadata.good for r in records]
        return Gate(model, model_inputs.without_scaling(), labels, self.calibrate, known_good)


def export(
    folder: Path | str,
    data: Path | str | None = None,
    fast: bool = False,
    student: str = STUDENT,
    weights: str = Settings.weights,
) -> list[Outcome]:
    """Write each variant that passes, and return the outcomes of FP32 and of all tried."""
    model_directory = Path(folder)
    model, manifest = load_model(model_directory), read_manifest(model_directory)
    if manifest.graph != compute_graph_digest(model.content):
        raise UserError(
            f"{model_directory} mixes files from two runs of `trainer fit`. Train it again."
        )
    if fast and model.metadata.input.tiling:
        raise UserError(
            "This model decides from patches, which a distilled network cannot. Leave out --fast."
        )
    on_site = manifest.calibrated != model.digest
    input_specs = [model.metadata.input]
    if fast:  # Nothing else needs PyTorch, which takes seconds to import.
        from trainer.families.classifier.distillation import distil_model, get_student_spec
        from trainer.training.backbone import load_backbone

        backbone = load_backbone(student, weights, manifest.seed)
        input_specs.append(get_student_spec(model.metadata.input))
    with open_cache_directory(model_directory, None) as cache_directory:
        pool = _find_images(
            manifest, model, data, list(dict.fromkeys(input_specs)), cache_directory
        )
        if on_site:  # As the variants' parent, the model that `fit` wrote stands in.
            model = replace(pool.calibrate(model), digest=manifest.calibrated)
        outcomes = _create_precision_variants(model, pool)
        if fast:
            rows = pool.get_training_rows()
            rows = rows[
                assign_folds(pool.get_parts(rows), 0 * rows, STUDENT_FOLD_COUNT, manifest.seed) > 0
            ]
            settings = Settings(flips=manifest.flips, seed=manifest.seed)
            student_model = distil_model(
                model, backbone, pool.tiles, rows, pool.get_parts(rows), settings, cache_directory
            )
            unseen = pool.get_unseen_rows(model, rows)
            student_inputs = pool.get_model_inputs(student_model.metadata.input, unseen)
            outcomes.append(pool.create_gate(model, unseen).judge(student_model, student_inputs))
    site_digest = load_model(model_directory).digest if on_site else None
    return [outcomes[0], *(_store_variant(o, manifest, site_digest) for o in outcomes[1:])]


def _store_variant(outcome: Outcome, manifest: Manifest, site_digest: str | None) -> Outcome:
    """Write or delete a variant's file, without ever undoing a calibration made on site.

    `site_digest` is that of model.onnx, if it has been calibrated since `fit`.
    """
    variant = outcome.model
    if _is_calibrated_on_site(variant.path, manifest, site_digest):
        objection = "the present file was calibrated on site and is kept; delete it to replace it"
        return replace(outcome, objections=[objection], note="")
    if outcome.objections:
        variant.path.unlink(missing_ok=True)
        return outcome
    if site_digest:
        log.warning(
            "The model was calibrated on site, so %s passes nothing, and stations do not choose "
            "it, until `edge-calibrate thresholds` has been run again.",
            variant.path.name,
        )
        thresholds = msgspec.structs.replace(variant.metadata.thresholds, pass_at=1.0)
        metadata = msgspec.structs.replace(
            variant.metadata, thresholds=thresholds, calibration=None
        )
        variant = create_model(onnx.load_from_string(variant.content), metadata, variant.path)
    write_atomically(variant.path, variant.content)
    return replace(outcome, model=variant)


def _is_calibrated_on_site(path: Path, manifest: Manifest, site_digest: str | None) -> bool:
    try:
        metadata = load_model(path).metadata
    except UserError:  # The file is missing or corrupt.
        return False
    if site_digest:
        return metadata.parent == site_digest
    if metadata.parent != manifest.calibrated or not (record := metadata.calibration):
        return False
    # Records of manifest format 1 lack `on_site`.
    return bool(record.get("on_site", record["request"] != msgspec.to_builtins(manifest.request)))


def _create_precision_variants(model: Model, pool: _ImagePool) -> list[Outcome]:
    rows, names, input_spec = pool.get_training_rows(), model.metadata.names, model.metadata.input
    trusted = np.array(
        [
            [r.trusted and r.label == name for name in names]
            for r in map(pool.records.__getitem__, rows)
        ],
        float,
    )
    if not trusted.any():
        raise UserError("No training label is trusted, so INT8 has no images to take ranges from.")
    rows = rows[
        sample_evenly(
            trusted, min(scale_image_count(INT8_IMAGE_COUNT, input_spec), len(rows) // 4 + 1), 0
        )
    ]
    run = OnnxRuntime(model.content).run
    # A large image is mostly good, and the ranges must hold its defect too.
    sample = [
        max(
            split_into_tiles(model_input, input_spec), key=lambda tile: run(tile[None]).logits.sum()
        )
        for model_input in pool.get_model_inputs(input_spec, rows)
    ]
    log.info("Comparing the variants with FP32.")
    gate = pool.create_gate(model, pool.get_unseen_rows(model, rows))
    cpu, tensorrt = int8_variant(gate, sample, "cpu"), int8_variant(gate, sample, "tensorrt")
    return [gate.baseline, fp16_variant(gate), cpu, tensorrt]


def _find_images(
    manifest: Manifest,
    model: Model,
    data: Path | str | None,
    input_specs: list[InputSpec],
    cache_directory: Path,
) -> _ImagePool:
    usable = [record for record in manifest.images if record.split != "test"]
    missing = {record.digest: record for record in usable}
    paths = [Path(record.path) for record in usable]
    if data:  # Images that corrections added may still be where they were.
        data_paths = load_dataset(
            Path(data), good=model.metadata.good, unannotated="unlabelled"
        ).paths
        paths = list(dict.fromkeys([*data_paths, *filter(Path.is_file, paths)]))
    decoded, tiles = decode_to_specs(
        paths, [input_spec for input_spec in input_specs if not input_spec.tiling], cache_directory
    )
    records = {
        row: msgspec.structs.replace(missing.pop(digest), path=str(path))
        for row, (path, digest) in enumerate(decoded)
        if digest in missing
    }
    if missing:
        problem = f"{len(missing)} of the model's images are missing or changed"
        if len(missing) >= len(records) or all(r.split != "train" for r in records.values()):
            example = next(iter(missing.values())).path
            raise UserError(f"{problem}, such as {example}. Say where they are now with --data.")
        log.warning("%s, and are left out.", problem)
    # Without one of the defects, a variant could get a looser threshold than its parent.
    good = model.metadata.good
    lost = [
        r for r in missing.values() if r.split in HELD_OUT_SPLITS and r.label not in (good, None)
    ]
    scored = [record for record in missing.values() if record.logits]
    sample = get_calibration_sample([*records.values(), *scored], good)
    if model.metadata.calibration and (not sample or (good and lost)):
        raise UserError("Calibration images are missing. Say where they are with --data.")
    candidates = {row: record for row, record in records.items() if record.split != "calibrate"}
    return _ImagePool(
        candidates,
        [path for path, _ in decoded],
        tiles,
        create_calibrator(sample, manifest.request),
    )
