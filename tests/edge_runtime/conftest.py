import itertools
import shutil
import subprocess
from pathlib import Path

import cv2
import psutil
import pytest

from tests.support.processes import BIN, RunningProcess, find_free_port, wait_until
from tests.support.tiny_model import draw_part, write_model

LABELS = ["good", "rust", "stain", "good"]


@pytest.fixture(autouse=True)
def _isolated(own_folders):
    pass


@pytest.fixture
def model(tmp_path):
    return write_model(tmp_path / "model/model.onnx").parent


@pytest.fixture
def parts(tmp_path):
    """A directory whose images, in natural order, are good, rust, stain, good."""
    directory = tmp_path / "parts"
    directory.mkdir()
    for index, label in zip([1, 2, 10, 11], LABELS, strict=True):
        cv2.imwrite(str(directory / f"part{index}.png"), draw_part(label))
    return directory


@pytest.fixture
def address():
    return f"tcp://127.0.0.1:{find_free_port()}"


@pytest.fixture(autouse=True)
def control(monkeypatch):
    """The control socket of every command that the test starts."""
    address = f"tcp://127.0.0.1:{find_free_port()}"
    monkeypatch.setenv("EDGE_INSPECT_CONTROL", address)
    return address


@pytest.fixture
def start(tmp_path):
    """Start a program, which is killed when the test ends."""
    processes: list[RunningProcess] = []

    def start(*arguments, **options) -> RunningProcess:
        log = tmp_path / f"{len(processes)}.log"
        processes.append(RunningProcess(arguments, log, cwd=tmp_path, **options))
        return processes[-1]

    yield start
    for running in processes:
        if Path(running.process.args[0]).name == "edge-infer":
            running.end()
        running.process.kill()
        running.process.wait()


@pytest.fixture
def infer(start, model, address):
    """Start `edge-infer` with the tiny model, at its default path."""
    fixed = ["--jsonl", "--backend", "cpu", "--threads", 1, "--publish", address]
    return lambda *arguments, **options: start(BIN / "edge-infer", *fixed, *arguments, **options)


@pytest.fixture
def ctl(start, address):
    return lambda name, *arguments: start(BIN / "edge-ctl", name, "--publish", address, *arguments)


@pytest.fixture
def ffmpeg():
    if not (program := shutil.which("ffmpeg")):
        pytest.skip("ffmpeg is not installed")
    return [program, "-nostdin", "-loglevel", "error"]


@pytest.fixture
def footage():
    """FFmpeg's arguments for 25 frames of a good part, then rusty ones for ever."""
    rust = "drawbox=color=0xc81e1e:t=fill:enable='gte(n,25)'"
    mark = "drawbox=w=16:h=16:color=gray:t=fill"
    return ["-f", "lavfi", "-i", f"color=0x1ec81e:size=160x128:rate=25,{rust},{mark}"]


@pytest.fixture
def record(ffmpeg, footage, tmp_path):
    def record(name: str, *options: str):
        path = tmp_path / name
        subprocess.run([*ffmpeg, *footage, "-frames:v", "50", *options, path], check=True)
        return path

    return record


@pytest.fixture
def url():
    return f"http://127.0.0.1:{find_free_port()}/live.nut"


@pytest.fixture
def serve(start, ffmpeg, footage, url):
    """Serve the footage in real time to one client, and return the server once it listens."""
    levels = itertools.count()

    def serve() -> psutil.Process:
        # Noise, stronger for each new server, keeps the station from reporting it as frozen.
        sensor = f"noise=alls={40 + next(levels)}:allf=t:all_seed=1,realtime"
        output = ["-vf", sensor, "-c:v", "mjpeg", "-q:v", 2, "-flush_packets", 1, "-listen", 1, url]
        server = psutil.Process(start(*ffmpeg, *footage, *output).process.pid)
        wait_until(server.net_connections, "ffmpeg listens")
        return server

    return serve
