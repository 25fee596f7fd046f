"""Makes ONNX Runtime wait while the file `hang` exists, in any Python with this on its path.

If the file says `permanent`, the call never returns, like one into a driver that has crashed.
The file `error` makes one call raise, or every later call if it says `permanent`.
"""

import threading
import time
from contextlib import suppress
from pathlib import Path

import onnxruntime

run = onnxruntime.InferenceSession.run


errors = []


def run_with_faults(*arguments):
    with suppress(FileNotFoundError):
        errors.append(Path("error").read_text())
        Path("error").unlink()
    if errors and (errors[0] == "permanent" or errors.pop()):
        raise RuntimeError("CUDA failure 700: an illegal memory access was encountered")
    with suppress(FileNotFoundError):
        while Path("hang").read_text() != "permanent":
            time.sleep(0.01)
        Path("hang").unlink()
        threading.Event().wait()
    return run(*arguments)


onnxruntime.InferenceSession.run = run_with_faults
