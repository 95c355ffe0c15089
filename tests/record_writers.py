"""Writers for the RecordIO and WebDataset formats, implemented from their specifications."""

import io
import struct
import tarfile
from pathlib import Path

MAGIC = struct.pack("<I", 0xCED7230A)


def encode_record(record_id, label, payload):
    """Return one encoded RecordIO record. `label` is a number or a list of numbers."""
    labels = label if isinstance(label, list) else []
    record_bytes = (
        struct.pack(f"<IfQQ{len(labels)}f", len(labels), 0 if labels else label, record_id, 0, *labels) + payload
    )
    magic_offsets = [offset for offset in range(0, len(record_bytes), 4) if record_bytes[offset : offset + 4] == MAGIC]
    chunks = [
        record_bytes[start + 4 : stop]
        for start, stop in zip([-4, *magic_offsets], [*magic_offsets, len(record_bytes)], strict=True)
    ]
    continuation_flags = [1, *[2] * (len(chunks) - 2), 3] if magic_offsets else [0]
    return b"".join(
        MAGIC + struct.pack("<I", flag << 29 | len(chunk)) + chunk + bytes(-len(chunk) % 4)
        for flag, chunk in zip(continuation_flags, chunks, strict=True)
    )


def write_recordio(path, records, writes_index=True, writes_record_ids=True):
    """Write `records`, which are (key, label, payload) tuples, and return the byte offset of each key.

    If `writes_index` is true, also write the .idx file. If `writes_record_ids` is false, every header's ID is 0.
    """
    offsets = {}
    with open(path, "wb") as stream:
        for key, label, payload in records:
            offsets[key] = stream.tell()
            stream.write(encode_record(key if writes_record_ids else 0, label, payload))
    index_path = Path(path).with_suffix(".idx")
    index_path.unlink(missing_ok=True)
    if writes_index:
        index_path.write_text("".join(f"{key}\t{offset}\n" for key, offset in offsets.items()))
    return offsets


def write_tar(path, members, tar_format=tarfile.PAX_FORMAT):
    """Write `members`, which are (name, content) tuples, to a tar archive."""
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    with tarfile.open(path, "w:gz" if str(path).endswith(".gz") else "w", format=tar_format) as archive:
        for name, content in members:
            member = tarfile.TarInfo(name)
            member.size, member.mtime = len(content), 0.5
            archive.addfile(member, io.BytesIO(content))


def write_webdataset_shards(directory, records, shard_count=3, suffix=".tar"):
    """Write `records`, which are (key, label, payload) tuples, in order to `shard_count` WebDataset shards."""
    records_per_shard = -(-len(records) // shard_count)
    for index in range(shard_count):
        members = [
            member
            for key, label, payload in records[index * records_per_shard : (index + 1) * records_per_shard]
            for member in ((f"{key}.cls", b"%d" % label), (f"{key}.jpg", payload))
        ]
        write_tar(Path(directory, f"shard-{index:03}{suffix}"), members)
