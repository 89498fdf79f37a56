"""Tables in Parquet files."""

import os
from typing import Any

from retrodict.tables.arrays import from_arrays
from retrodict.tables.files import import_extra, reading_as
from retrodict.tables.headers import ColumnQuery
from retrodict.tables.table import Table


def _range_indexes(indexes: list[Any], fields: list[str], num_rows: int) -> dict[str, range]:
    """pandas keeps an evenly spaced index in the metadata alone. Like pandas, we drop one that no longer fits."""
    ranges = {i["name"]: range(i["start"], i["stop"], i["step"]) for i in indexes if isinstance(i, dict)}
    return {name: steps for name, steps in ranges.items() if name not in (None, *fields) and len(steps) == num_rows}


def from_parquet(query: ColumnQuery, path: str | os.PathLike[str]) -> Table:
    import pandas as pd

    parquet = import_extra("pyarrow.parquet", "parquet", query.label)
    with reading_as("Parquet", query.label), parquet.ParquetFile(path) as file:
        fields, num_rows = file.schema_arrow.names, file.metadata.num_rows
        indexes = (file.schema_arrow.pandas_metadata or {}).get("index_columns", [])
        ranges = _range_indexes(indexes, fields, num_rows)
    names = [*ranges, *fields]

    def fetch(position: int) -> Any:
        if (name := names[position]) in ranges:
            return pd.RangeIndex(ranges[name])
        # pandas restores zones, categories and periods. It gets a stream, since it would take some paths for URLs.
        with reading_as("Parquet", query.label), open(path, "rb") as stream:
            frame = pd.read_parquet(stream, columns=[name])
            return frame.index.to_frame().iloc[:, indexes.index(name)] if name in indexes else frame.iloc[:, 0]

    return from_arrays(query, names, num_rows, fetch, ["The format is Parquet."])
