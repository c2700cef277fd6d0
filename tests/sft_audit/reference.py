"""The contract, token by token, with no regard for speed."""

import itertools

ROLES = ("system", "user", "assistant", "tool", "text")
X = -100


def audit_row(row, allowed, unpacked=False):
    """The row's findings as (code, token index or -1), its declared labels, and its targets or None."""
    ids, labels = row["input_ids"], list(row["labels"])
    n = len(ids)
    mask = row.get("attention_mask", [1] * n)
    found = ["EMPTY_SAMPLE"] * (n == 0) + ["LENGTH_MISMATCH"] * (not n == len(labels) == len(mask))
    if found:
        return [(code, -1) for code in found], sum(label != X for label in labels), None

    starts = None
    if "seq_lengths" in row:
        starts = [0, *itertools.accumulate(row["seq_lengths"])][:-1]
        for start in starts:
            labels[start] = X
    elif "position_ids" in row:
        starts = [i for i, position in enumerate(row["position_ids"]) if position == 0]
    count = sum(label != X for label in labels)
    # Unless the mask or the spans tell, a last source of one id and no label is padding; but not a listed
    # one of one token.
    is_told = "attention_mask" in row and (mask[-1] == 0 or row.get("spans"))
    candidates = [] if is_told else [i for i in (starts or [])[1:] if i < n - ("seq_lengths" in row)]
    padding_from = next((i for i in candidates if len(set(ids[i:])) == 1 and set(labels[i:]) == {X}), n)

    roles, sources, crossing = [[] for _ in ids], [0] * n, set()
    for span in row.get("spans") or []:
        if not 0 <= span["start"] < span["end"] <= n:
            found.append(("SPAN_OUT_OF_BOUNDS", -1))
            continue
        if span["role"] not in ROLES:
            found.append(("UNKNOWN_ROLE", span["start"]))
        for i in range(span["start"], span["end"]):
            roles[i].append(span["role"])
    for segment in row.get("segments") or []:
        if not (0 <= segment["start"] < segment["end"] <= n and segment["source_id"]):
            found.append(("SEGMENT_INVALID", -1))
            continue
        crossing.add(segment["start"])
        for i in range(segment["start"], segment["end"]):
            sources[i] += 1
    if not row.get("segments") and (unpacked or starts is not None):
        sources = [1] * n
        derived = _without_padding(starts or [0], padding_from, mask)
        crossing = {start for start, _ in derived[1:]}
        if "position_ids" in row and set(row.get("attention_mask", [9])) <= {0, 1} and not row.get("spans"):
            found += [("SOURCES_NOT_ISOLATED", start) for start in crossing]
        for start, end in derived if len(derived) > 1 else ():
            if all(label == X for label in labels[max(start, 1) : end]):
                found.append(("SOURCE_NOT_SUPERVISED", start))

    firsts = {0, *crossing}
    for is_zero, run in itertools.groupby(range(n), lambda i: mask[i] == 0):
        run = list(run)
        is_padding = len({ids[i] for i in run}) == 1 and (run[0] == 0 or firsts & {*run, run[-1] + 1})
        if is_zero and run[-1] < n - 1 and not is_padding and not row.get("spans"):
            found += [("ATTENTION_HIDES_TEXT", i) for i in run]

    for i in range(n):
        labelled = labels[i] != X
        faults = {
            "INVALID_TOKEN_ID": ids[i] < 0,
            "INVALID_ATTENTION": mask[i] not in (0, 1),
            "LABEL_TOKEN_MISMATCH": labelled and labels[i] != ids[i],
            "PADDING_SUPERVISED": labelled and mask[i] == 0,
            "ROLE_OVERLAP": len(roles[i]) > 1,
            "SOURCE_OVERLAP": sources[i] > 1,
            "ROLE_POLICY_VIOLATION": labelled and len(roles[i]) == 1 and roles[i][0] not in allowed,
            "PACKING_CROSS_SOURCE_TARGET": labelled and i > 0 and i in crossing,
            "FIRST_TOKEN_NOT_PREDICTED": labelled and i == 0,
        }
        found += [(code, i) for code, fault in faults.items() if fault]

    codes = {code for code, _ in found}
    testable = [i for i in range(padding_from - 1) if labels[i] != X and mask[i + 1] != 0]
    baseline = row.get("original_supervised_tokens")
    faults = {
        "LABELS_PRESHIFTED": "LABEL_TOKEN_MISMATCH" in codes
        and testable
        and all(labels[i] == ids[i + 1] for i in testable),
        "INVALID_BASELINE": baseline is not None and baseline < count,
        "SUPERVISION_REDUCED": baseline is not None and baseline > count,
        "NO_SUPERVISION": count == 0,
        "NO_PREDICTION_TARGETS": count == 1 and labels[0] != X,
        "ROLE_PROVENANCE_MISSING": not all(roles),
        "SOURCE_PROVENANCE_MISSING": not all(sources),
    }
    found += [(code, -1) for code, fault in faults.items() if fault]
    uncountable = codes & {"INVALID_TOKEN_ID", "INVALID_ATTENTION", "LABEL_TOKEN_MISMATCH"}
    return found, count, None if uncountable else sum(label != X for label in labels[1:])


def _without_padding(starts, padding_from, mask):
    """Each source that has a real token, from that token to the next such source."""
    real = [i for i in range(padding_from) if mask[i] != 0]
    firsts = sorted({min(i for i in real if i >= start) for start in starts if real and start <= real[-1]})
    return list(itertools.pairwise([*firsts, len(mask)]))


def audit(rows, allowed, unpacked=False):
    """The findings as (sample id, code, token index or -1) by sample, and each sample's counts."""
    findings, counts, seen = [], [], {""}
    for number, row in enumerate(rows, 1):
        name = f"row-{number}" if row.get("id") is None else row["id"]
        found, labels, targets = audit_row(row, allowed, unpacked)
        found += [("INVALID_SAMPLE_ID", -1)] * (name in seen)
        seen.add(name)
        findings.append(sorted((name, code, index) for code, index in found))
        counts.append((name, len(row["input_ids"]), labels, targets))
    return findings, counts
