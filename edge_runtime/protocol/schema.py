"""The protocol's JSON Schema. `edge-ctl schema > docs/protocol.schema.json` renews the copy."""

import msgspec

from edge_runtime.protocol.messages import MESSAGE_TYPES, SCHEMA
from edge_runtime.protocol.replies import Reply
from edge_runtime.protocol.requests import Request


def generate_json_schema() -> bytes:
    (request, reply, *messages), definitions = msgspec.json.schema_components(
        [Request, Reply, *MESSAGE_TYPES.values()]
    )
    # The discriminator is OpenAPI's; strict JSON Schema validators refuse it.
    unions = {"Request": {"anyOf": request["anyOf"]}, "Reply": {"anyOf": reply["anyOf"]}}
    schema = {
        "$schema": "https://json-schema.org/draft/2020-12/schema",
        "title": f"edge-inspect messages, schema {SCHEMA}",
        "anyOf": [*messages, *({"$ref": f"#/$defs/{name}"} for name in unions)],
        "$defs": unions | definitions,
    }
    return msgspec.json.format(msgspec.json.encode(schema, order="sorted"), indent=1)
