"""A plain recursive comparison that tries every pairing, written without any of the product's code."""

import json
import re
from fractions import Fraction
from itertools import permutations

ABSENT = object()


class Refused(Exception):
    """The comparison should end in an error with this code."""


class Number:
    def __init__(self, text):
        self.text = text
        self.value = Fraction(text)

    def identity(self):
        digits = re.sub(r"[eE].*|\D", "", self.text).strip("0")
        double = float(self.text)
        spellings = repr(double), f"{double:.{max(len(digits) - 1, 0)}e}"
        if self.value.denominator != 1 and len(digits) <= 17 and self.value in map(Fraction, spellings):
            return "double", double
        return "exact", self.value


def parse(text):
    return json.loads(text, parse_int=Number, parse_float=Number)


def kind(value):
    names = {dict: "object", list: "array", str: "string", bool: "boolean", Number: "number"}
    return names.get(type(value), "null")


def identity(value):
    if isinstance(value, dict):
        return "object", tuple((key, identity(value[key])) for key in sorted(value))
    if isinstance(value, list):
        return "array", tuple(map(identity, value))
    return value.identity() if isinstance(value, Number) else (kind(value), value)


def pointer(steps):
    return "".join("/" + str(step).replace("~", "~0").replace("/", "~1") for step in steps)


def tokens(pattern):
    """Of patterns in the form that the tests write: `..`, `[*]`, `[0]` and `["name"]`."""
    found = re.findall(r'\.\.|\[(?:\*|\d+|"(?:[^"\\]|\\.)*")\]', pattern)
    return [... if token == ".." else None if token == "[*]" else json.loads(token)[0] for token in found]


def reaches(parts, steps):
    if not parts:
        return not steps
    if parts[0] is ...:
        return any(reaches(parts[1:], steps[skip:]) for skip in range(len(steps)))
    return bool(steps) and parts[0] in (None, steps[0]) and reaches(parts[1:], steps[1:])


def rank(path, steps):
    if not path.startswith("$"):
        return 1000 if path == pointer(steps) else None
    parts = tokens(path)
    return sum(part not in (None, ...) for part in parts) if reaches(parts, steps) else None


class Reference:
    def __init__(self, rules):
        self.rules = rules

    def listed(self, field, steps):
        return any(rank(path, steps) is not None for path in self.rules.get(field, []))

    def settings(self, field, steps):
        ranked = [(rank(rule["path"], steps), rule) for rule in self.rules.get(field, [])]
        best = max((score for score, _ in ranked if score is not None), default=-1)
        found = [{**rule, "path": ""} for score, rule in ranked if score == best]
        return [rule for at, rule in enumerate(found) if rule not in found[:at]]

    def compare(self, old, new, steps=(), actual_steps=(), waived=False):
        """A list of (path, code)."""
        if self.listed("ignore_paths", steps):
            return []
        here = pointer(steps)
        if old is ABSENT:
            return [] if waived else [(pointer(actual_steps), "unexpected")]
        matchers = self.settings("matchers", steps)
        if new is ABSENT and (matchers or not waived):
            return [(here, "missing")]
        if matchers:
            if len(matchers) > 1 and identity(old) != identity(new):
                raise Refused("invalid_rules")
            if not any(self.accepts(rule, new) for rule in matchers):
                return [(here, "matcher_mismatch")]
            waived = True
        if waived and isinstance(old, dict | list) and type(new) is not type(old):
            new = type(old)()
        if not waived and kind(old) != kind(new):
            return [(here, "type_mismatch")]
        if isinstance(old, dict):
            keys = old if self.listed("allow_extra", steps) else old | new
            pairs = [(key, key, old.get(key, ABSENT), new.get(key, ABSENT)) for key in keys]
            return self.children(pairs, steps, actual_steps, waived)
        if isinstance(old, list):
            return self.arrays(old, new, steps, actual_steps, waived)
        if waived or identity(old) == identity(new):
            return []
        tolerances = self.settings("tolerances", steps) if isinstance(old, Number) else []
        if len(tolerances) > 1:
            raise Refused("invalid_rules")
        if not tolerances:
            return [(here, "value_mismatch")]
        absolute, relative = (Fraction(str(tolerances[0].get(name, 0))) for name in ("absolute", "relative"))
        error = abs(old.value - new.value)
        within = error <= absolute or error <= relative * max(abs(old.value), abs(new.value))
        return [] if within else [(here, "outside_tolerance")]

    def accepts(self, rule, value):
        text = value.text if isinstance(value, Number) else value
        return kind(value) == rule["type"] and ("pattern" not in rule or re.fullmatch(rule["pattern"], text))

    def children(self, pairs, steps, actual_steps, waived=False):
        return [
            finding
            for step, actual_step, old, new in pairs
            for finding in self.compare(old, new, (*steps, step), (*actual_steps, actual_step), waived)
        ]

    def arrays(self, old, new, steps, actual_steps, waived):
        def extra(j):
            """An index that expected has means expected's element, not this one."""
            return "no index" if j < len(old) else j, j, ABSENT, new[j]

        def paired(partners):
            """`partners[i]` is an index in `new`, or past its end for none."""
            pairs = [(i, j, old[i], new[j] if j < len(new) else ABSENT) for i, j in enumerate(partners)]
            pairs += [extra(j) for j in range(len(new)) if j not in partners]
            return self.children(pairs, steps, actual_steps, waived)

        rules = [] if waived else self.settings("arrays", steps)
        if len(rules) > 1 and identity(old) != identity(new):
            raise Refused("invalid_rules")
        match = rules[0]["match"] if len(rules) == 1 else None
        if match == "key":
            before, after = (self.by_key(side, rules[0]["keys"], steps) for side in (old, new))
            pairs = [
                (i, after.get(k), old[i], new[after[k]] if k in after else ABSENT) for k, i in before.items()
            ]
            partners = {i: after[key] for key, i in before.items() if key in after}
            pairs += [
                extra(j)
                for j in range(len(new))
                if j not in partners.values()
                and (j in partners or not self.listed("ignore_paths", (*steps, j)))
            ]
            return self.children(pairs, steps, actual_steps)
        if match != "unordered":
            return paired(range(len(old)))
        fits = [
            [not self.children([(i, j, x, y)], steps, actual_steps) for j, y in enumerate(new)]
            for i, x in enumerate(old)
        ]
        options = {
            tuple(j if j < len(new) and fits[i][j] else len(new) for i, j in enumerate(order))
            for order in permutations(range(max(len(old), len(new))), len(old))
        }
        return min(map(paired, sorted(options)), key=len)

    def by_key(self, records, names, steps):
        found, ignored = {}, {}
        for index, record in enumerate(records):
            usable = isinstance(record, dict) and all(name in record for name in names)
            key = tuple(identity(record[name]) for name in names) if usable else None
            if self.listed("ignore_paths", (*steps, index)):
                if usable:
                    ignored.setdefault(key, index)
            elif not usable or found.setdefault(key, index) != index:
                raise Refused("invalid_input")
        return ignored | found


def compare(expected_text, actual_text, rules):
    reference = Reference(rules)
    findings = reference.compare(parse(expected_text), parse(actual_text))
    no_member_counts = reference.listed("ignore_paths", ("any",)) and not reference.settings("matchers", ())
    if not findings and (reference.listed("ignore_paths", ()) or no_member_counts):
        raise Refused("invalid_rules")
    return sorted(findings, key=lambda finding: (finding[0].encode("utf-16-be"), finding[1]))
