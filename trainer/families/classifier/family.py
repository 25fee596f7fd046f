"""The classifier family: audit the labels, choose the network's size, and train it."""

import logging
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from calibration.stats.arrays import Floats, Ints
from edge_runtime.errors import UserError
from edge_runtime.model.input_spec import InputSpec
from trainer.data.prepared_dataset import PreparedDataset
from trainer.data.row_file import RowFile
from trainer.data.splits import TRAIN, VALIDATION, sample_evenly
from trainer.data.tile_cache import get_tile_file
from trainer.families.base import Candidate, TrainedModel
from trainer.families.classifier.auditor import get_auditor_features
from trainer.families.classifier.recipe import train_network
from trainer.families.classifier.size_search import NetworkConfig, choose_config
from trainer.labels.audit import Audit
from trainer.labels.probe import fit_probe
from trainer.settings import INCEPTION, Settings
from trainer.training import curriculum as curricula
from trainer.training.backbone import Backbone, allows_size_search, load_backbone
from trainer.training.distributed import first_process_first
from trainer.training.feature_cache import FeatureCache

log = logging.getLogger(__name__)

AUDIT_BLOCKS = 8
MAX_PROBE_IMAGES = 1500


@dataclass(frozen=True, kw_only=True)
class ClassifierCandidate(Candidate):
    audit: Audit
    targets: Floats
    """(n, K) the audited labels of `rows`."""
    training_audit: Audit
    """The audit of the training split alone, which the curriculum is built from."""
    features: Floats
    """(N, D) the auditor's features of all images."""
    features_by_depth: dict[int | None, Floats]
    """The backbone's features of `rows` at the largest size, by number of blocks."""


class ClassifierFamily:
    def __init__(self, settings: Settings, cache: FeatureCache) -> None:
        self._settings, self._cache = settings, cache

    @cached_property
    def _backbone(self) -> Backbone:
        settings = self._settings
        name = settings.get_backbone_name(INCEPTION)
        backbone = load_backbone(name, settings.weights, settings.seed)
        if settings.blocks and settings.blocks not in backbone.depths:
            raise UserError(
                f"--blocks {settings.blocks} is invalid for {name}: it is 3, 5, 8 or 11, and "
                "applies to inception_v3 only."
            )
        if settings.size:
            backbone.check_size(settings.size)
        return backbone

    def find_unmet_requirement(self, data: PreparedDataset) -> str | None:
        names = data.dataset.classes
        if len(names) < 2:
            return f"The data has only the class {names[0]!r}. A classifier needs at least two."
        counts = data.get_labelled_subset(TRAIN).label_counts.sum(0)
        if counts.all():
            return None
        return (
            f"The class {names[counts.argmin()]!r} has no image to train on: all are in val/ or "
            "test/, or are copies of images there. Add some under train/."
        )

    def cross_validate(self, data: PreparedDataset) -> ClassifierCandidate:
        seed, all_rows = self._settings.seed, np.arange(len(data.parts))
        by_depth = {}
        if self._backbone.pretrained:
            full = self._list_configs(data)[0]
            max_blocks = max(full.blocks or 0, AUDIT_BLOCKS)
            by_depth = self._get_features_by_depth(data, full.input_spec, all_rows, max_blocks)
            # Inception's last blocks describe objects; the earlier ones describe surfaces better.
            backbone_features = np.hstack(
                [values for blocks, values in by_depth.items() if (blocks or 0) <= AUDIT_BLOCKS]
            )
        else:
            backbone_features = self._pretrain_features(data, all_rows)
        auditor_features = get_auditor_features(data.largest_tiles, self._settings, self._cache)
        features = np.hstack([backbone_features, auditor_features])
        training_rows = np.flatnonzero(data.split == TRAIN)
        audit = data.audit_features(features[training_rows], training_rows, seed)
        sample = sample_evenly(audit.targets, MAX_PROBE_IMAGES, seed)
        rows, targets = training_rows[sample], audit.targets[sample]
        has_held_out = len(training_rows) < len(all_rows)
        return ClassifierCandidate(
            rows=rows,
            logits=fit_probe(backbone_features[rows], targets, data.parts[rows], seed).out_of_fold,
            audit=data.audit_features(features, all_rows, seed) if has_held_out else audit,
            targets=targets,
            training_audit=audit,
            features=features,
            features_by_depth={blocks: values[rows] for blocks, values in by_depth.items()},
        )

    def train_model(self, data: PreparedDataset, candidate: ClassifierCandidate) -> TrainedModel:
        config, description = self._choose_config(data, candidate)
        log.info("Network: %s, %s.", self._backbone.name, description)
        curriculum = self._build_curriculum(data, candidate)
        extended, rows = curriculum, data.get_labelled_subset(TRAIN).rows
        if self._settings.method == "progressive":
            audit = candidate.training_audit
            extended, indices = curricula.add_pseudo_labels(curriculum, audit, data.good)
            rows = np.r_[rows, np.flatnonzero(data.split == TRAIN)[indices]]
        validation = data.get_labelled_subset(VALIDATION)
        trained = train_network(
            self._backbone,
            config.blocks,
            self._get_tiles(data, config.input_spec),
            data.get_subset(rows),
            validation if len(validation.rows) else None,
            extended,
            self._settings,
            self._cache,
        )
        return TrainedModel(
            network=trained.network,
            input_spec=config.input_spec,
            backbone_name=self._backbone.name,
            description=description,
            audit=candidate.audit,
            blocks=config.blocks,
            curriculum=curriculum,
            history=trained.history,
            transition=candidate.training_audit.transition,
        )

    def _list_configs(self, data: PreparedDataset) -> list[NetworkConfig]:
        """Return the configurations that the settings allow, the most expensive first."""
        depths = [self._settings.blocks] if self._settings.blocks else self._backbone.depths
        configs = [NetworkConfig(spec, blocks) for spec in data.tiles for blocks in depths]
        return sorted(configs, key=NetworkConfig.estimate_cost, reverse=True)

    def _get_tiles(self, data: PreparedDataset, spec: InputSpec) -> RowFile:
        with first_process_first():
            return get_tile_file(data.dataset.paths, spec, self._cache.directory)

    def _get_features_by_depth(
        self, data: PreparedDataset, spec: InputSpec, rows: Ints, max_blocks: int
    ) -> dict[int | None, Floats]:
        """Return pooled features by number of Inception blocks, up to `max_blocks`."""
        backbone = self._backbone
        counts = [n for n in backbone.depths if (n or 0) <= max_blocks]
        depths, tiles = [backbone.depths[count] for count in counts], self._get_tiles(data, spec)
        features = self._cache.get_pooled_features(
            backbone.layers, backbone.digest, tiles, rows, depths
        )
        return dict(zip(counts, features, strict=True))

    def _choose_config(
        self, data: PreparedDataset, candidate: ClassifierCandidate
    ) -> tuple[NetworkConfig, str]:
        rows, configs = candidate.rows, self._list_configs(data)
        if len(configs) == 1 or not allows_size_search(self._settings):
            return configs[0], str(configs[0])

        def get_features(config: NetworkConfig) -> Floats:
            spec, blocks = config.input_spec, config.blocks
            if spec == configs[0].input_spec:
                return candidate.features_by_depth[blocks]
            # Every depth of an upsampled size is compared, so one pass computes them all.
            max_blocks = blocks if spec in data.tiles else configs[0].blocks
            return self._get_features_by_depth(data, spec, rows, max_blocks or 0)[blocks]

        config, reason = choose_config(
            configs,
            get_features,
            candidate.features[rows],
            candidate.targets,
            data.parts[rows],
            self._settings.seed,
            may_upsample=not self._settings.size,
        )
        return config, f"{config} ({reason})"

    def _build_curriculum(
        self, data: PreparedDataset, candidate: ClassifierCandidate
    ) -> curricula.Curriculum:
        subset, tier_count = data.get_labelled_subset(TRAIN), self._settings.tiers
        match self._settings.method:
            case "progressive":
                return curricula.build_progressive_curriculum(candidate.training_audit, tier_count)
            case "density-peaks":
                features = self._pretrain_features(data, subset.rows)
                return curricula.build_density_curriculum(subset.label_counts, features, tier_count)
            case "total-variation":
                return curricula.build_total_variation_curriculum(subset.label_counts)
            case "plain":
                return curricula.build_plain_curriculum(subset.label_counts)

    def _pretrain_features(self, data: PreparedDataset, rows: Ints) -> Floats:
        """Section 3.3 of the first paper: train on a random half, and return features of `rows`."""
        rng, config = np.random.default_rng(self._settings.seed), self._list_configs(data)[0]
        shuffled = rng.permutation(data.get_labelled_subset(TRAIN).rows)
        half = data.get_subset(np.sort(shuffled[: max(2, len(shuffled) // 2)]))
        trained = train_network(
            self._backbone,
            config.blocks,
            data.largest_tiles,
            half,
            None,
            curricula.build_plain_curriculum(half.label_counts),
            replace(self._settings, method="plain"),
            self._cache,
            "Pretraining",
        )
        trunk = trained.network.trunk
        return self._cache.get_pooled_features(
            trunk, trained.cache_key, data.largest_tiles, rows, [len(trunk)]
        )[0]
