from json_regress.inputs.source import JSON_LINES, Source, stays_inside

__all__ = ["JSON_LINES", "Source", "stays_inside"]
