"""Fetches a tokenizer's files from the Hub, or finds them in the cache. This file is a program of its own.

huggingface_hub sets no deadline on some of its requests, and a thread that waits on a socket cannot
be stopped. A process can simply end. It reads a request on standard input, and writes
`{"folder": ...}` or `{"error": ...}`.
"""

import functools
import json
import os
import sys
from concurrent.futures import ThreadPoolExecutor

_FILES = [
    "tokenizer.json",
    "tokenizer_config.json",
    "special_tokens_map.json",
    "added_tokens.json",
    "config.json",
    "chat_template.*",
    "additional_chat_templates/*.jinja",
]


def _fetch(name: str, revision: str | None, answer_seconds: float, download_seconds: float) -> dict[str, str]:
    import huggingface_hub

    download = functools.partial(
        huggingface_hub.snapshot_download, name, revision=revision, allow_patterns=_FILES
    )
    try:
        cached = download(local_files_only=True)
    except Exception:
        cached = None
    if cached and not os.path.exists(os.path.join(cached, "tokenizer.json")):
        cached = None

    background = ThreadPoolExecutor(1)
    seconds = answer_seconds
    try:
        if cached is None:
            # With nothing to fall back on, a Hub that answers at all gets the time for a slow download.
            background.submit(huggingface_hub.model_info, name, revision=revision).result(seconds)
            seconds = download_seconds
        return {"folder": background.submit(download).result(seconds)}
    except TimeoutError:
        cause = f"it did not answer in {seconds:g} seconds, and the cache has no copy"
    except Exception as error:
        cause = " ".join(str(error).split())[:300]
    return {"folder": cached} if cached else {"error": cause}


if __name__ == "__main__":
    sys.stdout.write(json.dumps(_fetch(**json.load(sys.stdin))))
    sys.stdout.flush()
    # An ordinary exit would wait for the threads that are still waiting for the Hub.
    os._exit(0)
