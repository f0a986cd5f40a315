#!/usr/bin/env python3
"""Builds and runs the benchmarks, and prints their medians. See docs/performance.md."""

import argparse
import json
import os
import resource
import statistics
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Any, NamedTuple

HERE = Path(__file__).resolve().parent
BUILT = HERE / "target/tuned"
PROGRAM = HERE.parent / "target/release/subagent"
TIMEOUT_S = 300

Row = dict[str, Any]


class Peer(NamedTuple):
    package: str
    driver: str
    env: dict[str, str]


class Case(NamedTuple):
    workload: str
    n: int
    concurrency: int
    requests_each: int


ARCHIVE = {"BENCH_ARCHIVE": "1"}
PEERS = {
    "bare loop": Peer("peer-floor", "peer-floor", {}),
    "rig": Peer("peer-rig", "peer-rig", {}),
    "api": Peer("peer-subagent", "peer-api", {}),
    "api, archive": Peer("peer-subagent", "peer-api", ARCHIVE),
    "rpc": Peer("peer-subagent", "peer-rpc", {}),
    "rpc, archive": Peer("peer-subagent", "peer-rpc", ARCHIVE),
    "api, Messages": Peer("peer-subagent", "peer-api", {"BENCH_API": "messages"}),
    "api, Responses": Peer("peer-subagent", "peer-api", {"BENCH_API": "responses"}),
}
CASES = {
    "fanout": Case("fanout", 1000, 64, 4),
    "long": Case("long", 16, 16, 100),
    "paced": Case("paced", 512, 256, 4),
    "hold10k": Case("hold", 10_000, 256, 1),
}


def build(packages: set[str]) -> None:
    subprocess.check_call(["cargo", "build", "--release", "--locked"], cwd=HERE.parent)
    # One at a time, so that none inherits another's reqwest features.
    for package in sorted(packages | {"scripted-model"}):
        subprocess.check_call(
            ["cargo", "build", "--profile=tuned", "--locked", "-p", package], cwd=HERE
        )


def run_once(peer: Peer, case: Case, scratch: Path) -> Row:
    folder = Path(tempfile.mkdtemp(dir=scratch))
    file = folder / "file.txt"
    file.write_text(
        "".join(f"line {i:02} of the file".ljust(63, ".") + "\n" for i in range(64))
    )
    # A bare environment: no proxies, provider keys or tracing settings reach a peer.
    env = {
        "HOME": str(folder),
        "BENCH_FILE": str(file),
        "BENCH_PROGRAM": str(PROGRAM),
        **peer.env,
    }
    with subprocess.Popen(
        [BUILT / "scripted-model"], stdout=subprocess.PIPE, text=True
    ) as server:
        try:
            assert server.stdout
            base_url = server.stdout.readline().split()[-1]
            command = [
                str(BUILT / peer.driver),
                base_url,
                case.workload,
                str(case.n),
                str(case.concurrency),
            ]
            row: Row = json.loads(
                subprocess.check_output(command, env=env, timeout=TIMEOUT_S)
            )
        finally:
            server.terminate()
    stats = row["server"]
    if not (
        row["completed"] == row.get("live", case.n) == case.n
        and stats["requests"] == case.n * case.requests_each
        and stats["rejected"] == 0
        # Only this workload waits for the server to see its responses close.
        and (case.workload != "hold" or stats["open"] == 0)
    ):
        sys.exit(f"a run was incomplete, or left responses open: {row}")
    row["cpuUsPerRequest"] = row["cpuMs"] * 1000 / stats["requests"]
    return row


def print_table(name: str, rows_by_peer: dict[str, list[Row]]) -> None:
    columns = (
        ["rssPerLiveKb", "settledMs"]
        if CASES[name].workload == "hold"
        else ["cpuUsPerRequest"]
    )
    medians = {
        peer: {
            column: statistics.median(row[column] for row in rows) for column in columns
        }
        for peer, rows in rows_by_peer.items()
    }
    bases = [base for base in ("bare loop", "rig") if base in medians]
    headings = [
        heading
        for column in columns
        for heading in (column, *(f"÷ {base}" for base in bases))
    ]
    print(f"\n| {name} | {' | '.join(headings)} |\n{'|---' * (len(headings) + 1)}|")
    for peer, own in medians.items():
        cells = []
        for column in columns:
            cells += [
                f"{own[column]:.0f}",
                *(f"{own[column] / medians[base][column]:.2f}" for base in bases),
            ]
        print(f"| {peer} | {' | '.join(cells)} |", flush=True)


def run_wide() -> None:
    registry = Path(
        os.environ.get("CARGO_HOME", Path.home() / ".cargo"), "registry/src"
    )
    env = {
        "BENCH_TREE": str(next(registry.iterdir())),
        "BENCH_PROGRAM": str(PROGRAM),
        **os.environ,
    }
    print(flush=True)
    subprocess.check_call([BUILT / "wide"], env=env)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--peers", nargs="+", choices=PEERS, default=list(PEERS))
    parser.add_argument(
        "--cases", nargs="+", choices=[*CASES, "wide"], default=[*CASES, "wide"]
    )
    parser.add_argument("--runs", type=int, default=5)
    parser.add_argument(
        "--scale",
        type=int,
        default=1,
        help="multiplies the subagents of all but hold10k",
    )
    args = parser.parse_args()

    build({PEERS[peer].package for peer in args.peers} | ({"wide"} & set(args.cases)))
    _, most_files = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (most_files, most_files))
    # Archives are deleted only at the end, since that would slow the next run's disk.
    with tempfile.TemporaryDirectory() as scratch:
        for name in (name for name in args.cases if name in CASES):
            case = CASES[name]
            holds = case.workload == "hold"
            case = case._replace(n=case.n * (1 if holds else args.scale))
            # Only Chat Completions has a script for a reply that hangs.
            peers = [
                peer
                for peer in args.peers
                if not (holds and "BENCH_API" in PEERS[peer].env)
            ]
            rows: dict[str, list[Row]] = {peer: [] for peer in peers}
            for _ in range(args.runs):
                for peer in peers:
                    rows[peer].append(run_once(PEERS[peer], case, Path(scratch)))
            print_table(name, rows)
        if "wide" in args.cases:
            run_wide()


if __name__ == "__main__":
    main()
