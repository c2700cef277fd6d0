"""Files and folders in a real S3 server: SeaweedFS, started here on 127.0.0.1."""

import gzip
import json
import os
import shutil
import socket
import subprocess
import time
from pathlib import Path

import numpy as np
import pytest
import s3fs
from safetensors.numpy import save

from json_regress import compare_files
from tests.core.support import error_of, write

KEY, SECRET = "dummy-access-key", "dummy-secret-key"
ROW = {"input_ids": [7, 8, 0], "labels": [-100, 8, 0], "attention_mask": [1, 1, 0]}
RUN = {
    "metrics.json": b'{"loss": NaN, "n": 1}',
    "deep/rows 1+1.jsonl.gz": gzip.compress(b'{"id": 1}\n'),
    "model.safetensors.index.json": b'{"weight_map": {"w": "1.safetensors"}}',
    "1.safetensors": save({"w": np.ones(2, "f4")}),
    "empty.txt": b"",
}


def free_port():
    with socket.socket() as reserved:
        reserved.bind(("127.0.0.1", 0))
        return reserved.getsockname()[1]


@pytest.fixture(scope="module", autouse=True)
def bucket(tmp_path_factory):
    """Starts the server, and points every client of this module, and the commands it runs, at it alone."""
    program = shutil.which("weed")
    assert program, "these tests need `weed` on the PATH: conda-forge has it as seaweedfs"
    folder, port = tmp_path_factory.mktemp("s3"), free_port()
    credentials = [{"accessKey": KEY, "secretKey": SECRET}]
    write(
        folder,
        {"s3.json": {"identities": [{"name": "ci", "credentials": credentials, "actions": ["Admin"]}]}},
    )
    command = [program, "server", "-ip=127.0.0.1", "-ip.bind=127.0.0.1", "-master.telemetry=false", "-dir=."]
    command += ["-s3", "-s3.config=s3.json", f"-s3.port={port}", "-s3.port.iceberg=0"]
    command += ["-master.volumeSizeLimitMB=8", "-volume.max=30", "-master.raftHashicorp"]
    command += ["-filer.localSocket=filer.sock", "-s3.localSocket=s3.sock"]
    command += [f"-{part}.port={free_port()}" for part in ("master", "volume", "filer")]
    grpc_ports = {part: free_port() for part in ("master", "volume", "filer", "s3")}
    command += [f"-{part}.port.grpc={number}" for part, number in grpc_ports.items()]
    with (
        subprocess.Popen(command, cwd=folder, env={"HOME": str(folder)}) as server,
        pytest.MonkeyPatch.context() as patch,
    ):
        try:
            for name in [name for name in os.environ if name.startswith(("AWS_", "FSSPEC_"))]:
                patch.delenv(name)
            for name, value in {
                "AWS_ACCESS_KEY_ID": KEY,
                "AWS_SECRET_ACCESS_KEY": SECRET,
                "AWS_DEFAULT_REGION": "us-east-1",
                "AWS_EC2_METADATA_DISABLED": "true",
                "AWS_ENDPOINT_URL": f"http://127.0.0.1:{port}",
                "AWS_CONFIG_FILE": os.devnull,
                "AWS_SHARED_CREDENTIALS_FILE": os.devnull,
                "no_proxy": "127.0.0.1",
            }.items():
                patch.setenv(name, value)
            yield fill(s3fs.S3FileSystem(skip_instance_cache=True), server)
        finally:
            server.kill()
            # No option moves these sockets into the test's folder.
            for part, number in grpc_ports.items():
                Path(f"/tmp/seaweedfs-{part}-grpc-{number}.sock").unlink(missing_ok=True)


def fill(store, server):
    deadline = time.monotonic() + 60
    while True:
        try:
            store.mkdir("runs")
            break
        except Exception:
            if server.poll() is not None or time.monotonic() > deadline:
                raise
            time.sleep(0.2)
    store.pipe({f"runs/baseline/{name}": content for name, content in RUN.items()})
    store.pipe({"runs/baseline-2/other.json": b"1", "runs/data/part-0.jsonl": json.dumps(ROW).encode()})
    store.call_s3("put_object", Bucket="runs", Key="baseline/marker/", Body=b"")
    return store


@pytest.fixture
def run(cli, tmp_path):
    """The command, which must leave no temporary file and print no credential."""
    scratch = tmp_path / "scratch"
    scratch.mkdir()

    def checked(*arguments, **env):
        done = cli(*arguments, env={"TMPDIR": str(scratch), **env})
        assert not list(scratch.iterdir())
        assert "dummy-" not in done.out + done.err
        return done

    return checked


def test_a_folder_matches_its_local_copy_and_a_failure_replays(run, tmp_path):
    write(tmp_path / "outputs", RUN)
    assert (
        compare_files("s3://runs/baseline/", tmp_path / "outputs")
        .summary()
        .startswith("MATCH  mixed  4 files")
    )
    write(tmp_path / "outputs", {"1.safetensors": save({"w": np.zeros(2, "f4")})})
    failed = run("compare", "s3://runs/baseline", "outputs", "--repro", "b", "--format=json")
    assert [finding["location"]["tensor"] for finding in failed.json["findings"]] == ["w"]
    assert run("replay", "b", "--format=json").out == failed.out


def test_an_index_brings_its_shards(tmp_path):
    write(tmp_path, RUN)
    assert compare_files("s3://runs/baseline/model.safetensors.index.json", tmp_path / "1.safetensors")


def test_a_presigned_url_works_and_is_in_no_output(run, bucket, tmp_path):
    write(tmp_path, {"metrics.json": '{"loss": NaN, "n": 2}'})
    url = bucket.url("runs/baseline/metrics.json")
    done = run("compare", url, "metrics.json", "--report", "r", "--html", "h", "--junit", "j", "--repro", "b")
    assert (done.code, "Signature" in url) == (1, True)
    for name in "rhjb":
        text = (tmp_path / name).read_text()
        assert ("Signature" in text, KEY in text) == (False, False)


def test_the_audit_reads_a_folder(run):
    done = run("sft", "audit", "s3://runs/data", "--roles", "all", "--format=json")
    assert "PADDING_SUPERVISED" in done.json["report"]["finding_counts"]


@pytest.mark.parametrize("url", ["s3://runs/gone.json", "s3://runs/base", "s3://no-bucket/a.json"])
def test_what_is_not_there(url):
    assert f"{url}: there is no such file" in compare_files(url, url).summary()


def test_wrong_credentials(run):
    done = run("compare", "s3://runs/baseline", "b", "--format=json", AWS_SECRET_ACCESS_KEY="dummy-wrong")
    assert error_of(done) == ("io_error", "s3://runs/baseline: access is denied: check the credentials")


def test_a_server_that_is_down(run):
    down = {"AWS_ENDPOINT_URL": f"http://127.0.0.1:{free_port()}", "JSON_REGRESS_URL_TIMEOUT": "2"}
    code, message = error_of(run("compare", "s3://runs/baseline", "b", "--format=json", **down))
    assert code == "io_error"
    assert "unreachable" in message or "Connection refused" in message
