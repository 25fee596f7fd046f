"""Commands that measure the product. docs/benchmarks.md holds their results."""

import os

os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")
