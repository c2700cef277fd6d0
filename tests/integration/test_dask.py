"""A real cluster of two worker processes on the loopback address."""

import json
import os
import signal
import socket
import subprocess
import threading
import time

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from distributed import Client, LocalCluster
from safetensors.numpy import save_file

from tests.conftest import COMMAND
from tests.core.support import error_of, write


def local_cluster(workers):
    return LocalCluster(
        n_workers=workers,
        threads_per_worker=1,
        processes=True,
        host="127.0.0.1",
        dashboard_address=None,
        scheduler_kwargs={"dashboard_address": "127.0.0.1:0"},
    )


@pytest.fixture(scope="module")
def client():
    with local_cluster(2) as cluster, Client(cluster) as client:
        yield client


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    folder = tmp_path_factory.mktemp("shared")
    chance = np.random.default_rng(0)
    for shard in range(24):
        ids = chance.integers(5, 1000, (400, 60)).tolist()
        rows = [{"input_ids": row, "labels": [-100] * 9 + row[9:]} for row in ids]
        rows[shard]["labels"][20] = 1
        rows[7]["id"] = f"used-twice-{shard % 20}"
        write(folder, {f"rows/{shard:02}.jsonl": "\n".join(map(json.dumps, rows))})
    for side, shards in (("e", 3), ("a", 4)):
        write(folder, {f"{side}/{n}.json": {"n": n, "odd": side * (n % 7 == 0)} for n in range(1500)})
        write(folder, {f"{side}/notes.txt": side})
        np.save(folder / side / "x.npy", np.arange(3) * (1 if side == "a" else 2))
        tensors = {f"h.{n}": np.arange(1 << 20, dtype="f4") + (side == "a" and n % 5 == 0) for n in range(24)}
        places = {name: f"{index % shards}.safetensors" for index, name in enumerate(tensors)}
        write(folder, {f"{side}-model/model.safetensors.index.json": {"weight_map": places}})
        for shard in set(places.values()):
            held = {name: tensors[name] for name in tensors if places[name] == shard}
            save_file(held, folder / f"{side}-model" / shard)
        ids = np.arange(3_000_000)
        table = pa.table({"id": ids, "day": ids // 500_000, "x": ids + (side == "a") * (ids % 999_983 == 0)})
        pq.write_to_dataset(table, folder / f"{side}-table", ["day"], use_threads=False)
    return folder


AUDIT = ["sft", "audit", *(f"rows/{shard:02}.jsonl" for shard in range(24)), "--roles", "all", "--unpacked"]
WORK = {
    "audit": AUDIT,
    "directories": ["compare", "e", "a", "--rule", 'files=[{"match": "1*.json", "ignore_paths": ["/odd"]}]'],
    "shards": ["compare", *(f"{side}-model/model.safetensors.index.json" for side in "ea")],
    "partitioned tables": ["compare", "e-table", "a-table"],
    "model folders": ["compare", "e-model", "a-model"],
}


def executed(client):
    return sum(client.run(lambda dask_worker: dask_worker.state.executed_count).values())


@pytest.mark.parametrize("work", WORK)
def test_the_report_is_the_local_one(cli, client, data, work):
    local = cli(*WORK[work], "--format", "json", "--jobs", "1", cwd=data)
    before = executed(client)
    remote = cli(*WORK[work], "--format", "json", "--dask", client.scheduler.address, cwd=data)
    assert (remote.code, remote.out) == (1, local.out)
    assert executed(client) > before + 1
    if work == "audit":
        assert remote.json["report"]["finding_counts"]["INVALID_SAMPLE_ID"]["findings"] == 4


@pytest.mark.parametrize("work", ["audit", "directories"])
def test_a_worker_killed_part_way_changes_nothing(cli, client, data, work):
    local = cli(*WORK[work], "--format", "json", "--jobs", "1", cwd=data)
    client.wait_for_workers(2)
    address, victim = next(iter(client.run(os.getpid).items()))
    # Frozen, it is given tasks that it cannot finish, so the kill is sure to come part-way.
    os.kill(victim, signal.SIGSTOP)
    command = [*COMMAND, *WORK[work], "--format", "json", "--dask", client.scheduler.address]
    with subprocess.Popen(command, cwd=data, stdout=subprocess.PIPE, text=True) as process:
        try:
            while not client.processing()[address]:
                assert process.poll() is None
                time.sleep(0.02)
        finally:
            os.kill(victim, signal.SIGKILL)
        assert process.communicate(timeout=120)[0] == local.out
    assert process.returncode == 1


@pytest.mark.parametrize("work", ["audit", "directories", "shards"])
def test_a_file_that_the_workers_cannot_read_is_an_error(cli, client, data, work):
    # /proc/self/cwd is the data's folder for the command, and another for the workers.
    names = [f"/proc/self/cwd/{word}" if (data / word).exists() else word for word in WORK[work]]
    run = cli(*names, "--dask", client.scheduler.address, cwd=data)
    assert (run.code, run.out.split()[0]) == (2, "ERROR")
    assert "No such file" in run.out


@pytest.mark.parametrize("listening", [False, True])
def test_an_unreachable_scheduler(cli, data, listening):
    with socket.create_server(("127.0.0.1", 0)) if listening else socket.socket() as ours:
        if not listening:
            ours.bind(("127.0.0.1", 0))
        address = f"tcp://127.0.0.1:{ours.getsockname()[1]}"
        code, message = error_of(cli("compare", "e", "e", "--dask", address, "--format", "json", cwd=data))
        audit = cli(*AUDIT, "--dask", address, "--format", "json", cwd=data)
    assert (code, audit.code, audit.json["ok"]) == ("io_error", 2, False)
    assert f"{address} cannot be reached" in message


def test_a_cluster_without_workers(cli, data):
    with local_cluster(0) as cluster:
        run = cli("compare", "e", "e", "--dask", cluster.scheduler_address, "--format", "json", cwd=data)
    assert "has no workers" in error_of(run)[1]


def test_a_cluster_with_one_thread(cli, data):
    with local_cluster(1) as cluster:
        run = cli("compare", "e", "a", "--dask", cluster.scheduler_address, "--format", "json", cwd=data)
    assert (run.code, run.out) == (1, cli("compare", "e", "a", "--format", "json", cwd=data).out)


def test_an_adaptive_cluster_that_is_slow_to_grow_from_no_workers(cli, data):
    with local_cluster(0) as cluster:
        # It asks what the scheduler wants, but may not grow until a fixed cluster would have been refused.
        adaptive = cluster.adapt(minimum=0, maximum=0, interval="200ms")
        threading.Timer(14, setattr, [adaptive, "maximum", 1]).start()
        run = cli("compare", "e", "a", "--dask", cluster.scheduler_address, "--format", "json", cwd=data)
    assert (run.code, run.json["statistics"]["total_files"]) == (1, 1502)
