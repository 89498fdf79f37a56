"""One reader for every table: data, inputs, run tables and simulator output."""

from retrodict.tables.files import read_text
from retrodict.tables.headers import MissingColumn
from retrodict.tables.matrix import Matrix
from retrodict.tables.read import read_table
from retrodict.tables.table import MAX_ROWS, Table
from retrodict.tables.wide import Wide
from retrodict.tables.write import write_csv

__all__ = ["MAX_ROWS", "Matrix", "MissingColumn", "Table", "Wide", "read_table", "read_text", "write_csv"]
