"""Reads Avro with a schema registry's framing: `--decoder avro_decoder:decode --cell cell.lac,cell.ci`."""

import io

import fastavro

SCHEMA = fastavro.parse_schema(
    {
        "type": "record",
        "name": "Handover",
        "fields": [
            {"name": "imsi", "type": "string"},
            {
                "name": "cell",
                "type": {
                    "type": "record",
                    "name": "Cell",
                    "fields": [{"name": "lac", "type": "int"}, {"name": "ci", "type": "long"}],
                },
            },
            {"name": "time", "type": {"type": "long", "logicalType": "timestamp-millis"}},
        ],
    }
)
FRAMING = 5  # bytes: a zero, then the schema's id


def decode(value):
    return fastavro.schemaless_reader(io.BytesIO(value[FRAMING:]), SCHEMA)
