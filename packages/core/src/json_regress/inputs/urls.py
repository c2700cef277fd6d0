"""Downloading a file or a folder that a URL names, through fsspec.

A URL may hold a password or a signature, so it goes no further than this module. Everything else knows the
input by its shown name:

    https://ci:hunter2@example.org/run/metrics.json?X-Amz-Signature=1f3a   as given
    https://example.org/run/metrics.json                                   as shown

The libraries' own messages quote URLs, those of redirects too, so a cause is worded here from the error's
type and status alone.
"""

import errno
import math
import os
import posixpath
import queue
import shutil
import socket
import threading
import time
import urllib.parse
from collections import deque
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from json_regress.errors import Failure
from json_regress.inputs.source import Source, stays_inside
from json_regress.inputs.text import open_expanded

TIMEOUT_VARIABLE = "JSON_REGRESS_URL_TIMEOUT"
TIMEOUT_SECONDS = 30.0
MIN_PROGRESS_BYTES = 64 << 10
"""A download must get this far, or finish a file, within each timeout."""
MAX_UNANNOUNCED_BYTES = 8 << 30
_PARALLEL_FILES = 8
_ERRNOS = {errno.ECONNREFUSED, errno.ECONNRESET, errno.EHOSTUNREACH, errno.ENETUNREACH, errno.ENOSPC}
_HTTP = ("http", "https")
_WHOLE_FILE = (200, 203)
"""The HTTP statuses whose body is the file. That of 206 is a part, and that of 202 or 300 is a notice."""
_EXTRAS = {"s3": "s3fs", "s3a": "s3fs", "gs": "gcsfs", "gcs": "gcsfs", "hf": "huggingface_hub"}


def download(side: str, url: str, name: str, folder: Path) -> Source:
    """Copy what `url` names into the empty `folder`, and give it as a source called `name`."""
    failing = Source(side, name)
    remote = _Remote(url, failing)
    last = urllib.parse.unquote(name.rstrip("/").rpartition("/")[2])
    path = folder / (last if stays_inside(last) and "/" not in last else "download")
    if remote.scheme in _HTTP and name.endswith("/"):
        cause = "HTTP cannot list a folder reliably: name a file, or use s3://, gs:// or hf://"
        raise failing.failure("usage_error", cause)
    remote.copy_to(path)
    return Source(side, name, path, fetch=remote.fetch_sibling)


class _Cancelled(Exception):
    """Ends a transfer that nobody waits for any more."""


class _Remote:
    """One URL. It is a plain class, so that its `repr` does not show the URL."""

    def __init__(self, url: str, source: Source) -> None:
        self._url = url
        self._source = source
        self.scheme = url.partition("://")[0].lower()
        self._is_encoded = False

    def fetch_sibling(self, relative: str, path: Path) -> None:
        """Download a file that this one names, such as a shard. The query goes with it."""
        base, mark, query = self._url.partition("?")
        quoted = urllib.parse.quote(relative) if self.scheme in _HTTP else relative
        name = posixpath.join(posixpath.dirname(self._source.name), relative)
        url = posixpath.join(posixpath.dirname(base), quoted) + (mark + query if self.scheme in _HTTP else "")
        path.parent.mkdir(parents=True, exist_ok=True)
        try:
            _Remote(url, Source(self._source.side, name)).copy_to(path)
        except Failure:
            if path.is_file():
                path.unlink()
            raise

    def copy_to(self, path: Path) -> None:
        """Download the file, or every file of the folder, within the deadline."""
        transfer = _Transfer(self._source)
        try:
            system, root = self._file_system()
            files: deque[tuple[str, Path]] = deque()
            transfer.run([lambda: files.extend(self._list(system, root, path))])
            for _, local in files:
                local.parent.mkdir(parents=True, exist_ok=True)
            transfer.run([lambda: transfer.copy_all(system, files)] * min(len(files), _PARALLEL_FILES))
            if self._is_encoded:
                self._expand(path)
            return
        except Failure:
            raise
        except Exception as error:
            cause = self._cause(error)
        # Raised outside the handler, the failure does not keep the library's error, which quotes the URL.
        raise self._source.failure("io_error", cause)

    async def _check_response(self, response: Any) -> None:
        """aiohttp calls this for the last response, after any redirects and before its body is read."""
        # fsspec raises for the statuses of errors, and would save the body of any other.
        if response.status < 400 and response.status not in _WHOLE_FILE:
            cause = f"the server answered with HTTP status {response.status}, and not with the whole file"
            raise self._source.failure("io_error", cause)
        # A bucket sends an object in the encoding that it was stored with, whatever was asked for.
        # The header is a list, such as `gzip,aws-chunked`, and `x-gzip` is another name for gzip.
        self._is_encoded = "gzip" in response.headers.get("Content-Encoding", "").lower()

    def _expand(self, path: Path) -> None:
        """Undo the server's compression, under the checks and limits of any archive."""
        packed = path.rename(path.with_name(path.name + ".packed"))
        with (
            open_expanded(Source(self._source.side, self._source.name, packed)) as body,
            path.open("xb") as file,
        ):
            shutil.copyfileobj(body, file)
        packed.unlink()

    def _file_system(self) -> tuple[Any, str]:
        import fsspec

        options: dict[str, Any] = {"skip_instance_cache": True}
        if self.scheme in _HTTP:
            import aiohttp

            # A signature covers the query as it is spelt. The deadline is ours, not aiohttp's five minutes.
            options["encoded"] = "?" in self._url
            options["client_kwargs"] = {"timeout": aiohttp.ClientTimeout(total=None), "trust_env": True}
            # aiohttp would expand a cut gzip body without a word, so `_expand` does that instead.
            options["client_kwargs"]["auto_decompress"] = False
            options["client_kwargs"]["raise_for_status"] = self._check_response
            options["headers"] = {"Accept-Encoding": "identity"}
        elif _EXTRAS.get(self.scheme) == "s3fs":
            # Parts that are fetched in parallel report no progress until each is whole.
            options["max_concurrency"] = 1
        system, root = fsspec.core.url_to_fs(self._url, **options)
        return system, root

    def _list(self, system: Any, root: str, path: Path) -> Iterator[tuple[str, Path]]:
        # A signed URL is valid for one GET, so nothing else is asked of an HTTP server.
        if self.scheme in _HTTP or system.info(root)["type"] != "directory":
            yield root, path
            return
        path.mkdir()
        prefix = root.rstrip("/") + "/"
        for key in system.find(root):
            relative = key.removeprefix(prefix)
            # Object stores mark a folder with an empty object.
            if key.endswith("/") or key == root:
                continue
            if relative == key or not stays_inside(relative) or posixpath.normpath(relative) != relative:
                raise self._source.failure("invalid_input", f"the name {relative!r} cannot be that of a file")
            yield key, path / relative

    def _cause(self, error: BaseException) -> str:
        if isinstance(error, ImportError):
            more = f", and {_EXTRAS[self.scheme]}" if self.scheme in _EXTRAS else ""
            return f"reading {self.scheme}:// needs the `url` extra of json-regress{more}"
        chain = [error]
        while (earlier := chain[-1].__cause__ or chain[-1].__context__) and earlier not in chain:
            chain.append(earlier)
        for each in chain:
            if isinstance(status := getattr(each, "status", None), int) and status >= 400:
                return f"the server answered with HTTP status {status}"
            if isinstance(each, socket.gaierror):
                return "the host's name cannot be resolved"
            if isinstance(each, OSError) and "SSL" not in type(each).__name__ and each.errno in _ERRNOS:
                return f"cannot be downloaded: {os.strerror(each.errno or 0)}"
        if isinstance(error, FileNotFoundError):
            return "there is no such file or folder"
        if isinstance(error, PermissionError):
            return "access is denied: check the credentials"
        if isinstance(error, ValueError) and str(error).startswith("Protocol not known"):
            return f"fsspec knows no protocol {self.scheme}://"
        names = dict.fromkeys(type(each).__name__ for each in chain)
        return f"cannot be downloaded, or not whole: {', from '.join(names)}"


class _Transfer:
    """Runs a download in threads, so that the caller can give up on a server that stalls or drips."""

    def __init__(self, source: Source) -> None:
        self._source = source
        self._timeout = _timeout()
        self._progress = 0
        self._is_over = False

    def run(self, tasks: list[Callable[[], None]]) -> None:
        """Wait for all the tasks. The first error among them is raised, or a `Failure` at the deadline."""
        outcomes: queue.SimpleQueue[BaseException | None] = queue.SimpleQueue()

        def work(task: Callable[[], None]) -> None:
            try:
                task()
                outcomes.put(None)
            except BaseException as error:
                outcomes.put(error)

        # A thread that is stuck in a library must not keep the process from ending, as a pool's would.
        for task in tasks:
            threading.Thread(target=work, args=(task,), daemon=True).start()
        running, mark, deadline = len(tasks), self._progress, time.monotonic() + self._timeout
        try:
            while running:
                try:
                    if error := outcomes.get(timeout=0.1):
                        raise error
                    running -= 1
                except queue.Empty:
                    if self._progress - mark >= MIN_PROGRESS_BYTES:
                        mark, deadline = self._progress, time.monotonic() + self._timeout
                    elif time.monotonic() > deadline:
                        raise self._too_slow() from None
        except BaseException:
            self._is_over = True
            raise

    def copy_all(self, system: Any, files: deque[tuple[str, Path]]) -> None:
        """Take files from the queue, which other threads share, until it is empty."""
        import fsspec

        while not self._is_over:
            try:
                key, path = files.popleft()
            except IndexError:
                return
            system.get_file(key, str(path), callback=fsspec.Callback(hooks={"watch": self._watcher()}))
            self._progress += MIN_PROGRESS_BYTES

    def _watcher(self) -> Callable[..., None]:
        seen = 0

        def watch(size: int | None, received: int, **_: object) -> None:
            nonlocal seen
            if self._is_over:
                raise _Cancelled
            self._progress += received - seen
            seen = received
            if received > max(size or 0, MAX_UNANNOUNCED_BYTES):
                cause = f"a download of unknown size may have at most {MAX_UNANNOUNCED_BYTES >> 30} GiB"
                raise self._source.failure("io_error", cause)

        return watch

    def _too_slow(self) -> Failure:
        cause = f"the server is unreachable or too slow: under {MIN_PROGRESS_BYTES >> 10} KiB came"
        return self._source.failure(
            "io_error", f"{cause} in {self._timeout:g} s, which {TIMEOUT_VARIABLE} sets"
        )


def _timeout() -> float:
    text = os.environ.get(TIMEOUT_VARIABLE)
    try:
        seconds = float(text) if text else TIMEOUT_SECONDS
    except ValueError:
        seconds = 0
    if not 0 < seconds < math.inf:
        raise Failure("usage_error", f"{TIMEOUT_VARIABLE} must be a number of seconds above zero")
    return seconds
