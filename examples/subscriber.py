"""Print each result that a station publishes: python subscriber.py [ADDRESS]"""

import json
import sys

import zmq

socket = zmq.Context().socket(zmq.SUB)
socket.connect(sys.argv[1] if len(sys.argv) > 1 else "tcp://127.0.0.1:5555")
socket.subscribe("result/")
while True:
    result = json.loads(socket.recv_multipart()[1])
    print(result["seq"], result["source"], result["verdict"], result["label"], flush=True)
