from itertools import count

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from scipy.spatial.distance import cdist

from benchmarks.datasets import corrupt
from edge_runtime.model.input_spec import InputSpec
from tests.trainer.labels.test_audit import make_blobs
from trainer.data.input_sizes import SizePolicy
from trainer.families.classifier.learner import HeldOutSet, Schedule, train_classifier
from trainer.families.classifier.network import Head
from trainer.families.classifier.novelty import Novelty
from trainer.families.classifier.recipe import train_head
from trainer.families.classifier.size_search import (
    NetworkConfig,
    choose_config,
)
from trainer.labels import density_peaks as peaks
from trainer.settings import Settings
from trainer.training import curriculum
from trainer.training.augment import augment_batch
from trainer.training.losses import TotalVariationLoss

CPU = torch.device("cpu")
LINE = np.array([[0.0], [1], [2], [5], [20]])


def test_density_peak_equations_match_worked_example():
    [(_, distances)] = peaks.iterate_distance_rows(LINE)
    assert distances[3].tolist() == [5, 4, 3, 0, 15]
    # Sorted, the matrix is five zeros and twice 1, 1, 2, 3, 4, 5, 15, 18, 19, 20.
    assert peaks.compute_cutoff(LINE) == 3
    density = peaks.compute_density(LINE)
    assert density.tolist() == [3, 3, 3, 1, 1]
    assert peaks.compute_distance_to_denser(LINE, density).tolist() == [20, 19, 18, 3, 18]
    # Products 60, 57, 54, 3, 18 seed 0, 1 and 2, which settle as {0, 1, 2}, {5} and {20}.
    # Their least densities are 3, 1 and 1, so the last tier is empty.
    both = peaks.assign_density_tiers(np.r_[LINE, LINE[::-1]], np.repeat([0, 1], 5))
    assert both.tolist() == [0, 0, 0, 1, 1, 1, 1, 0, 0, 0]


@pytest.mark.parametrize("count", [2, 3])
def test_tiers_follow_minimum_cluster_density(count):
    # The cut-off is 17, the densities 5 5 5 5 6, 4 3 3 and 1, and the top products at 4, 20, 60.
    points = np.array([0.0, 1, 2, 3, 4, 20, 21, 22, 60])[:, None]
    expected = [0] * 5 + [1] * 3 + [count - 1]
    assert peaks.assign_class_tiers(points, count).tolist() == expected


@given(st.lists(st.tuples(st.integers(0, 9), st.integers(0, 9)), min_size=1, max_size=30))
def test_blockwise_median_is_exact(points):
    points = np.array(points, float)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(peaks, "BLOCK_SIZE", 50)
        assert peaks.compute_cutoff(points) == pytest.approx(np.median(cdist(points, points)))


def test_total_variation_loss_matches_worked_example():
    loss = TotalVariationLoss(3)
    assert loss.get_transition()[0].tolist() == pytest.approx([0.5, 0.25, 0.25])
    true = torch.tensor([[0.8, 0.1, 0.1], [0.2, 0.6, 0.2]])
    expected = -(np.log(0.45) + np.log(0.3)) / 2 - 0.1 * 0.6
    assert loss(true.log(), torch.eye(3)[[0, 2]]).item() == pytest.approx(expected)


def test_total_variation_learns_transition_matrix():
    features, true = make_blobs([300] * 3, 9)
    plan = curriculum.build_total_variation_curriculum(np.eye(3)[corrupt(true, "pair-30", 0)[0]])
    head = train_head(features, np.arange(900), plan, Settings(), CPU)
    assert np.mean(head(torch.from_numpy(features)).argmax(1).numpy() == true) > 0.98
    assert (np.diag(np.roll(plan.get_transition(), 1, axis=1)) < 0.05).all()
    assert (np.diag(np.roll(plan.get_transition(), -1, axis=1)) > 0.15).all()


def run_stages(targets, features, held_out=None):
    drawn, head = [], Head(features.shape[1], 2)

    def inputs(rows):
        drawn.append(set(rows // 20))
        return features[rows]

    plan = curriculum.Curriculum(targets, np.arange(60) // 20, torch.nn.CrossEntropyLoss())
    schedule = Schedule(steps=240, batch_size=36, learning_rate=0, seed=0)
    return (
        drawn,
        head,
        train_classifier(torch.nn.Identity(), head, inputs, plan, schedule, CPU, held_out),
    )


def test_each_stage_adds_one_tier():
    targets = np.eye(2)[np.arange(60) % 2]
    drawn, _, _ = run_stages(targets, torch.from_numpy(targets).float())
    assert drawn == [{0}] * 40 + [{0, 1}] * 80 + [{0, 1, 2}] * 120


def test_significantly_worse_stage_is_discarded():
    true = np.eye(2)[np.arange(60) % 2]
    features = torch.from_numpy(true).float()
    held_out = HeldOutSet(lambda rows: features[rows], true, np.arange(60))
    _, head, position = run_stages(np.r_[true[:20], 1 - true[20:]], features, held_out)
    assert position.best_stage == 0
    assert head(features).argmax(1).tolist() == true.argmax(1).tolist()


@pytest.mark.parametrize("sgd", [False, True])
def test_resume_reproduces_channels_last_weights(sgd, tmp_path):
    images = torch.rand(8, 3, 6, 6, generator=torch.Generator().manual_seed(0))
    plan = curriculum.build_plain_curriculum(np.eye(2)[np.arange(8) % 2])
    schedule = Schedule(steps=12, batch_size=4, learning_rate=0.01, seed=0, sgd=sgd)

    def train_weights(checkpoint, interrupt_at=None):
        torch.manual_seed(0)
        layer, steps = torch.nn.Conv2d(3, 4, 3).to(memory_format=torch.channels_last), count()

        def load_inputs(rows):
            if next(steps) == interrupt_at:
                raise KeyboardInterrupt
            return images[rows]

        train_classifier(layer, Head(4, 2), load_inputs, plan, schedule, CPU, checkpoint=checkpoint)
        return layer.weight

    with pytest.raises(KeyboardInterrupt):
        train_weights(tmp_path / "checkpoint", interrupt_at=5)
    assert (tmp_path / "checkpoint").exists()
    assert train_weights(tmp_path / "checkpoint").equal(train_weights(None))


def test_augmentation_keeps_corner_pixels():
    tiles = torch.zeros(64, 8, 8, 1, dtype=torch.uint8)
    tiles[:, 0, 0] = 200
    torch.manual_seed(0)
    assert set(augment_batch(tiles, True).flatten(1).argmax(1).tolist()) == {0, 7, 56, 63}
    assert set(augment_batch(tiles, False).flatten(1).argmax(1).tolist()) == {0}


@pytest.mark.parametrize(
    ("count", "distance", "side"), [(300, 12, 139), (300, 3, 299), (20, 12, 299)]
)
def test_size_search_shrinks_only_when_non_inferior(count, distance, side):
    configs = [NetworkConfig(InputSpec(size, size, 1), 3) for size in (299, 139)]
    features = {
        configs[0]: make_blobs([count] * 2, 12)[0],
        configs[1]: make_blobs([count] * 2, distance)[0],
    }
    targets = np.eye(2).repeat(count, 0)
    chosen, _ = choose_config(
        configs, features.get, features[configs[0]], targets, np.arange(2 * count), 0
    )
    assert chosen.input_spec.width == side


def test_size_search_skips_smaller_sizes_with_too_few_parts():
    configs = [NetworkConfig(InputSpec(size, size, 1), 3) for size in (299, 139)]
    only_full = {configs[0]: make_blobs([20] * 2, 12)[0]}.__getitem__
    chosen, _ = choose_config(
        configs, only_full, only_full(configs[0]), np.eye(2).repeat(20, 0), np.arange(40), 0
    )
    assert chosen == configs[0]


@pytest.mark.parametrize(("auditor_distance", "side"), [(12, 203), (2, 96)])
def test_size_search_upsamples_only_while_auditor_is_better(auditor_distance, side):
    def get_features(config):
        return make_blobs([200] * 2, {96: 2, 203: 12}[config.input_spec.width])[0]

    auditor, labels = make_blobs([200] * 2, auditor_distance)
    configs, targets = [NetworkConfig(InputSpec(96, 96, 1), 3)], np.eye(2)[labels]
    chosen, _ = choose_config(configs, get_features, auditor, targets, np.arange(400), 0, True)
    assert chosen.input_spec.width == side


def test_novelty_detects_class_between_known_classes():
    features, labels = make_blobs([200] * 3, 9)
    novelty = Novelty(features[::2], labels[::2])
    known = torch.from_numpy(features[1::2])
    between = (known[:100] + known[100:200]) / 2
    assert (novelty(between) > novelty(known).quantile(0.96)).float().mean() >= 0.9


def test_input_sizes_keep_resolution_limit_and_aspect_ratio():
    assert SizePolicy(299, is_searched=True).list_sizes(200, 200) == [
        (203, 203),
        (139, 139),
        (123, 123),
    ]
    assert SizePolicy(299, is_searched=False).list_sizes(1080, 1920) == [(224, 399)]


def test_strip_keeps_aspect_ratio_up_to_maximum_side(caplog):
    assert SizePolicy(299, is_searched=True).list_sizes(100, 2500) == [(107, 2411)]
    assert not caplog.text
    assert SizePolicy(299, is_searched=True).list_sizes(20_000, 100) == [(4096, 107)]
    assert "to 4096 px" in caplog.text
