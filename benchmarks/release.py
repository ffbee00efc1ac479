"""An earlier release of loopwright as a peer, unpacked from git."""

import io
import subprocess
import sys
import tarfile
from pathlib import Path

from .child import ROOT


def unpack_source(commit: str, scratch: str) -> Path:
    """Return a folder from which Python imports the loopwright of this commit."""
    folder = Path(scratch, commit)
    if not folder.exists():
        done = subprocess.run(["git", "archive", commit, "src"], cwd=ROOT, capture_output=True)
        if done.returncode:
            sys.exit(f"A peer needs commit {commit}. In a shallow clone: git fetch --unshallow")
        with tarfile.open(fileobj=io.BytesIO(done.stdout)) as archive:
            archive.extractall(folder, filter="data")
    return folder / "src"
