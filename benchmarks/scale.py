"""The label audit of 100,000 feature vectors: python -m benchmarks.scale"""

import resource
import time

import numpy as np

from benchmarks.datasets import corrupt
from benchmarks.figures import markdown
from trainer.labels.audit import audit_labels


def measure_audit(count: int = 100_000, features: int = 2048, classes: int = 6) -> None:
    """Synthetic classes in 32 dimensions, spread over all the features, with added noise."""
    random = np.random.default_rng(0)
    labels = random.integers(classes, size=count)
    embeddings = random.normal(size=(classes, 32))[labels] + random.normal(size=(count, 32))
    vectors = random.standard_normal((count, features), np.float32)
    vectors += embeddings.astype(np.float32) @ random.standard_normal((32, features), np.float32)
    noisy, start_time = corrupt(labels, "symmetric-50", 0)[0], time.perf_counter()
    result = audit_labels(vectors, np.eye(classes)[noisy], np.arange(count))
    seconds, peak = (
        time.perf_counter() - start_time,
        resource.getrusage(resource.RUSAGE_SELF).ru_maxrss,
    )
    row = [
        count,
        f"{seconds:.0f}",
        f"{peak * 1024 / 1e6:.0f}",
        f"{np.mean(result.predicted_labels == labels):.2%}",
    ]
    print(markdown(["Vectors", "Seconds", "Peak MB", "Right after the audit"], [row]))


if __name__ == "__main__":
    measure_audit()
