"""The one input layer, through which every mode and the audit read.

    what the user typed  --open_inputs-->  Source  --open-------->  its bytes, with random access
                                                   --open_text--->  UTF-8, decompressed
                                                   --line_blocks->  blocks of whole lines

`unchanged` and `Snapshot` refuse a file that was written to while it was being read.
"""

from json_regress.inputs.arguments import is_url, open_inputs, scratch_folder, shown_name
from json_regress.inputs.lines import ByteRange, LineTooLong, byte_ranges, line_blocks, lines_before
from json_regress.inputs.source import (
    COMPRESSED,
    JSON_LINES,
    Snapshot,
    Source,
    fingerprint,
    stays_inside,
    unchanged,
)
from json_regress.inputs.text import as_utf8, compression_of, open_expanded, open_text

__all__ = [
    "COMPRESSED",
    "JSON_LINES",
    "ByteRange",
    "LineTooLong",
    "Snapshot",
    "Source",
    "as_utf8",
    "byte_ranges",
    "compression_of",
    "fingerprint",
    "is_url",
    "line_blocks",
    "lines_before",
    "open_expanded",
    "open_inputs",
    "open_text",
    "scratch_folder",
    "shown_name",
    "stays_inside",
    "unchanged",
]
