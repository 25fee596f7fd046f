"""The gate on a network that INT8 breaks: the fast MobileNetV3 that benchmarks.frame_time leaves.

python -m benchmarks.gate
"""

import logging

from benchmarks.datasets import WORK, neu
from benchmarks.figures import markdown
from edge_runtime import load_model, read_image
from edge_runtime.model.input_spec import to_model_input
from edge_runtime.model.model_file import FAST_FILE
from export import Gate, int8_variant
from export.precision import SCHEMES


def main() -> None:
    data, model = neu(), load_model(WORK / "neu_symmetric-50_0" / FAST_FILE)
    train, test = data.folds[0]
    sample, tiles = (
        [to_model_input(read_image(data.paths[row]), model.metadata.input) for row in rows]
        for rows in (train[:: len(train) // 96], test)
    )
    gate = Gate(model, tiles, [data.classes[label] for label in data.labels[test]], lambda m: m)
    outcomes = {"FP32": gate.baseline}
    outcomes |= {f"INT8, {target}": int8_variant(gate, sample, target) for target in SCHEMES}
    rows = [
        [name, f"{outcome.accuracy:.1%}", outcome.note, "; ".join(outcome.objections)]
        for name, outcome in outcomes.items()
    ]
    print(markdown(["", "Accuracy", "Last attempt", "Failures"], rows))


if __name__ == "__main__":
    logging.basicConfig(level=logging.INFO, format="%(message)s")
    main()
