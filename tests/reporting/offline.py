"""Reads the file of an offline wandb run, which holds protobuf records in LevelDB's log format."""

import json
import struct

from wandb.proto.wandb_internal_pb2 import Record

_FILE_HEADER_BYTES = 7
_BLOCK_BYTES = 32768
_CHUNK_HEADER = struct.Struct("<IHB")
"""The checksum, the length and the type of a chunk. A record that crosses a block boundary has several chunks."""
_FULL_CHUNK = 1
_LAST_CHUNK = 4


def iterate_records(run_dir):
    (path,) = run_dir.glob("wandb/offline-run-*/*.wandb")
    data = path.read_bytes()
    offset = _FILE_HEADER_BYTES
    record_bytes = b""
    while offset < len(data):
        bytes_left_in_block = -offset % _BLOCK_BYTES
        if bytes_left_in_block < _CHUNK_HEADER.size:  # The rest of the block is padding.
            offset += bytes_left_in_block
        _, chunk_length, chunk_type = _CHUNK_HEADER.unpack_from(data, offset)
        offset += _CHUNK_HEADER.size
        record_bytes += data[offset : offset + chunk_length]
        offset += chunk_length
        if chunk_type in (_FULL_CHUNK, _LAST_CHUNK):
            yield Record.FromString(record_bytes)
            record_bytes = b""


def read_records_of_kind(run_dir, kind):
    return [getattr(record, kind) for record in iterate_records(run_dir) if record.WhichOneof("record_type") == kind]


def read_history(run_dir):
    """Return the logged rows as dicts."""
    return [
        {item.key or ".".join(item.nested_key): json.loads(item.value_json) for item in row.item}
        for row in read_records_of_kind(run_dir, "history")
    ]
