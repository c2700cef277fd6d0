"""URLs, against an HTTP server that the tests start on 127.0.0.1."""

import contextlib
import gzip
import http.server
import json
import socket
import tempfile
import threading

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from safetensors.numpy import save

from json_regress import compare_files
from json_regress.inputs import shown_name
from json_regress_sft import audit
from tests.core.support import error_of, write

QUERY = "?sig=a%2Fb%3Dhunter2&se=1"
FILES = {
    "/a.json": b'{"n": 1}',
    "/a%20b.jsonl.gz": gzip.compress(b'{"n": 1}\n'),
    "/rows.jsonl": b'{"input_ids": [7, 8, 0], "labels": [-100, 8, 0], "attention_mask": [1, 1, 0]}\n',
    "/m/model.safetensors.index.json": b'{"weight_map": {"w": "1.safetensors"}}',
    "/m/1.safetensors": save({"w": np.ones(2, "f4")}),
    "/lost/model.safetensors.index.json": b'{"weight_map": {"w": "1.safetensors"}}',
}
ENCODED = {"/encoded.jsonl": gzip.compress(b"1\n"), "/encoded-cut.jsonl": gzip.compress(b"1\n")[:-8]}
ENCODED["/encoded.safetensors"] = gzip.compress(FILES["/m/1.safetensors"])
ENCODED["/twice.jsonl.gz"] = gzip.compress(ENCODED["/encoded.jsonl"])
ENCODED["/once.jsonl.gz"] = ENCODED["/encoded.jsonl"]
SPELLINGS = {"/x.safetensors": "x-gzip", "/list.safetensors": "gzip,aws-chunked"}
ENCODED |= dict.fromkeys(SPELLINGS, ENCODED["/encoded.safetensors"])


class Handler(http.server.BaseHTTPRequestHandler):
    def do_GET(self):
        path = self.path.removesuffix(QUERY)
        if path == self.path:
            self.send_error(403)
        elif path in FILES:
            self.answer(len(FILES[path]), FILES[path])
        elif path == "/cut.json":
            self.answer(100, b"1")
        elif path in ENCODED:
            self.answer(len(ENCODED[path]), ENCODED[path], encoding=SPELLINGS.get(path, "gzip"))
        elif path.startswith("/status/"):
            self.answer(1, b"1", status=int(path.removeprefix("/status/")))
        elif path == "/moved.json":
            self.send_response(302)
            self.send_header("Location", "/elsewhere?token=hunter2")
            self.end_headers()
        elif path == "/silent.json":
            self.server.is_over.wait()
        elif path == "/drip.json":
            self.answer(10**6, b"")
            with contextlib.suppress(OSError):
                while not self.server.is_over.wait(0.05):
                    self.wfile.write(b" ")
        else:
            self.send_error(404)

    def answer(self, length, body, encoding=None, status=200):
        self.send_response(status)
        if encoding:
            self.send_header("Content-Encoding", encoding)
        self.send_header("Content-Length", str(length))
        self.end_headers()
        self.wfile.write(body)

    def log_message(self, *_):
        pass


@pytest.fixture(scope="module")
def host():
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        server.is_over = threading.Event()
        threading.Thread(target=server.serve_forever, args=(0.05,), daemon=True).start()
        yield f"127.0.0.1:{server.server_port}"
        server.is_over.set()
        server.shutdown()


@pytest.fixture
def url(host, tmp_path, monkeypatch):
    """Makes a URL with a password and a signature. Afterwards, no temporary file may be left."""
    scratch = tmp_path / "scratch"
    scratch.mkdir()
    monkeypatch.setattr(tempfile, "tempdir", str(scratch))
    monkeypatch.setenv("TMPDIR", str(scratch))
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    yield lambda path, host=host: f"http://ci:hunter2@{host}{path}{QUERY}"
    assert not list(scratch.iterdir())


def test_no_output_shows_the_password_or_the_signature(cli, tmp_path, url, host):
    write(tmp_path, {"b.json": {"n": 2}})
    outputs = ["--report", "r", "--html", "h", "--junit", "j", "--repro", "b"]
    run = cli("compare", url("/a.json"), "b.json", *outputs)
    assert (run.code, run.out.split()[:2]) == (1, ["MISMATCH", "json"])
    written = {name: (tmp_path / name).read_text() for name in "rhjb"}
    assert not any("hunter2" in text for text in (run.out, run.err, *written.values()))
    assert json.loads(written["b"])["source_manifest"]["expected_file"] == f"http://{host}/a.json"
    assert cli("replay", "b", "--format", "json").out == written["r"]


@pytest.mark.parametrize("before", [["compare", "a", "b", "c"], ["compare", "a", "b", "--jobs"], []])
def test_a_usage_error_does_not_quote_them_either(cli, url, before):
    run = cli(*before, url("/a.json"))
    assert (run.code, "hunter2" in run.out + run.err) == (2, False)


def test_a_body_that_the_server_compressed_must_be_whole(tmp_path, url):
    write(tmp_path, {"a.jsonl": "1\n"})
    assert compare_files(url("/encoded.jsonl"), tmp_path / "a.jsonl")
    report = compare_files(url("/encoded-cut.jsonl"), tmp_path / "a.jsonl")
    assert (report.status, report["first_difference"]["code"]) == ("error", "invalid_input")


@pytest.mark.parametrize("path", ["/encoded.safetensors", "/twice.jsonl.gz", "/once.jsonl.gz", *SPELLINGS])
def test_the_servers_compression_is_undone_for_any_format(tmp_path, url, path):
    write(tmp_path, {"a.jsonl": "1\n", "a.safetensors": FILES["/m/1.safetensors"]})
    assert compare_files(url(path), tmp_path / ("a.jsonl" if "jsonl" in path else "a.safetensors"))


@pytest.mark.parametrize("status", [202, 206, 300])
def test_an_answer_that_is_not_the_whole_file_is_refused(url, status):
    assert compare_files(url("/status/200"), url("/status/203"))
    report = compare_files(url("/status/200"), url(f"/status/{status}"))
    assert report["first_difference"]["code"] == "io_error"
    assert f"HTTP status {status}, and not with the whole file" in report.summary()


def test_a_compressed_file_and_an_index_with_its_shards(tmp_path, url):
    write(tmp_path, {"a.jsonl": '{"n": 1.0}', "w.safetensors": save({"w": np.zeros(2, "f4")})})
    assert compare_files(url("/a%20b.jsonl.gz"), tmp_path / "a.jsonl")
    report = compare_files(url("/m/model.safetensors.index.json"), tmp_path / "w.safetensors")
    assert report["first_difference"]["location"]["tensor"] == "w"


@pytest.mark.parametrize(
    ("path", "cause"),
    [
        ("/gone.json", "no such file"),
        ("/moved.json", "HTTP status 403"),
        ("/cut.json", "not whole"),
        ("/silent.json", "too slow"),
        ("/drip.json", "too slow"),
        ("/m/", "cannot list a folder"),
    ],
)
def test_a_bad_download_is_an_error_with_its_cause(url, host, monkeypatch, path, cause):
    if cause == "too slow":
        monkeypatch.setenv("JSON_REGRESS_URL_TIMEOUT", "0.3")
    report = compare_files(url(path), url(path))
    assert report.exit_code == 2
    assert f"http://{host}{path}: " in report.summary()
    assert cause in report.summary()
    assert "hunter2" not in report.to_json()


def test_a_shard_that_is_missing_is_named(url):
    index = url("/lost/model.safetensors.index.json")
    assert "/lost/1.safetensors: there is no such file" in compare_files(index, index).summary()


def test_the_command_ends_although_the_server_never_answers(cli, url):
    run = cli("compare", url("/silent.json"), "b", "--format=json", env={"JSON_REGRESS_URL_TIMEOUT": "0.3"})
    assert error_of(run)[0] == "io_error"
    assert "hunter2" not in run.out + run.err


def test_a_port_on_which_nothing_listens(url):
    with socket.socket() as reserved:
        reserved.bind(("127.0.0.1", 0))
        address = url("/a.json", f"127.0.0.1:{reserved.getsockname()[1]}")
        assert "Connection refused" in compare_files(address, address).summary()


@pytest.mark.parametrize(
    "form", ["http://ci:hun/ter2@{}/a", "http://ci:hun?ter2@{}/a", "zip::http://ter2@{}/a"]
)
def test_a_url_that_could_be_misread_is_refused_unseen(host, form):
    report = compare_files(form.format(host), "b")
    assert (report["first_difference"]["code"], "ter2" in report.to_json()) == ("usage_error", False)


@given(st.text("a:@/?#=&", max_size=5), st.text("a:@/?#=&", max_size=5))
def test_no_secret_is_left_in_a_shown_name(password, query):
    assert "SECRET" not in shown_name(f"https://ci:x{password}SECRET@host/a.json?{query}SECRET") or (
        # With an @ and then a / in it, this is a well-formed URL of another host.
        "/" in password.partition("@")[2]
    )


def test_the_audit_reads_urls(cli, tmp_path, url):
    assert list(audit([url("/rows.jsonl")], roles="all", unpacked=True)["finding_counts"]) == [
        "PADDING_SUPERVISED"
    ]
    run = cli("sft", "audit", url("/rows.jsonl"), "--roles", "all", "--html", "h", "--report", "r")
    assert (run.code, "look closer" in run.out) == (1, True)
    assert "hunter2" not in run.out + run.err + (tmp_path / "h").read_text() + (tmp_path / "r").read_text()
