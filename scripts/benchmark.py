"""Time json-regress beside its peers on generated inputs, and print a Markdown table.

Exits 1 if a row misses its target, and stops if any program gives a wrong verdict.
"""

import argparse
import importlib
import sys
import tempfile
from pathlib import Path

from benchmarks.harness import Case, Row, Timing, measure


def cases() -> dict[str, Case]:
    found = {}
    for path in sorted(Path(__file__).with_name("benchmarks").glob("*_rows.py")):
        for case in importlib.import_module(f"benchmarks.{path.stem}").CASES:
            found[f"{path.stem.removesuffix('_rows')}.{case.__name__}"] = case
    return found


def seconds(timing: Timing) -> str:
    return f"{timing.seconds:.3g} s" if timing.seconds >= 0.1 else f"{timing.seconds * 1000:.3g} ms"


def describe(row: Row, ours: Timing, peers: list[Timing]) -> tuple[list[str], bool]:
    """The row's cells, and whether it met its targets."""
    cells = [row.name, seconds(ours), f"{ours.peak_mib:.0f}", "", ""]
    targets = []
    if peers:
        peer, timing = min(zip(row.peers, peers, strict=True), key=lambda pair: pair[1].seconds)
        ratio = timing.seconds / ours.seconds
        cells[3:] = [f"{peer.name}: {seconds(timing)}, {timing.peak_mib:.0f} MiB", f"{ratio:.2f}x"]
        if row.target:
            targets.append((f"{row.target:.3g}x", ratio >= row.target))
        if share := row.max_memory_share:
            targets.append((f"{share:.0%} of its memory", ours.peak_mib <= share * timing.peak_mib))
    if row.max_mib:
        targets.append((f"{row.max_mib:.0f} MiB", ours.peak_mib < row.max_mib))
    cells.append(", ".join(text if met else f"{text} **missed**" for text, met in targets))
    return cells, all(met for _, met in targets)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("only", nargs="*", help="run the cases whose names contain one of these words")
    parser.add_argument("--scale", type=float, default=1, help="multiply the inputs' sizes")
    parser.add_argument("--runs", type=int, default=3, help="runs of each program, for the median")
    parser.add_argument("--no-peers", action="store_true", help="time json-regress alone")
    parser.add_argument("--list", action="store_true", help="name the cases")
    parser.add_argument(
        "--table",
        nargs=argparse.REMAINDER,
        help="port or pairing, and its options: print that table of the manual instead",
    )
    options = parser.parse_args()
    if options.table is not None:
        if options.table[:1] not in (["port"], ["pairing"]):
            parser.error("--table takes port or pairing")
        sys.argv = options.table
        importlib.import_module(f"benchmarks.{options.table[0]}_table").main()
        return 0
    chosen = {name: case for name, case in cases().items() if any(w in name for w in options.only or [""])}
    if options.list or not chosen:
        print("\n".join(cases()))
        return 0 if chosen else 2
    print("| Work | Time | Peak MiB | Fastest peer | Speed-up | Target |\n|---|--:|--:|---|--:|---|")
    all_met = True
    for case in chosen.values():
        with tempfile.TemporaryDirectory(prefix="json-regress-benchmark-") as folder:
            for row in case(Path(folder), options.scale):
                programs = [row.ours, *([] if options.no_peers else row.peers)]
                ours, *peers = measure(programs, Path(folder), options.runs)
                cells, met = describe(row, ours, peers)
                all_met &= met
                print(f"| {' | '.join(cells)} |", flush=True)
    return 0 if all_met else 1


if __name__ == "__main__":
    sys.exit(main())
