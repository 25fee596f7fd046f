"""The defect rules file. Every error names the line that caused it."""

import re
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any, TypeVar

import msgspec

from edge_runtime.common.files import compute_digest, read_limited
from edge_runtime.errors import UserError

FORMAT = 1
MAX_FILE_BYTES = 2**20

T = TypeVar("T")
Name = Annotated[str, msgspec.Meta(min_length=1, max_length=64)]
Limit = Annotated[float, msgspec.Meta(gt=0, le=1e9)]
Coordinate = Annotated[float, msgspec.Meta(ge=-1e5, le=1e5)]
Polygon = Annotated[list[tuple[Coordinate, Coordinate]], msgspec.Meta(min_length=3, max_length=999)]


class Rule(msgspec.Struct, frozen=True, forbid_unknown_fields=True):
    """More than `max_count` defects of `label` in `zone` that reach a minimum size are a reject."""

    name: Name
    label: Name | None = None
    zone: Name | None = None
    min_length_mm: Limit | None = None
    min_area_mm2: Limit | None = None
    min_length_px: Limit | None = None
    min_area_px: Limit | None = None
    max_count: Annotated[int, msgspec.Meta(ge=0)] = 0

    @property
    def limits(self) -> dict[str, float]:
        """The minimum sizes that are set, by key."""
        values = msgspec.structs.asdict(self)
        return {key: value for key, value in values.items() if key.startswith("min_") and value}


class _Document(msgspec.Struct, forbid_unknown_fields=True):
    rule: Annotated[list[dict[str, Any]], msgspec.Meta(min_length=1, max_length=200)]
    zones: dict[Name, Any] = {}
    format: Annotated[int, msgspec.Meta(ge=1, le=FORMAT)] = FORMAT


@dataclass(frozen=True)
class DefectRules:
    path: Path
    content: bytes
    digest: str
    rules: list[Rule]
    zones: dict[str, Polygon]
    """In the pixels of the raw frame, with the part in its reference pose."""

    def create_error(self, problem: str, key: str, rule_index: int | None = None) -> UserError:
        """An error about `key`, in the rule at `rule_index` or outside the rules."""
        lines = self.content.decode("utf-8-sig").split("\n")
        pattern = re.compile(rf"""([^#]*[{{,.])?[\s\["']*{re.escape(key)}["'\s]*[=\]]""")
        index, rule_count, current_rule = 0, 0, None
        for line_index, line in enumerate(lines):
            if re.match(r"\s*\[\[\s*rule\s*]]", line):
                current_rule, rule_count = rule_count, rule_count + 1
                index = line_index if current_rule == rule_index else index
            elif line.lstrip().startswith("["):
                current_rule = None
            if key and pattern.match(line) and (current_rule == rule_index or not rule_count):
                index = line_index
                break
        return UserError(f"{self.path}, line {index + 1}: {problem}")


def load_rules(path: Path | str) -> DefectRules:
    """Read a rules file. `Inspector` checks it against the model and the camera file."""
    path = Path(path)
    try:
        content = read_limited(path, MAX_FILE_BYTES)
        values = msgspec.toml.decode(content.decode("utf-8-sig"))
    except OSError as error:
        raise UserError(f"Cannot read the rules file {path}: {error.strerror}.") from error
    except (UnicodeError, msgspec.DecodeError, RecursionError) as error:
        raise UserError(f"{path} is not TOML in UTF-8: {error}.") from error
    file = DefectRules(path, content, compute_digest(content), [], {})

    def convert(value: Any, kind: type[T], hint: str, key: str = "", index: int | None = None) -> T:
        try:
            return msgspec.convert(value, kind)
        except msgspec.ValidationError as error:
            match = re.search(r"(?:unknown field `|`\$\.)([^`\[]+)", str(error))
            raise file.create_error(
                f"{error}. {hint}", match[1] if match else key, index
            ) from error

    document = convert(values, _Document, "The file holds [[rule]] tables and one [zones] table.")
    for name, points in document.zones.items():
        hint = f"Zone {name!r} needs at least three [x, y] corners."
        file.zones[name] = convert(points, Polygon, hint, name)
    for index, table in enumerate(document.rule):
        rule = convert(table, Rule, f"A rule has: {', '.join(Rule.__struct_fields__)}.", "", index)
        if rule.zone is not None and rule.zone not in file.zones:
            problem = (
                f"There is no zone {rule.zone!r}. [zones] has: {', '.join(file.zones) or 'none'}."
            )
            raise file.create_error(problem, "zone", index)
        if rule.name in [other.name for other in file.rules]:
            raise file.create_error(f"Two rules have the name {rule.name!r}.", "name", index)
        file.rules.append(rule)
    return file
