"""Parses a live source's text into an address for its driver and a name without credentials."""

import logging
import re
from dataclasses import dataclass, replace
from fractions import Fraction
from pathlib import Path
from urllib.parse import quote

import cv2

from edge_runtime.camera.controls import GENICAM_CONTROLS, NO_CONTROLS, Controls
from edge_runtime.errors import UserError

log = logging.getLogger(__name__)

NETWORK_ELEMENT = re.compile(r"://|\b(rtsp|rtp|rtmp2?|udp|tcp\w+|srt\w*|\w+http)src\b")
LOCAL_SENDER = re.compile(r"(tcp|udp)://(127(\.\d+){3}|localhost|\[::1\]):")
"""A raw socket on loopback, which no camera or relay server offers."""
APPSINK = "appsink max-buffers=1 drop=true sync=false"
SINK = f"videoconvert ! video/x-raw,format=BGR ! {APPSINK}"
ARGUS = (
    "nvarguscamerasrc sensor-id={sensor}{properties} ! video/x-raw(memory:NVMM),format=NV12{size}"
    " ! nvvidconv ! video/x-raw,format=BGRx ! " + SINK
)


@dataclass(frozen=True)
class Target:
    address: str
    name: str
    controls: Controls = NO_CONTROLS
    """The values that the driver must read back."""
    serial: str | None = None
    """Set for a GenICam camera."""

    @property
    def is_genicam(self) -> bool:
        return self.serial is not None

    @property
    def may_contain_password(self) -> bool:
        return is_network_stream(self.address) or bool(re.search("-pw|pass", self.address))


def is_url(text: str) -> bool:
    return bool(re.match(r"\w+://", text))


def is_pipeline(text: str) -> bool:
    return "!" in text and not is_url(text)


def is_device(text: str) -> bool:
    return not is_url(text) and not is_pipeline(text)


def is_network_stream(text: str) -> bool:
    return not is_device(text) and bool(NETWORK_ELEMENT.search(text))


def require_stream_delay(text: str, trigger_delay_ms: int | None) -> None:
    """Reject a triggered network stream whose constant delay has not been measured."""
    if trigger_delay_ms is not None or not is_network_stream(text):
        return
    advice = "Measure it with `edge-ctl delay --source URL`, and include it in --trigger-delay-ms."
    if not LOCAL_SENDER.match(text):
        raise UserError(
            f"{get_public_name(text)} is a network stream of unknown delay, so a frame from before "
            f"a trigger could answer it. {advice}"
        )
    log.warning(
        "The delay of the local sender at %s is taken as 0. %s", get_public_name(text), advice
    )


def parse_target(text: str, controls: Controls = NO_CONTROLS) -> Target:
    """Parse a camera's index or device path, csi:N, genicam:SERIAL, a URL or a pipeline."""
    if text.startswith("genicam:"):
        if not (serial := text.removeprefix("genicam:").strip()):
            raise UserError("genicam: needs a serial number; `edge-ctl doctor` lists the cameras.")
        return Target(text, text, controls, serial)
    if names := [name for name in controls.get_set_values() if name in GENICAM_CONTROLS]:
        raise UserError(
            f"Cannot set {', '.join(names)} on {get_public_name(text)}: only a genicam: camera "
            "has them. Use a camera file without them."
        )
    if text.startswith("csi:"):
        if not re.fullmatch(r"csi:[0-9]+", text):
            raise UserError(f"{text} is not a CSI camera. Give the sensor's number, as in csi:0.")
        return _build_argus_target(text, controls)
    if is_pipeline(text) and "appsink" not in text:
        raise UserError(f"The pipeline {get_public_name(text)} must end in appsink.")
    if controls.get_set_values() and not is_device(text):
        raise UserError(
            f"Cannot set {controls} on {get_public_name(text)}. Configure a network camera on its "
            "web page and a pipeline in its text, and use a camera file without controls."
        )
    return Target(text, get_public_name(text), controls)


def require_true_timestamps(text: str) -> None:
    """OpenCV reports the pipeline's position as the timestamp, which is ahead of queued frames."""
    sink = text.rpartition("appsink")[2].lower()
    patterns = r"\bdrop\s*=\s*(true|yes|1)\b", r"\bsync\s*=\s*(false|no|0)\b"
    if is_pipeline(text) and not all(re.search(pattern, sink) for pattern in patterns):
        raise UserError(
            f"In {get_public_name(text)}, a frame from before a trigger could answer it. "
            f"End the pipeline in `{APPSINK}`."
        )


def find_stable_path(text: str, devices: Path = Path("/dev")) -> str | None:
    """Return the link that still names a camera after replugging, when its index may change."""
    if not (match := re.fullmatch(r"(?:/dev/video)?([0-9]+)", text)):
        return None
    device = (devices / f"video{int(match[1])}").resolve()
    # By USB port first: two cameras of one model often have the same id.
    links = [*sorted(devices.glob("v4l/by-path/*")), *sorted(devices.glob("v4l/by-id/*"))]
    return next((str(link) for link in links if link.resolve() == device), None)


def adapt_target(target: Target) -> Target:
    """Return the target in the form that the installed OpenCV reads correctly."""
    has_gstreamer = cv2.videoio_registry.hasBackend(cv2.CAP_GSTREAMER)
    if is_pipeline(target.address) and not has_gstreamer:
        raise UserError(
            f"{target.name} needs GStreamer, which pip's builds of OpenCV lack. Use the system's "
            "OpenCV (JetPack's, or Debian's python3-opencv); see docs/sources.md."
        )
    if is_url(target.address) and cv2.__version__.startswith("4."):
        if has_gstreamer and target.address.startswith(("rtsp", "http")):
            return _wrap_in_gstreamer(target)
        log.warning(
            "If %s changes resolution while connected, this OpenCV can deliver garbled frames "
            "unnoticed. Use OpenCV 5 or a GStreamer pipeline; see docs/sources.md.",
            target.name,
        )
    return target


def _wrap_in_gstreamer(target: Target) -> Target:
    """A pipeline reports a change of resolution, which the FFmpeg backend hides."""
    uri = quote(target.address, safe="%/:?#[]@&=+$,;~")
    # A Jetson's hardware decoders give memory that videoconvert cannot read.
    return replace(target, address=f'uridecodebin force-sw-decoders=true uri="{uri}" ! {SINK}')


def _build_argus_target(name: str, controls: Controls) -> Target:
    """Argus takes its settings in the pipeline, and only the size can be read back."""
    if controls.pixel_format not in (None, "NV12"):
        raise UserError(f"{name} delivers NV12, not {controls.pixel_format}. Leave the format out.")
    properties = " tnr-mode=0"  # Temporal noise reduction blends one part into the next.
    if (exposure := controls.exposure) is not None:
        properties += f' exposuretimerange="{exposure:.0f} {exposure:.0f}"'
    if (gain := controls.gain) is not None:
        properties += f' gainrange="{gain:g} {gain:g}" ispdigitalgainrange="1 1"'
    size = Controls(controls.width, controls.height)
    caps = "".join(f",{side}={pixels}" for side, pixels in size.get_set_values().items())
    if controls.frame_rate:
        rate = Fraction(controls.frame_rate).limit_denominator(1001)
        caps += f",framerate={rate.numerator}/{rate.denominator}"
    pipeline = ARGUS.format(sensor=name.removeprefix("csi:"), properties=properties, size=caps)
    return Target(pipeline, name, size)


def get_public_name(text: str) -> str:
    """Name a URL without its user, password or parameters, and a pipeline by its first element."""
    if is_pipeline(text):
        return "gstreamer:" + re.split(r"[\s!]", text.strip())[0]
    scheme, slashes, rest = text.partition("://")
    user, _, location = (rest if slashes else text).rpartition("@")
    if re.search("[?=]", user):  # The @ ends a password or lies in a parameter: show neither side.
        location = "..."
    elif slashes:  # Some cameras take the password in the path, as in /user=a&password=b.
        location = re.split(r"\?|/[^/?]*=", location)[0]
    return f"{scheme}://{location}" if slashes else location
