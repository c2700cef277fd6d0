"""The one input layer, and outputs on file systems that have no hard links."""

import bz2
import errno
import gzip
import lzma
import os
import pickle
import threading

import pytest
from hypothesis import given
from hypothesis import strategies as st

from json_regress import inputs
from json_regress.outputs import write_new
from json_regress.plugin import Failure, Source
from tests.core.support import error_of

TEXTS = st.lists(st.sampled_from(["a", "é", "bcdefgh", "\n", "\r\n", "\r"]), max_size=30).map("".join)
SIZES = st.integers(1, 20)


def saved(folder, data):
    (folder / "data").write_bytes(data)
    return Source.from_path("actual", folder / "data")


def blocks_of(source, block_bytes, limit=1000, within=None):
    with inputs.open_text(source) as text:
        return list(inputs.line_blocks(text, block_bytes, limit, within))


def with_line_feeds(text):
    return "".join(line + "\n" for line in text.splitlines()).encode()


@given(text=TEXTS, encoding=st.sampled_from(["utf-8", "utf-8-sig"]), range_bytes=SIZES, block_bytes=SIZES)
def test_each_line_has_one_owner_wherever_the_cuts_fall(tmp_path, text, encoding, range_bytes, block_bytes):
    source = saved(tmp_path, text.encode(encoding))
    blocks = []
    for within in inputs.byte_ranges(source, source.size(), range_bytes):
        owned = blocks_of(source, block_bytes, within=within)
        assert not owned or inputs.lines_before(source, within) == b"".join(blocks).count(b"\n")
        blocks += owned
    assert b"".join(blocks) == with_line_feeds(text)
    assert all(block.endswith(b"\n") for block in blocks)


@given(text=TEXTS, limit=st.integers(2, 20), block_bytes=SIZES)
def test_only_a_line_past_the_limit_is_refused(tmp_path, text, limit, block_bytes):
    source = saved(tmp_path, text.encode())
    if max(map(len, with_line_feeds(text).split(b"\n"))) > limit:
        with pytest.raises(inputs.LineTooLong):
            blocks_of(source, block_bytes, limit)
    else:
        assert b"".join(blocks_of(source, block_bytes, limit)) == with_line_feeds(text)


@given(
    text=TEXTS,
    encoding=st.sampled_from(["utf-8", "utf-8-sig", "utf-16", "utf-32"]),
    compress=st.sampled_from([gzip.compress, bz2.compress, lambda data: lzma.compress(data, preset=0)]),
    cut=st.integers(0, 100),
    step=SIZES,
)
def test_joined_streams_read_as_one_text(tmp_path, monkeypatch, text, encoding, compress, cut, step):
    monkeypatch.setattr(inputs.text, "_INPUT_BYTES", step)
    monkeypatch.setattr(inputs.text, "_BLOCK_BYTES", step)
    data = text.encode(encoding)
    source = saved(tmp_path, compress(data[:cut]) + compress(data[cut:]))
    assert inputs.byte_ranges(source, source.size(), 10) is None
    assert b"".join(blocks_of(source, 10)) == with_line_feeds(text)


def test_a_change_is_named_in_place_of_the_damage_that_it_seems_to_be(tmp_path):
    source = saved(tmp_path, b"[1, 2]")
    with pytest.raises(Failure, match="changed while it was being read"), inputs.unchanged(source):
        source.path.write_bytes(b"[1")
        raise source.failure("invalid_json", "the text ends before the value does")


def test_a_worker_goes_by_the_size_alone(tmp_path):
    snapshot = inputs.Snapshot(saved(tmp_path, b"one"))
    sent = pickle.loads(pickle.dumps(snapshot))
    os.utime(tmp_path / "data", (0, 0))
    sent.check()
    with pytest.raises(Failure, match="changed"):
        snapshot.check()
    saved(tmp_path, b"three")
    with pytest.raises(Failure, match="changed"):
        sent.check()


def test_standard_input_that_is_closed(cli, tmp_path):
    (tmp_path / "a.json").write_text("1")
    run = cli("compare", "a.json", "-", "--format", "json", preexec_fn=lambda: os.close(0))
    assert error_of(run) == ("io_error", "-: standard input is closed")
    audit = cli("sft", "audit", "-", preexec_fn=lambda: os.close(0))
    assert (audit.code, "standard input is closed" in audit.out) == (2, True)


# ENOTSUP is 45 on macOS, where it differs from EOPNOTSUPP.
@pytest.mark.parametrize("number", [45, errno.ENOTSUP, errno.EPERM])
def test_outputs_appear_without_hard_links_and_replace_nothing(tmp_path, monkeypatch, number):
    def refuse(*_):
        raise OSError(number, "Operation not supported")

    monkeypatch.setattr(os, "link", refuse)
    write_new({tmp_path / "report": [b"first"]})
    with pytest.raises(Failure, match="exists"):
        write_new({tmp_path / "other": [b"second"], tmp_path / "report": [b"second"]})
    assert {path.name: path.read_bytes() for path in tmp_path.iterdir()} == {"report": b"first"}


def test_an_abandoned_reader_waits_for_no_thread(tmp_path, monkeypatch):
    """The garbage collector may close it inside `Thread.start`, where a join never returns."""

    def lines():
        with inputs.open_text(saved(tmp_path, gzip.compress("1\n2\n".encode("utf-16")))) as text:
            yield from text

    reader, joined = lines(), []
    assert next(reader) == b"1\n"
    monkeypatch.setattr(threading.Thread, "join", joined.append)
    reader.close()
    assert joined == []
