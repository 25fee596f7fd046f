"""Naming and opening sources, and recordings that are corrupt."""

import os
import subprocess

import cv2
import pytest
from hypothesis import given
from hypothesis import strategies as st

from edge_runtime import UserError
from edge_runtime.sources import open_camera, open_source
from edge_runtime.sources.target import get_public_name, parse_target


@pytest.mark.parametrize(
    ("text", "name"),
    [
        ("0", "0"),
        ("/dev/v4l/by-id/usb-cam", "/dev/v4l/by-id/usb-cam"),
        ("rtsp://cam:554/main", "rtsp://cam:554/main"),
        ("rtsp://admin:p@ss /w!d@cam/main", "rtsp://cam/main"),
        ("http://cam/video?user=a&pwd=secret", "http://cam/video"),
        ("http://cam/video?user=a@b&pwd=secret", "http://..."),
        ("rtsp://cam/user=admin_password=secret_channel=1.sdp", "rtsp://cam"),
        ("rtsp:/admin:secret@cam", "cam"),
        (' rtspsrc location=rtsp://cam user-pw="se ! cret" ! appsink', "gstreamer:rtspsrc"),
    ],
)
def test_public_names(text, name):
    assert get_public_name(text) == name


@given(
    st.text("@?/:=&! #a", max_size=6),
    st.text("@?/:=&! #a", max_size=6),
    st.sampled_from(["rtsp://u:{}@cam/x", "http://cam/x?pw={}", "src user-pw={} ! appsink"]),
)
def test_public_name_hides_password_with_any_punctuation(before, after, form):
    assert "SECRET" not in get_public_name(form.format(f"{before}SECRET{after}"))


def test_csi_names_an_argus_pipeline():
    target = parse_target("csi:1")
    assert target.name == "csi:1"
    assert target.address.startswith("nvarguscamerasrc sensor-id=1 tnr-mode=0 ! ")


@pytest.mark.parametrize(
    ("opener", "text", "message"),
    [
        (open_source, "absent", "absent does not exist"),
        (open_source, "0", "for a camera, use --camera"),
        (open_source, ".", "No images in"),
        (open_source, "rtspsrc user-pw=secret" + 50 * " ! queue", "^gstreamer:rtspsrc does not"),
        (open_camera, ".", "Give it as --source"),
        (open_camera, "csi:left", "as in csi:0"),
        (open_camera, "v4l2src ! fakesink", "must end in appsink"),
    ],
)
def test_wrong_source_is_explained(opener, text, message, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with pytest.raises(UserError, match=message):
        opener(text)


def test_pipeline_without_gstreamer_is_explained():
    if cv2.videoio_registry.hasBackend(cv2.CAP_GSTREAMER):
        pytest.skip("this OpenCV has GStreamer")
    with pytest.raises(UserError, match="csi:0 needs GStreamer"):
        open_camera("csi:0")


@pytest.mark.parametrize(
    "recording",
    [
        ["cut.avi", "-c:v", "mjpeg"],
        ["cut.mkv", "-c:v", "mjpeg"],
        ["cut.mp4", "-c:v", "mjpeg", "-movflags", "faststart"],
        ["live.mkv", "-c:v", "mjpeg", "-live", "1"],
        ["live.avi", "-c:v", "mjpeg", "-seekable", "0"],
    ],
    ids=lambda recording: recording[0],
)
def test_truncated_video_ends_in_fault_and_error(record, recording):
    path = record(*recording)
    complete = [frame.image for frame in open_source(str(path))]
    content = path.read_bytes()
    # The middle of the 21st frame's pixel data.
    scans = [at for at in range(len(content)) if content.startswith(b"\xff\xda\x00\x0c", at)]
    path.write_bytes(content[: scans[20] + 60])

    frames = []
    with pytest.raises(UserError, match=r"truncated after 2[01] frames"):
        for frame in open_source(str(path)):
            frames.append(frame)
    *intact, last = frames
    assert len(complete) == 50
    assert len(intact) in (19, 20)
    assert all((frame.image == complete[frame.number]).all() for frame in intact)
    assert (last.image, last.fault) == (None, "unreadable")


@pytest.mark.parametrize(
    "recording",
    [
        "pause.mkv -vf setpts=PTS+gte(N\\,12)*3/TB -vsync vfr",
        "pause.avi -vf setpts=PTS+gte(N\\,12)*3/TB -vsync vfr",
        "audio.mkv -f lavfi -i sine=d=4",
        "audio.ts -f lavfi -i sine=d=4",
        "pause.flv -vf setpts=PTS+gte(N\\,12)*3/TB -vsync vfr",
        "fragments.mp4 -movflags frag_keyframe+empty_moov",
    ],
    ids=lambda recording: recording.split()[0],
)
def test_complete_video_is_not_reported_truncated(ffmpeg, tmp_path, recording):
    name, *options = recording.split()
    source = ["-f", "lavfi", "-i", "testsrc=size=64x48:rate=25:d=1"]
    subprocess.run([*ffmpeg, *source, *options, tmp_path / name], check=True)
    frames = list(open_source(str(tmp_path / name)))
    assert [frame.image is not None for frame in frames] == 25 * [True]


def test_corrupt_frame_does_not_end_a_video(record):
    path = record("hole.avi", "-c:v", "png")
    content = bytearray(path.read_bytes())
    starts = [index for index in range(len(content)) if content.startswith(b"\x89PNG", index)]
    content[starts[20] : starts[20] + 8] = bytes(8)
    path.write_bytes(content)
    frames = list(open_source(str(path)))
    assert len(frames) >= 49  # FFmpeg's parser can merge the next frame into the corrupt one.
    assert [frame.number for frame in frames if frame.image is None] == [20]


def test_looped_video_continues_frame_numbers(record):
    frames = open_source(str(record("loop.avi")), loop=True)
    assert [next(frames).number for _ in range(60)] == list(range(60))


def test_video_whose_name_is_not_utf8_is_rejected(tmp_path):
    path = tmp_path / os.fsdecode(b"\xff.avi")
    path.touch()
    with pytest.raises(UserError, match="Rename it"):
        next(open_source(str(path)))
