"""Defects are counted and measured, and rules tolerate only what was found, named and measured."""

import cv2
import numpy as np
import pytest
from msgspec import UNSET

from edge_runtime import Inspector, UserError, load_model, load_rules, overlay
from edge_runtime.camera.camera_file import CameraFile, Region
from edge_runtime.camera.correction import CorrectedFrame, Correction
from edge_runtime.inspection.defect_rules import RuleEvaluator
from edge_runtime.inspection.heatmap import ZONE_BGR
from edge_runtime.inspection.inspector import CameraState
from edge_runtime.inspection.postprocessing import interpret_prediction
from edge_runtime.inspection.tiles import Prediction
from edge_runtime.inspection.verdicts import decide_verdict
from tests.support.rendered_parts import Spot, render_part, sample_spots
from tests.support.spot_model import create_spot_model
from tests.support.tiny_model import draw_part

SIDE = 320
MODEL = create_spot_model(has_outlines=True)
SCALED = Correction(CameraFile(width=SIDE, height=SIDE, mm_per_px=0.05))
RULES = """\
[[rule]]
name = "pore on the seal"
label = "pore"
zone = "seal"
min_length_mm = 0.6

[[rule]]
name = "at most two pores"
label = "pore"
max_count = 2

[zones]
seal = [[70, 90], [160, 90], [160, 150], [70, 150]]
"""
PORES = [Spot(200, 120, 16), Spot(100, 190, 9), Spot(150, 190, 20)]


def render(*spots):
    return render_part(SIDE, spots, seed=1)[0]


@pytest.fixture
def create_inspector(tmp_path):
    def create(text=RULES, model=MODEL, correction=SCALED):
        (tmp_path / "rules.toml").write_text(text)
        return Inspector(model, "cpu", 1, correction, load_rules(tmp_path / "rules.toml"))

    return create


@pytest.mark.parametrize("has_outlines", [False, True])
def test_every_spot_is_counted_and_measured_across_tile_seams(has_outlines):
    inspector = Inspector(create_spot_model(has_outlines), "cpu", 1, SCALED)
    random = np.random.default_rng(0)
    layouts = [[Spot(128, 128, 24)], *(sample_spots(random, SIDE, n) for n in (2, 3, 4, 5))]
    for spots in layouts:
        spots = [spot._replace(contrast=-70) for spot in spots]
        finding = inspector.inspect(render(*spots))
        assert finding.verdict == "reject" and len(finding.defects) == len(spots)
        assert finding.box == finding.defects[0].box
        scores = [defect.score for defect in finding.defects]
        assert scores == sorted(scores, reverse=True)
        for defect in finding.defects:
            center = np.add(defect.box[:2], np.divide(defect.box[2:], 2) - 0.5)
            [spot] = [spot for spot in spots if np.hypot(*(center - spot[:2])) < 1.5]
            area = np.pi / 4 * spot.length**2 * spot.aspect_ratio
            assert defect.label == "pore" and defect.length_px == pytest.approx(spot.length, abs=2)
            assert defect.area_px == pytest.approx(area, rel=0.25)
            assert defect.length_mm == pytest.approx(0.05 * defect.length_px, abs=0.003)
            assert defect.area_mm2 == pytest.approx(0.0025 * defect.area_px)


@pytest.mark.parametrize(
    ("spots", "expected"),
    [
        ([], ("pass", None, None)),
        ([Spot(110, 120, 7)], ("pass", None, "pore on the seal")),
        ([Spot(110, 120, 12)], ("review", "near_limit", "pore on the seal")),
        ([Spot(110, 120, 20)], ("reject", None, "pore on the seal")),
        ([Spot(164, 120, 20)], ("reject", None, "pore on the seal")),
        ([Spot(171, 120, 20)], ("review", "near_limit", "pore on the seal")),
        (PORES[:2], ("pass", None, "at most two pores")),
        (PORES, ("reject", None, "at most two pores")),
        ([PORES[0], Spot(100, 190, 9, contrast=65)], ("reject", "no_rule", None)),
    ],
)
def test_rules_decide_by_size_count_and_zone(create_inspector, spots, expected):
    inspection = create_inspector().examine(render(*spots))
    for finding in (inspection.finding, decide_verdict(inspection.observation, MODEL.metadata)):
        assert (finding.verdict, finding.reason, finding.rule) == expected
    assert len(inspection.finding.defects) == len(spots)


def test_tolerated_defect_hides_neither_novelty_nor_weak_evidence(create_inspector):
    inspector = create_inspector(model=create_spot_model(True, pass_at=0.995))
    unfamiliar, weak = render(PORES[0]), render(PORES[0])
    assert inspector.inspect(weak).verdict == "pass"
    unfamiliar[200, 100] = 255
    assert inspector.inspect(unfamiliar).reason == "unfamiliar"
    weak[200:203, 100:103] = 100  # One pixel of evidence: below zero, above the threshold.
    finding = inspector.inspect(weak)
    assert (finding.verdict, finding.reason, len(finding.defects)) == ("review", "unsure", 1)


def test_distinct_speck_does_not_stand_in_for_a_faint_stain(create_inspector):
    frame = np.random.default_rng(0).normal(140, 1.5, (SIDE, SIDE))
    frame[100:180, 100:180] -= 8
    frame[138:143, 138:143] = 75
    inspector = create_inspector('[[rule]]\nname = "large"\nmin_length_px = 20')
    assert inspector.inspect(frame.astype(np.uint8)).verdict in ("reject", "review")


def test_defect_list_is_capped_and_an_overflow_never_passes(create_inspector):
    inspector = create_inspector('[[rule]]\nname = "any number"\nmax_count = 99')
    for count, verdict in [(32, "pass"), (33, "reject")]:
        frame = np.full((SIDE, SIDE), 170, np.uint8)
        for index in range(count):
            cv2.circle(frame, (30 + index % 6 * 50, 30 + index // 6 * 50), 4, 100, -1)
        finding = inspector.inspect(frame)
        assert (finding.verdict, len(finding.defects)) == (verdict, 32)
    assert finding.reason == "too_many_defects"


@pytest.mark.parametrize(("label", "verdict"), [("", "reject"), ('label = "anomaly"', "pass")])
def test_unnamed_anomaly_is_tolerated_only_explicitly(create_inspector, label, verdict):
    model = create_spot_model(names=("good", "anomaly", "chip"))
    inspector = create_inspector(f'[[rule]]\nname = "one"\nmax_count = 1\n{label}', model)
    assert inspector.inspect(render(PORES[0])).verdict == verdict


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        (
            '"pore"\nmax',
            '"poer"\nmax',
            "line 9: The model has no defect 'poer'. It has: pore, chip",
        ),
        ('"pore"\nzone', '"good"\nzone', "line 3: The model has no defect 'good'"),
        ('zone = "seal"', 'zone = "Seal"', "line 4: There is no zone 'Seal'"),
        ("max_count", "maxcount", "line 10: .*unknown field `maxcount`"),
        ("= 0.6", "= nan", "line 5: .*min_length_mm"),
        ("= 0.6", "= 0,6", "line 5"),
        ("= 2", "= -1", "line 10: .*max_count"),
        ('name = "at most two pores"\n', "", "line 7: .*missing required field `name`"),
        ("at most two pores", "pore on the seal", "line 8: Two rules"),
        ("[zones]", "[zone]", "line 12: .*unknown field `zone`"),
        (", [160, 150], [70, 150]", "", "line 13: .*at least three"),
        (
            "[[70, 90], [160, 90], [160, 150], [70, 150]]",
            "[[400, 0], [500, 0], [500, 9]]",
            "line 13",
        ),
        (RULES, "", "missing required field `rule`"),
    ],
)
def test_rules_error_names_its_line(create_inspector, old, new, message):
    with pytest.raises(UserError, match=message):
        create_inspector(RULES.replace(old, new))


def test_rules_that_need_a_scale_or_sizes_are_refused_without_them(create_inspector, model):
    with pytest.raises(UserError, match="line 5: `min_length_mm` needs a camera file with a scale"):
        create_inspector(correction=None)
    for unable in (load_model(model), create_spot_model(offsets=UNSET)):
        with pytest.raises(UserError, match="line 3: `max_count` needs a model that measures"):
            create_inspector('[[rule]]\nname = "one"\nmax_count = 1', unable)
    classifier = create_inspector(
        '[[rule]]\nname = "no rust"\nlabel = "rust"', load_model(model), None
    )
    finding = classifier.inspect(draw_part("rust"))
    [defect] = finding.defects
    assert (finding.rule, defect.box, defect.length_px) == ("no rust", finding.box, None)


def test_zones_and_boxes_are_in_frame_pixels_under_a_region(create_inspector):
    camera = CameraFile(width=SIDE, height=SIDE, mm_per_px=0.05, region=Region(50, 60, 220, 200))
    inspection = create_inspector(correction=Correction(camera)).examine(render(Spot(85, 140, 7)))
    [defect] = inspection.finding.defects
    assert defect.zone == "seal" and defect.box == pytest.approx((82, 137, 7, 7), abs=1)
    assert np.subtract(defect.box, defect.image_box).tolist() == [50, 60, 0, 0]
    assert tuple(overlay(inspection)[90 - 60, 150 - 50]) == ZONE_BGR


def test_batch_keeps_cameras_apart(create_inspector, tmp_path):
    inspector, frame = create_inspector(), render(PORES[0])
    with_rules = CameraState(SCALED, load_rules(tmp_path / "rules.toml"))
    frames = [frame, frame[:99], np.zeros_like(frame), frame, render()]
    cameras = [with_rules, with_rules, with_rules, CameraState(), CameraState()]
    findings = [inspection.finding for inspection in inspector.inspect_batch(frames, cameras)]
    assert [f.reason or f.verdict for f in findings] == [
        "pass",
        "resolution",
        "flat",
        "reject",
        "pass",
    ]


@pytest.mark.parametrize("tail_class", [1, 2])
def test_tolerated_spot_does_not_hide_weaker_evidence_attached_to_it(
    create_inspector, tmp_path, tail_class
):
    create_inspector('[[rule]]\nname = "one pore"\nlabel = "pore"\nmax_count = 1')
    metadata = create_spot_model().metadata
    rules = RuleEvaluator(load_rules(tmp_path / "rules.toml"), metadata, None)
    frame = CorrectedFrame(cv2.circle(np.full((SIDE, SIDE), 170, np.uint8), (86, 86), 7, 100, -1))
    evidence = np.full((3, SIDE // 4, SIDE // 4), -8, np.float32)
    evidence[0], evidence[1, 20:23, 20:23] = 0, 50

    def get_verdict():
        prediction = Prediction(evidence.max((1, 2)).tolist(), 0, evidence)
        return interpret_prediction(prediction, frame, metadata, rules).finding.verdict

    assert get_verdict() == "pass"
    # A long scratch without contrast, or a small area of another class.
    evidence[tail_class, 21, 23 : 70 if tail_class == 1 else 24] = 10
    assert get_verdict() == "reject"


@pytest.mark.parametrize("has_outlines", [False, True])
@pytest.mark.parametrize("dash_starts", [range(56, 200, 12), [126]], ids=["dashed", "one speck"])
def test_visible_pieces_of_a_long_defect_are_not_tolerated(tmp_path, has_outlines, dash_starts):
    (tmp_path / "rules.toml").write_text('[[rule]]\nname = "long"\nmin_length_px = 20')
    metadata = create_spot_model(has_outlines).metadata
    rules = RuleEvaluator(load_rules(tmp_path / "rules.toml"), metadata, None)
    image = np.random.default_rng(0).normal(128, 3, (256, 256))
    evidence = np.full((3, 64, 64), -8, np.float32)
    evidence[0] = 0
    evidence[1, 31:33, min(26, dash_starts[0] // 4) : max(38, dash_starts[-1] // 4 + 2)] = 5
    for x in dash_starts:
        image[126:130, x : x + 7] -= 80
    prediction = Prediction(evidence.max((1, 2)).tolist(), 0, evidence)
    frame = CorrectedFrame(image.astype(np.uint8))
    assert interpret_prediction(prediction, frame, metadata, rules).finding.verdict != "pass"


def test_coarse_map_sizes_distinct_spots_and_never_bounds_other_defects(tmp_path):
    (tmp_path / "rules.toml").write_text('[[rule]]\nname = "any"\nmax_count = 9')
    metadata, spots = create_spot_model().metadata, [Spot(88, 110, 12), Spot(118, 116, 24)]
    rules = RuleEvaluator(load_rules(tmp_path / "rules.toml"), metadata, None)
    evidence = np.zeros((3, SIDE // 4, SIDE // 4), np.float32)
    evidence[1], evidence[2] = 60 - 4 * np.hypot(*(np.indices(evidence.shape[1:]) - 27)), -99
    prediction = Prediction(evidence.max((1, 2)).tolist(), 0, evidence)
    distinct, invisible = (
        interpret_prediction(prediction, CorrectedFrame(frame), metadata, rules).finding
        for frame in (render(*spots), render())
    )
    assert sorted(d.length_px for d in distinct.defects) == pytest.approx([12, 24], abs=2)
    assert (invisible.verdict, invisible.reason) == ("reject", "unmeasured")


def test_diffuse_defect_is_not_sized_by_its_darkest_point():
    image = np.random.default_rng(0).normal(160, 2, (SIDE, SIDE))
    image[94:126, 94:126] -= 25
    image[108:112, 108:112] -= 90
    evidence = np.zeros((3, SIDE // 4, SIDE // 4), np.float32)
    evidence[1], evidence[2] = 60 - 6 * np.hypot(*(np.indices(evidence.shape[1:]) - 27)), -99
    prediction = Prediction(evidence.max((1, 2)).tolist(), 0, evidence)
    frame, metadata = CorrectedFrame(image.astype(np.uint8)), create_spot_model().metadata
    [defect] = interpret_prediction(prediction, frame, metadata, None).finding.defects
    assert defect.length_px > 30
