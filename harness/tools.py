"""Other people's programs that tests and benchmarks run. They are installed when first needed."""

import shutil
import subprocess
from pathlib import Path

from harness.process import ProcessError

_FOLDER = Path(__file__).resolve().parent.parent / ".tools"


def tool(program: str, package: str | None = None) -> Path:
    """Finds `program` on PATH, or installs conda-forge's `package` (by default of that name)."""
    package = package or program
    installed = _FOLDER / "bin" / program
    if not installed.exists():
        if found := shutil.which(program):
            return Path(found)
        if not shutil.which("micromamba"):
            raise ProcessError(f"{program} is missing: install {package}, or micromamba")
        verb = "install" if (_FOLDER / "conda-meta").exists() else "create"
        source = ["--override-channels", "--channel", "conda-forge", package]
        subprocess.run(["micromamba", verb, "-yq", "--prefix", str(_FOLDER), *source], check=True)
    return installed
