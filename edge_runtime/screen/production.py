"""The production summary: yield, the Pareto chart of rejects, and defect positions."""

from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass, field
from itertools import accumulate
from typing import NamedTuple

from edge_runtime.protocol.messages import Box, Result, Verdict
from edge_runtime.protocol.replies import Hit, LotCounts
from edge_runtime.screen.shifts import compute_yield_percent
from edge_runtime.storage.camera_views import list_camera_views

PARETO_BARS = 7


class Totals:
    def __init__(self, lots: Iterable[LotCounts]) -> None:
        self.verdicts: Counter[Verdict] = Counter()
        self.rejects: Counter[str] = Counter()
        for counts in lots:
            self.verdicts.update(counts.verdicts)
            self.rejects.update(counts.rejects)
        self.yield_percent = compute_yield_percent(self.verdicts)


class ParetoBar(NamedTuple):
    label: str
    reject_count: int
    cumulative_percent: float


@dataclass
class DefectMap:
    background: Result | None = None
    """An archived view to draw on: a passed part if there is one."""
    points: list[tuple[str, float, float]] = field(default_factory=list)
    """Each defect's class and centre, in the pixels of the archived image."""


def compute_pareto(rejects: Counter[str]) -> list[ParetoBar]:
    """Return the classes in descending order of count; the rarest share the last bar."""
    counts = rejects.most_common()
    if len(counts) > PARETO_BARS:
        others = counts[PARETO_BARS - 1 :]
        counts[PARETO_BARS - 1 :] = [(f"{len(others)} others", sum(n for _, n in others))]
    totals = accumulate(count for _, count in counts)
    return [
        ParetoBar(label, count, 100 * total / rejects.total())
        for (label, count), total in zip(counts, totals, strict=True)
    ]


def list_image_boxes(view: Result) -> list[tuple[str, Box]]:
    """Return each defect's class and box, in the pixels of the archived image."""
    boxes = [(defect.label, defect.image_box or defect.box) for defect in view.defects]
    return boxes or ([(view.label or "", view.box)] if view.box else [])


def build_defect_maps(rejects: list[Hit], passes: list[Hit]) -> list[DefectMap]:
    """Return one map per product and camera that has defects and an image, fullest first."""
    maps: dict[tuple[str | None, str | None], DefectMap] = {}
    for hit in passes + rejects:
        for view in list_camera_views(hit.result):
            defect_map = maps.setdefault((view.product, view.camera), DefectMap())
            if hit.image and view.verdict != "fault" and defect_map.background is None:
                defect_map.background = view
            if view.verdict == "reject":
                defect_map.points += [
                    (label, x + width / 2, y + height / 2)
                    for label, (x, y, width, height) in list_image_boxes(view)
                ]
    drawable = [each for each in maps.values() if each.points and each.background]
    return sorted(drawable, key=lambda each: -len(each.points))
