"""Reads and writes of a PLC's memory, which are not atomic for its program."""

import re
from itertools import pairwise

from hypothesis import given
from hypothesis import strategies as st

from edge_runtime.plc.polling import PAYLOAD_FIELDS, read_stable_inputs, write_outputs
from edge_runtime.plc.signals import (
    InputSignals,
    PlcInputs,
    PlcOutputs,
    ResultSignals,
    StatusSignals,
)
from tests.support.plc_process import OUTPUT_NAMES
from tests.support.tiny_model import ROOT

RESULTS = [
    ResultSignals(),
    ResultSignals(result_valid=1, verdict=100, result_id=1, class_code=1, result_serial=b"A"),
    ResultSignals(result_valid=1, verdict=200, result_id=2, class_code=2, result_serial=b"B"),
]


class InterruptedMemory:
    """Records what a PLC's program could see after each single value of each request."""

    def __init__(self, result):
        self.snapshots = [result]

    def write_result_valid(self, value):
        self._write_value("result_valid", value)

    def write_payload(self, values, serial):
        for name, value in zip([*PAYLOAD_FIELDS, "result_serial"], [*values, serial], strict=True):
            self._write_value(name, value)

    def _write_value(self, name, value):
        if name in ResultSignals._fields:
            self.snapshots.append(self.snapshots[-1]._replace(**{name: value}))


@given(st.sampled_from(RESULTS), st.lists(st.sampled_from(RESULTS), min_size=1, max_size=5))
def test_plc_never_sees_half_a_result(initial, results):
    memory = InterruptedMemory(initial)
    sequence = [PlcOutputs(InputSignals(), StatusSignals(), result) for result in results]
    for previous, outputs in pairwise([None, *sequence]):
        write_outputs(memory, outputs, previous)
        assert memory.snapshots[-1] == outputs.result
    assert all(snapshot in RESULTS for snapshot in memory.snapshots if snapshot.result_valid)


def test_edge_is_not_paired_with_previous_parts_data():
    class TornMemory:
        read_inputs = iter([PlcInputs(1, 0, 1, 0, b"A"), PlcInputs(2, 0, 1, 0, b"B")]).__next__

    assert read_stable_inputs(TornMemory, previous_trigger=0) == (2, 0, 1, 0, b"B")


def test_manual_gives_the_layout_that_is_tested():
    block = (ROOT / "docs/s7.md").read_text().partition("STRUCT")[2].partition("END_STRUCT")[0]
    names = [name.lower() for name in re.findall(r"(\w+)(?:,| :)(?!=)", block)]
    inputs = ["signature", *PlcInputs._fields]
    assert names == [name.replace("_", "") for name in [*inputs, *OUTPUT_NAMES, "result_serial"]]
    row = re.search(r"^\| `InspectOut`.*", (ROOT / "docs/ethernet-ip.md").read_text(), re.M)[0]
    assert re.findall(r"`([a-z_0-9]+)`", row) == OUTPUT_NAMES == ["result_valid", *PAYLOAD_FIELDS]
