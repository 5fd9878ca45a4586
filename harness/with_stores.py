"""Runs a command beside a Valkey server and an S3 server, whose URLs it gets in variables."""

import os
import subprocess
import sys
import tempfile
from pathlib import Path

from harness.stores import Seaweed, Valkey


def main() -> int:
    with (
        tempfile.TemporaryDirectory() as folder,
        Valkey(Path(folder, "valkey")) as valkey,
        Seaweed(Path(folder, "s3")) as s3,
    ):
        urls = {"TEST_VALKEY_URL": valkey.url, "TEST_S3_URL": s3.url}
        return subprocess.run(sys.argv[1:], env=os.environ | urls, check=False).returncode


if __name__ == "__main__":
    sys.exit(main())
