"""Base images, made from what the host has so that no image registry is needed.

Each is tagged with a hash of its inputs, and is made only if that tag is missing.
"""

import ast
import hashlib
import os
import shutil
import ssl
import sys
import sysconfig
import tempfile
from importlib import metadata
from pathlib import Path

from tests.images.podman import build, has_image, output, podman

HERE = Path(__file__).parent
PYTHON_VERSION = sysconfig.get_python_version()
# The release of Debian that has each Python. The engine's packages are compiled for one of them.
SUITES = {"3.11": "bookworm", "3.13": "trixie"}


def _name(kind, *inputs):
    return f"localhost/kvcache-test/{kind}:{hashlib.sha256(repr(inputs).encode()).hexdigest()[:12]}"


def _apt_mirror():
    """The host's mirror of Debian, as a list. Without one, debootstrap uses its default."""
    listed = output("apt-get", "indextargets", "--format=$(REPO_URI)", "Label: Debian")
    return listed.split()[:1]


def _mirror_settings():
    """The files that let pip and cargo reach the host's mirrors, by their paths in an image."""
    bundle = Path(ssl.get_default_verify_paths().cafile)
    files = {"usr/local/share/ca-certificates/host.crt": bundle.read_text()}
    listed = output(sys.executable, "-m", "pip", "config", "list").splitlines()
    pip = dict(line.split("=", 1) for line in listed)
    if index := pip.get(":env:.index-url", pip.get("global.index-url")):
        files["etc/pip.conf"] = f"[global]\nindex-url = {ast.literal_eval(index)}\n"
    cargo = Path(os.environ.get("CARGO_HOME", Path.home() / ".cargo"), "config.toml")
    if cargo.exists():
        files["usr/local/cargo/config.toml"] = cargo.read_text()
    return files


def debian(suite="trixie"):
    mirror = _apt_mirror()
    name = _name(suite, mirror)
    if not has_image(name):
        with tempfile.TemporaryDirectory() as folder:
            root, archive = Path(folder, "root"), Path(folder, "root.tar")
            # debootstrap mounts /proc in the folder. A mount namespace lets no mount outlive it.
            output("unshare", "--mount", "debootstrap", "--variant=minbase", suite, root, *mirror)
            output("tar", "-cf", archive, "-C", root, "--exclude=*.deb", ".")
            path = "/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin"
            podman("import", f"--change=ENV PATH={path}", archive, name)
    return name


def rust():
    dockerfile, base, settings = HERE / "rust.Dockerfile", debian(), _mirror_settings()
    name = _name("rust", dockerfile.read_text(), base, settings, output("rustc", "--version"))
    if not has_image(name):
        toolchain = Path(output("rustc", "--print=sysroot").strip())
        with tempfile.TemporaryDirectory() as context:
            for part in ("bin", "lib"):
                shutil.copytree(toolchain / part, Path(context, "usr/local", part))
            for path, text in settings.items():
                Path(context, path).parent.mkdir(parents=True, exist_ok=True)
                Path(context, path).write_text(text)
            build(name, dockerfile, context, "--layers=false", BASE_IMAGE=base)
    return name


def engine():
    dockerfile, base = HERE / "engine.Dockerfile", debian(SUITES[PYTHON_VERSION])
    vllm = metadata.distribution("vllm")
    name = _name("engine", dockerfile.read_text(), base, vllm.version, metadata.version("torch"))
    if not has_image(name):
        flags = ["--layers=false", f"--ignorefile={HERE / 'engine.dockerignore'}"]
        packages = vllm.locate_file("")
        build(name, dockerfile, packages, *flags, BASE_IMAGE=base, PYTHON_VERSION=PYTHON_VERSION)
    return name


def systemd():
    """Later releases of systemd drop support for hybrid cgroups."""
    dockerfile, base = HERE / "systemd.Dockerfile", debian("bookworm")
    name = _name("systemd", dockerfile.read_text(), base)
    if not has_image(name):
        build(name, dockerfile, HERE, "--layers=false", BASE_IMAGE=base)
    return name
