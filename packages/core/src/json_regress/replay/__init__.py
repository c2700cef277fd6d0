"""The failure bundle: one JSON file with the inputs, the rules and the report of a failed comparison."""

KIND = "json-regress-comparison-replay"
SIDES = ("expected", "actual")
MAX_INPUT_BYTES = 1 << 30
# Escaping at most doubles plain text, and base64 adds a third.
MAX_BUNDLE_BYTES = 3 * MAX_INPUT_BYTES
