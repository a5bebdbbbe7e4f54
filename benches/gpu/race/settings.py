"""Where the bundle's files are, and the options that every job of a race sees."""

from __future__ import annotations

from dataclasses import dataclass
from pathlib import Path

BUNDLE = Path(__file__).resolve().parent
ARCHIVE = BUNDLE / "bin.tar.xz"
FUSEGRAPH = BUNDLE / "bin/fusegraph"


@dataclass(frozen=True)
class Settings:
    # Such as `sm_90`.
    architecture: str
    dry_run: bool
    tune: bool
    # Where each case's model and inputs are kept, if they are to outlive the race.
    keep: Path | None

    def folder_for(self, case: str) -> Path:
        """A folder for a case's files. A job's working folder is its own, and is removed when it ends."""
        folder = self.keep / case if self.keep else Path.cwd()
        folder.mkdir(parents=True, exist_ok=True)
        return folder
