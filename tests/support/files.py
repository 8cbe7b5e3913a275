"""Writes small data files."""

import json

import pyarrow as pa
import pyarrow.parquet as pq

from elastic_fsdp.storage import Storage


def parquet(columns, **options):
    sink = pa.BufferOutputStream()
    pq.write_table(pa.table(columns), sink, **options)
    return sink.getvalue().to_pybytes()


def json_lines(rows):
    return "".join(json.dumps(row, ensure_ascii=False) + "\n" for row in rows)


def put(location, files):
    for name, content in files.items():
        Storage(location).put(name, [content.encode() if isinstance(content, str) else content])
    return str(location)


def column(dataset, name="text"):
    return [dataset[index][name] for index in range(len(dataset))]
