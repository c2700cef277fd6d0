"""The one walk over Python values, and the one way to spell a path. Nothing here imports numpy.

>>> tree = walk({"out": [numpy.ones(2), "text"]})
>>> [(dotted(path), type(leaf).__name__) for path, leaf in leaves(tree.root)]
[('out.0', 'Array'), ('out.1', 'str')]
"""

from json_regress.values.arrays import is_array
from json_regress.values.documents import DOCUMENT_KEY, Unwritable, is_document, read_document, write_document
from json_regress.values.kinds import is_tensor_mark
from json_regress.values.mappings import attribute_members, item_of
from json_regress.values.paths import (
    MAX_DEPTH,
    Field,
    Key,
    Step,
    ValuePath,
    dotted,
    escape_key,
    json_path,
    names,
    pointer,
    pointer_steps,
)
from json_regress.values.patterns import PLAIN_NAME, Segment, is_pattern, parse_path
from json_regress.values.settings import OPTIMIZER_SETTINGS, is_small_setting
from json_regress.values.texts import hidden_text, is_hidden_text, paths_in_text
from json_regress.values.tree import (
    Array,
    Node,
    Refused,
    Tree,
    Typed,
    children,
    descend,
    is_leaf,
    leaves,
    number_dtype,
    replaced_at,
    type_label,
    types_differ,
    with_children,
)
from json_regress.values.walking import TooManyEntries, encode_sorted, plain_text, walk

__all__ = [
    "DOCUMENT_KEY",
    "MAX_DEPTH",
    "OPTIMIZER_SETTINGS",
    "PLAIN_NAME",
    "Array",
    "Field",
    "Key",
    "Node",
    "Refused",
    "Segment",
    "Step",
    "TooManyEntries",
    "Tree",
    "Typed",
    "Unwritable",
    "ValuePath",
    "attribute_members",
    "children",
    "descend",
    "dotted",
    "encode_sorted",
    "escape_key",
    "hidden_text",
    "is_array",
    "is_document",
    "is_hidden_text",
    "is_leaf",
    "is_pattern",
    "is_small_setting",
    "is_tensor_mark",
    "item_of",
    "json_path",
    "leaves",
    "names",
    "number_dtype",
    "parse_path",
    "paths_in_text",
    "plain_text",
    "pointer",
    "pointer_steps",
    "read_document",
    "replaced_at",
    "type_label",
    "types_differ",
    "walk",
    "with_children",
    "write_document",
]
