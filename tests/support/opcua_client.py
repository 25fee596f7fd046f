"""An open62541 client for test_opcua.py: python opcua_client.py URL CERTIFICATE_DIRECTORY

It prints what it observes as one JSON object. o6 limits its process's lifetime, hence a script.
"""

import json
import sys
import time
from pathlib import Path

import o6

url, directory = sys.argv[1], Path(sys.argv[2])
observed = {}


def create_client(name):
    return o6.Client(
        url,
        certificate=directory / name / "server.der",
        privateKey=directory / name / "server.pem",
        trustList=[directory / "bridge/server.der"],
        securityMode=3,  # SignAndEncrypt
        applicationUri=sys.argv[3],
    )


def get_node(name):
    return f"ns=2;s={name}"


def wait_until(condition):
    while not condition():
        time.sleep(0.01)


def start_job(client, *arguments):
    method = "ns=2;s=VisionSystem.StartSingleJob"
    status, *values = client.call("ns=2;s=VisionSystem", method, list(arguments))
    return [status.name, *[each if isinstance(each, str) else int(each) for each in values[:6]]]


for name, client in {"unencrypted": o6.Client(url), "untrusted": create_client("stranger")}.items():
    try:
        with client:
            observed[name] = str(client.read(get_node("Result.Verdict")))
    except o6.StatusCodeError:
        observed[name] = "rejected"

with create_client("plc") as client:
    wait_until(lambda: client.read(get_node("Status.Heartbeat")))
    verdict, trigger = get_node("Result.Verdict"), get_node("Inputs.Trigger")
    observed["write result"] = client.write(verdict, o6.UInt16(100)).name
    observed["wrong type"] = client.write(trigger, o6.UInt16(1)).name
    client.write([get_node("Inputs.MeasId"), verdict], [o6.UInt16(5), o6.UInt16(100)])
    observed["after rejected writes"] = [
        *map(int, client.read([verdict, get_node("Inputs.MeasId")]))
    ]
    observed["jobs"] = [start_job(client, o6.UInt16(n), f"00{n}", o6.UInt16(0)) for n in (1, 2, 3)]
    observed["bad job"] = start_job(client, "1", "", o6.UInt16(0))

    notified = []
    client.monitor(verdict, lambda value: notified.append(int(value)), 0, queueSize=10)
    wait_until(lambda: notified)
    client.write(trigger, False)
    client.write(trigger, True)
    wait_until(lambda: len(notified) > 1)
    observed["job before acknowledgement"] = start_job(client, o6.UInt16(9), "", o6.UInt16(0))[:3]
    observed["notified"] = notified[:2]
    with create_client("plc") as second:
        observed["second session"] = second.write(get_node("Inputs.ResultAck"), True).name

with create_client("plc") as client:
    wait_until(lambda: client.write(get_node("Inputs.ResultAck"), True).name == "GOOD")
    observed["verdict after reconnection"] = int(client.read(verdict))

print(json.dumps(observed))
