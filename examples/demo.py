"""The whole line: train, run a station on held-out images, and print what a subscriber receives.

python -m examples.demo [DATA]
"""

import os
import shlex
import shutil
import socket
import subprocess
import sys
from itertools import islice
from pathlib import Path
from tempfile import TemporaryDirectory

from calibration.manifest import read_manifest
from examples.synthetic import write_dataset

DEMO = Path("demo")
MODEL, LINE = DEMO / "model", DEMO / "line"
BIN_DIRECTORY = Path(sys.executable).parent
SAMPLE_COUNT = 24


def run_command(command: str, *arguments: object) -> None:
    argument_texts = [str(argument) for argument in arguments]
    print("\n$", command, shlex.join(argument_texts), flush=True)
    if status := subprocess.run([BIN_DIRECTORY / command, *argument_texts]).returncode:
        sys.exit(status)


def copy_held_out_images(directory: Path) -> int:
    """Copy some images that the model was not trained on, and return how many."""
    images = read_manifest(MODEL).images
    splits = ([r for r in images if r.split == name] for name in ("test", "choose", "train"))
    records = next(filter(None, splits))
    samples = records[:: len(records) // SAMPLE_COUNT or 1][:SAMPLE_COUNT]
    shutil.rmtree(directory, ignore_errors=True)
    directory.mkdir()
    for number, record in enumerate(samples, 1):
        shutil.copyfile(record.path, directory / f"{number:02}-{Path(record.path).name}")
    return len(samples)


def find_free_addresses() -> list[str]:
    """Two, so that the demo does not collide with a station that is running."""
    with socket.create_server(("127.0.0.1", 0)) as a, socket.create_server(("127.0.0.1", 0)) as b:
        return [f"tcp://127.0.0.1:{probe.getsockname()[1]}" for probe in (a, b)]


def print_screen_instructions() -> None:
    infer, ctl = (
        shlex.quote(os.path.relpath(BIN_DIRECTORY / n)) for n in ("edge-infer", "edge-ctl")
    )
    print(
        "\nTo see the operator's screen, run these in two terminals and open "
        "http://127.0.0.1:8080/\n\n"
        f"  {infer} --model {MODEL} --source {LINE} --loop --fps 1 --state {DEMO / 'state'}\n"
        f"  {ctl} screen --state {DEMO / 'screen'}"
    )


def start_from_good_parts() -> None:
    """Train as a new line would, with no defect yet, and measure defects that were never seen."""
    directory = DEMO / "new-line"
    print(f"Drawing good parts, and a few defects to test with, in {directory}.")
    shutil.rmtree(directory, ignore_errors=True)
    write_dataset(directory / "photos", count=60, wrong=0, seed=2, classes=["good"])
    write_dataset(directory / "parts", count=1, wrong=0, seed=3)
    model, overlays = directory / "model", directory / "overlays"
    run_command("trainer", "fit", directory / "photos", "--out", model)
    run_command("trainer", "score", model, directory / "parts", "--overlays", overlays)
    print(f"\n{overlays} shows each defect with its size.\n")


def main() -> None:
    data = Path(sys.argv[1]).expanduser() if len(sys.argv) > 1 else DEMO / "synthetic"
    if len(sys.argv) == 1:
        start_from_good_parts()
        print(f"Drawing synthetic surface defects in {data}, a fifth of them wrongly labelled.")
        write_dataset(data / "train", count=80, wrong=0.2, seed=0)
        write_dataset(data / "test", count=6, wrong=0, seed=1)
    if data.exists():
        # An earlier demo's model would keep its PLC codes, and these classes would follow them.
        shutil.rmtree(MODEL, ignore_errors=True)
    run_command("trainer", "fit", data, "--out", MODEL)

    count, (address, control) = copy_held_out_images(LINE), find_free_addresses()
    subscriber_command = [sys.executable, str(Path(__file__).with_name("subscriber.py")), address]
    with (
        TemporaryDirectory() as state,
        subprocess.Popen(subscriber_command, stdout=subprocess.PIPE, text=True) as subscriber,
    ):
        try:
            sockets = "--publish", address, "--control", control, "--wait-for-subscribers", 1
            run_command(
                "edge-infer", "--model", MODEL, "--source", LINE, "--state", state, *sockets
            )
            print("\nexamples/subscriber.py received (seq, image, verdict, class):")
            sys.stdout.writelines(islice(subscriber.stdout or (), count))
        finally:
            subscriber.terminate()
    print(f"\nThe report is {MODEL / 'report.html'}.")
    print_screen_instructions()


if __name__ == "__main__":
    main()
