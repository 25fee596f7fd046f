"""Runs the manual's Structured Text examples, so that the tests' PLC is the one that users copy.

It implements only as much of the language as the examples use, with one statement on each line.
"""

import re
import time

from tests.support.plc_process import OUTPUT_NAMES
from tests.support.tiny_model import ROOT

TRANSLATIONS = [
    (r"\(\*.*?\*\)|\bEND_\w+|;|COP\(.*\)", ""),
    (r"CPS\((\w+)\[0\], (\w+)\[0\], (\d+)\)", r"\2 := \1[:\3]"),
    (r"TONR\((\w+)\)", r"\1.DN := \1(\1.TimerEnable, \1.PRE / 1000)"),
    (r"T#(\d+)MS", r"\1 / 1000"),
    (r"T#(\d+)S", r"\1"),
    (r" = ", " == "),
    (r" := ", " = "),
    (r"\bELSIF\b", "elif"),
    (r" THEN\b", ":"),
    (r"\bELSE\b", "else:"),
    (r"\bMOD\b", "%"),
    (r"\b(IF|AND|OR|NOT)\b", lambda match: match[0].lower()),
]


class RisingEdge:
    Q = _last = False

    def __call__(self, CLK):
        self.Q, self._last = CLK and not self._last, CLK


class OnDelay:
    Q, _start_time = False, None

    def __call__(self, IN, PT):
        self._start_time = (self._start_time or time.monotonic()) if IN else None
        self.Q = IN and time.monotonic() - self._start_time >= PT
        return self.Q


TYPES = {"BOOL": bool, "UINT": int, "TIME": float, "R_TRIG": RisingEdge, "TON": OnDelay}


def _translate_to_python(text: str) -> str:
    for pattern, replacement in TRANSLATIONS:
        text = re.sub(pattern, replacement, text)
    return text


def _read_example(page: str) -> str:
    return re.search(r"```iecst\n(.*?)```", (ROOT / "docs" / page).read_text(), re.S)[1]


class PlcProgram:
    """The function block of docs/plc.md."""

    def __init__(self) -> None:
        declarations, _, body = _read_example("plc.md").rpartition("END_VAR")
        self._body, self.variables = compile(_translate_to_python(body), "example", "exec"), {}
        pattern = r"(\w[\w, ]*) : (\w+)(?: := (.*?))?;"
        for names, type_name, initial in re.findall(pattern, declarations):
            for name in names.split(", "):
                value = eval(_translate_to_python(initial)) if initial else TYPES[type_name]()
                self.variables[name] = value

    def run_scan(self, registers: dict[str, int], **inputs: object) -> dict:
        for name in ("ready", "heartbeat", "result_valid", "verdict", "result_id"):
            inputs[name.title().replace("_", "")] = registers[name]
        self.variables |= inputs
        exec(self._body, {}, self.variables)
        return self.variables


class LogixProgram:
    """The routine of docs/ethernet-ip.md, with the interface of `PlcProgram`."""

    def __init__(self) -> None:
        self._source = _translate_to_python(_read_example("ethernet-ip.md"))
        self.variables = dict.fromkeys(["LastHeartbeat", "LastPart", "Pass", "Reject"], 0)
        self.variables |= {"InspectIn": [0] * 27}
        self.variables |= {"ResultTimer": OnDelay(), "HeartbeatTimer": OnDelay()}

    def run_scan(self, registers: dict[str, int], Timeout=1.5, **inputs: object) -> dict:
        self.variables |= inputs | {"InspectOut": [registers[name] for name in OUTPUT_NAMES]}
        exec(self._source.replace("1500", str(1000 * Timeout)), {}, self.variables)
        return self.variables | {"Trigger": self.variables["InspectIn"][3]}
