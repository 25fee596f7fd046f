"""`edge-calibrate camera`, `capture` and `correct`."""

import re
from functools import partial
from operator import lt
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from typer import Argument, BadParameter, Option, echo

from edge_runtime.cli import command_context
from edge_runtime.cli.options import CameraFileOption, CameraOption, SourceOption

if TYPE_CHECKING:
    from edge_runtime.camera.camera_file import Region

DEFAULT_FILE = Path("camera.json")


def _require_source(camera: str | None, source: str | None) -> None:
    if bool(camera) == bool(source):
        raise BadParameter("Give either --camera 0 or --source DIRECTORY/VIDEO/URL/PIPELINE.")


def _parse_integers(text: str, example: str, minimums: tuple[int, ...]) -> list[int]:
    """Parse one integer for each of `minimums`, which is its lower limit."""
    values = [int(n) if n.strip().isdecimal() else -1 for n in re.split("[,x×]", text.lower())]
    if len(values) != len(minimums) or max(values) > 99_999 or any(map(lt, values, minimums)):
        raise BadParameter(f"Got {text}; expected something like {example}.")
    return values


def _parse_region(text: str, option: str) -> "Region":
    from edge_runtime.camera.camera_file import Region

    return Region(*_parse_integers(text, f"{option} 100,50,640,480", (0, 0, 1, 1)))


def _parse_scale(text: str, has_chessboard: bool) -> tuple[float, list[float]]:
    """Return a length in millimetres and what it spans; see `KnownLength`."""
    number = r"\d+(?:\.\d*)?|\.\d+"
    if re.fullmatch(
        r"N(mm)?(=N(px)?|=N,N,N,N)?".replace("N", f"(?:{number})"), text.replace(" ", "")
    ):
        length_mm, *span = map(float, re.findall(number, text))
        is_valid = span[:2] != span[2:] and any(span) if span else has_chessboard
        if length_mm and is_valid:
            return length_mm, span
    raise BadParameter(
        f"Got --scale {text}; expected a length and its pixels (40mm=812px), a length and its "
        "ends (40mm=X1,Y1,X2,Y2), or a square's side (25mm) together with --chessboard."
    )


def set_up_camera(
    camera: CameraOption = None,
    source: SourceOption = None,
    out: Annotated[
        Path, Option(dir_okay=False, help="The camera file; one that exists is updated.")
    ] = DEFAULT_FILE,
    model: Annotated[
        Path | None, Option(help="Compare exposure and focus with this model's training images.")
    ] = None,
    roi: Annotated[
        str | None, Option(metavar="X,Y,W,H", help="The region of the raw frame to inspect.")
    ] = None,
    blank: Annotated[
        Path | None, Option(exists=True, file_okay=False, help="Raw frames of a plain sheet.")
    ] = None,
    chessboard: Annotated[
        Path | None, Option(exists=True, file_okay=False, help="Raw frames of a chessboard.")
    ] = None,
    corners: Annotated[str, Option(metavar="CxR", help="The board's inner corners.")] = "9x6",
    scale: Annotated[
        str | None,
        Option(
            metavar="LENGTH",
            help="40mm=812px, 40mm=X1,Y1,X2,Y2, or 25mm for a square of the --chessboard.",
        ),
    ] = None,
    locate: Annotated[
        bool, Option("--locate", help="Align every part to the pose that the first frame shows.")
    ] = False,
    part: Annotated[
        str | None,
        Option(metavar="X,Y,W,H", help="The part to locate, if the background is not plain."),
    ] = None,
    ignore: Annotated[
        list[str] | None,
        Option(metavar="X,Y,W,H|MASK", help="An area not to inspect; white in a mask. Repeatable."),
    ] = None,
    exposure: Annotated[
        float | None,
        Option(min=0, max=1e12, help="In 0.1 ms on USB, ns on CSI, µs on GenICam."),
    ] = None,
    gain: Annotated[float | None, Option(min=0, max=1e6, help="In the driver's units.")] = None,
    resolution: Annotated[str | None, Option(metavar="WxH", help="Such as 1280x720.")] = None,
    pixel_format: Annotated[str | None, Option(help="Such as YUYV, MJPG or Mono12.")] = None,
    frame_rate: Annotated[float | None, Option(min=0.001, max=1e6, help="In Hz.")] = None,
    offset: Annotated[
        str | None, Option(metavar="X,Y", help="GenICam: the origin of the sensor's region.")
    ] = None,
    trigger_source: Annotated[
        str | None, Option(help="GenICam: Off, Software, or an input such as Line1.")
    ] = None,
    feature: Annotated[
        list[str] | None,
        Option(metavar="NAME=VALUE", help="A GenICam feature; repeatable. Replaces earlier ones."),
    ] = None,
    bits: Annotated[int | None, Option(min=9, max=16, help="Bits in use in 16-bit frames.")] = None,
) -> None:
    """Set a camera up, measure its light, lens, scale and part, and write the camera file."""
    _require_source(camera, source)
    size = (
        _parse_integers(resolution, "--resolution 1280x720", (1, 1)) if resolution else [None, None]
    )
    length = _parse_scale(scale, chessboard is not None) if scale else None
    columns, rows = _parse_integers(corners, "--corners 9x6", (3, 3))
    with command_context(extra="cpu"):
        from calibration.camera.sampling import open_frames
        from calibration.camera.workflow import CameraRequest, KnownLength, calibrate_camera
        from edge_runtime.camera.controls import Controls
        from edge_runtime.model.model_file import load_model

        if pixel_format and len(pixel_format) <= 4:  # A V4L2 code; GenICam names are mixed-case.
            pixel_format = pixel_format.upper()
        origin = _parse_integers(offset, "--offset 16,8", (0, 0)) if offset else [None, None]
        controls = Controls(
            width=size[0],
            height=size[1],
            pixel_format=pixel_format,
            exposure=exposure,
            gain=gain,
            frame_rate=frame_rate,
            offset_x=origin[0],
            offset_y=origin[1],
            trigger_source=trigger_source,
            features=tuple(feature or ()),
        )
        request = CameraRequest(
            controls=controls,
            region=_parse_region(roi, "--roi") if roi else None,
            blank=blank,
            chessboard=chessboard,
            board=(columns, rows),
            bits=bits,
            scale=KnownLength(*length) if length else None,
            locate=locate or part is not None,
            part_box=_parse_region(part, "--part") if part else None,
            ignore=[
                _parse_region(area, "--ignore") if re.fullmatch(r"[-\d, x]+", area) else Path(area)
                for area in ignore or []
            ],
        )
        metadata = load_model(model).metadata if model else None
        report = calibrate_camera(partial(open_frames, camera, source), request, metadata, out)
        echo("\n".join(report))


def capture_images(
    out: Annotated[Path, Argument(file_okay=False, help="A new directory for the frames.")],
    camera: CameraOption = None,
    source: SourceOption = None,
    camera_file: CameraFileOption = None,
    count: Annotated[int, Option(min=1, help="How many frames.")] = 20,
    every_ms: Annotated[int, Option(min=0, help="The time between a camera's frames.")] = 1000,
) -> None:
    """Save raw frames, with the camera set as its camera file says but nothing corrected."""
    _require_source(camera, source)
    with command_context(extra="cpu"):
        from calibration.camera.capture import capture_frames
        from calibration.camera.sampling import open_frames
        from edge_runtime.camera.camera_file import load_camera_file
        from edge_runtime.camera.controls import NO_CONTROLS

        controls = load_camera_file(camera_file).controls if camera_file else NO_CONTROLS
        saved_count = capture_frames(
            open_frames(camera, source, controls), out, count, every_ms / 1000
        )
        echo(f"Saved {saved_count} frames in {out}.")


def correct_images(
    raw: Annotated[Path, Argument(exists=True, help="A directory of raw images, or a data set.")],
    out: Annotated[Path, Argument(file_okay=False, help="A new directory for the copies.")],
    camera_file: CameraFileOption = DEFAULT_FILE,
) -> None:
    """Write lossless copies of raw images, corrected exactly as a station would, to train on."""
    with command_context(extra="cpu"):
        from calibration.camera.corrected_copies import correct_directory
        from edge_runtime.camera.correction import load_correction

        count = correct_directory(raw, out, load_correction(camera_file or DEFAULT_FILE))
        echo(f"Wrote {count} corrected images to {out}.")
