"""Thread priorities that favour inference over background work."""

import os
import sys

import cv2

NICENESS = 10
SWITCH_INTERVAL_S = 0.0005
"""The longest that another thread's Python code keeps the inspection loop waiting."""


def prioritize_inspection() -> None:
    """Configure the process for short frame times."""
    sys.setswitchinterval(SWITCH_INTERVAL_S)
    # OpenCV's threads spin after each call, just as the network needs their cores.
    cv2.setNumThreads(max(1, cv2.getNumberOfCPUs() // 2))


def lower_priority() -> None:
    """Lower this thread's priority. The network stalls when one of its threads loses a core."""
    if sys.platform == "linux":  # Elsewhere this would slow the whole process.
        os.nice(NICENESS)
