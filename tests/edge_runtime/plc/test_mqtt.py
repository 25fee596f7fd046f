"""The MQTT bridge against mosquitto, with mosquitto_sub as the subscriber."""

import subprocess
from contextlib import closing

import pytest

from edge_runtime.cli.plc import check_bridge
from edge_runtime.errors import UserError
from edge_runtime.plc.mqtt_broker import BrokerConnection, load_broker_settings
from tests.support.conveyor import Conveyor
from tests.support.mosquitto import Broker
from tests.support.processes import BIN, wait_until
from tests.support.stations import DIRECTORY_SOURCE, LONG_DEADLINE, Station

pytestmark = pytest.mark.skipif(not Broker.PROGRAM, reason="mosquitto is not installed")
PREFIX = "edge-inspect/line%2B1%23"


def test_no_result_is_lost_across_outages(tmp_path, start):
    with (
        Station(tmp_path, *DIRECTORY_SOURCE, *LONG_DEADLINE, name="line+1#") as station,
        Broker(tmp_path) as broker,
    ):
        link, subscriber = station.link, broker.subscribe()
        options = ["--broker", broker.url, "--publish", link.publish, "--control", link.control]

        def send_triggers(count):
            return [station.client.trigger(7, serial="007").seq for _ in range(count)][-1]

        def wait_for_result(seq):
            wait_until(lambda: seq in get_results(), f"seq {seq} arrives")
            return get_results()[seq]

        def get_results():
            return {each["seq"]: each for each in subscriber.get_payloads(f"{PREFIX}/result")}

        def wait_for_state(**expected):
            def has_state():
                states = subscriber.get_payloads(f"{PREFIX}/state")
                return states and expected.items() <= states[-1].items()

            wait_until(has_state, f"the state has {expected}")

        bridge = start(BIN / "edge-ctl", "mqtt", *options)
        station.start()
        wait_for_state(ready=True, station="line+1#")
        result = wait_for_result(send_triggers(1))
        assert (result["verdict"], result["serial"], result["replayed"]) == ("pass", "007", False)

        broker.stop()
        last_seq = send_triggers(250)  # More than the bridge holds in memory.
        broker.start()
        assert wait_for_result(last_seq)["replayed"]

        bridge.process.kill()
        wait_for_state(state="offline", ready=False)
        last_seq = send_triggers(3)
        bridge = start(BIN / "edge-ctl", "mqtt", *options)
        assert wait_for_result(last_seq)["replayed"]

        bridge.process.terminate()
        bridge.finish()
        wait_for_state(state="offline")
        message_count = len(subscriber.get_payloads(f"{PREFIX}/result"))
        start(BIN / "edge-ctl", "mqtt", *options)
        wait_for_result(last_seq := send_triggers(1))
        assert len(subscriber.get_payloads(f"{PREFIX}/result")) == message_count + 1

        assert list(get_results()) == list(range(1, last_seq + 1))
        station.kill()
        wait_for_state(state="unreachable", ready=False)
        late_subscriber = broker.subscribe("late")
        wait_until(lambda: late_subscriber.get_payloads(f"{PREFIX}/state"), "the state is retained")


def test_alarm_and_missing_range_are_published(tmp_path, start):
    with (
        Conveyor() as conveyor,
        Station(tmp_path, *conveyor.options, "--triggered") as station,
        Broker(tmp_path) as broker,
    ):
        station.start().client.trigger(1)
        station.stop()
        for path in station.state.glob("journal.db*"):
            path.unlink()
        link, subscriber = station.link, broker.subscribe()
        options = ["--broker", broker.url, "--publish", link.publish, "--control", link.control]
        start(BIN / "edge-ctl", "mqtt", *options)
        station.start()
        wait_until(lambda: subscriber.get_payloads("edge-inspect/line1/state"), "it is connected")
        [missing] = subscriber.get_payloads("edge-inspect/line1/missing")
        assert (missing["first"], missing["last"]) == (1, 1)
        conveyor.state = "stopped"
        wait_until(lambda: subscriber.get_payloads("edge-inspect/line1/alarm"), "the alarm arrives")
        alarm = subscriber.get_payloads("edge-inspect/line1/alarm")[0]
        assert (alarm["alarm"], alarm["state"]) == ("camera", "raised")


def test_tls_and_credentials_are_verified(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for command_line in (
        "openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -keyout key.pem "
        "-out ca.pem -subj /CN=broker -addext subjectAltName=IP:127.0.0.1",
        "mosquitto_passwd -c -b passwords line se:cret",
    ):
        subprocess.run(command_line.split(), check=True, capture_output=True)
    settings = "certfile ca.pem", "keyfile key.pem", "password_file passwords"
    (tmp_path / "login").write_bytes(b"\xef\xbb\xbfline:se:cret\r\n")
    with Broker(tmp_path, *settings, "allow_anonymous false") as broker:
        command_line = f"mqtt --broker {broker.url.replace('mqtt', 'mqtts')}"
        with pytest.raises(UserError, match=r"is not trusted.*--ca-file"):
            check_bridge(command_line)
        command_line += " --ca-file ca.pem"
        with pytest.raises(UserError, match=r"Not authorized.*--credentials"):
            check_bridge(command_line)
        assert "accepts" in check_bridge(f"{command_line} --credentials login")
        monkeypatch.setenv("EDGE_INSPECT_MQTT_USERNAME", "line")
        monkeypatch.setenv("EDGE_INSPECT_MQTT_PASSWORD", "se:cret")
        assert "accepts" in check_bridge(command_line)


def test_message_rejected_by_broker_is_not_acknowledged(tmp_path):
    (tmp_path / "acl").write_text("topic readwrite allowed\n")
    with Broker(tmp_path, "acl_file acl") as broker:
        settings = load_broker_settings(broker.url, None, None, None)
        with closing(BrokerConnection(settings, "test")) as connection:
            allowed = connection.publish_message("allowed", b"1")
            wait_until(lambda: connection.pop_acknowledgement(allowed), "it is acknowledged")
            denied = connection.publish_message("denied", b"2")
            with pytest.raises(UserError, match="rejected a message: Not authorized"):
                wait_until(connection.check_link, "the rejection arrives")
            assert not connection.pop_acknowledgement(denied)
