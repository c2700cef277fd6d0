"""The build hook that tells an installer where the root distribution's members are.

None of our names is on a public index, where a stranger could take them. So a member is named by
path, by git commit, or by a pin with a local version label, which no public index can satisfy.
"""

import os
import subprocess
import tomllib
from pathlib import Path
from typing import Any
from urllib.parse import quote, urlsplit

from hatchling.metadata.plugin.interface import MetadataHookInterface


class NameMembers(MetadataHookInterface):
    def update(self, metadata: dict[str, Any]) -> None:
        root = Path(self.root).resolve()
        names = tomllib.loads((root / "pyproject.toml").read_text("utf-8"))["tool"]["uv"]["sources"]
        # pip needs to be told where they are. uv finds pins in the workspace, and a release ships them.
        if "PIP_BUILD_TRACKER" not in os.environ or not (root / "packages").is_dir():
            metadata["dependencies"] = [f"{name}=={metadata['version']}" for name in names]
            return
        # pip deletes its clone but caches this wheel, in which a path would dangle.
        is_clone = (root / ".git").exists() and any(
            folder.name.startswith(("pip-req-build-", "pip-install-", "pip-wheel-", "pip-download-"))
            for folder in (root, root.parent)
        )
        base = f"{pinned_origin(root)}#subdirectory=" if is_clone else f"{root.as_uri()}/"
        metadata["dependencies"] = [
            f"{name} @ {base}packages/{name.removeprefix('json-regress-')}" for name in names
        ]


def pinned_origin(clone: Path) -> str:
    """The clone's origin and commit as pip writes them, without any password or token."""

    def git(*arguments: str) -> str:
        return subprocess.check_output(["git", *arguments], cwd=clone, text=True).strip()

    url = urlsplit(git("config", "remote.origin.url"))
    user, at, host = url.netloc.rpartition("@")
    # Over ssh the user is part of the address; over https it is often the token.
    login = user.partition(":")[0] + at if url.scheme == "ssh" else ""
    # Older releases of pip refuse a requirement whose git URL has no host.
    address = f"{login}{host or 'localhost'}{quote(url.path, safe='/%:~')}"
    return f"git+{url.scheme}://{address}@{git('rev-parse', 'HEAD')}"
