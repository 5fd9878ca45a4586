import os
import shutil
import uuid
from pathlib import Path

import pytest

from tests.deploy.chart import ROOT
from tests.images import bases
from tests.images.containers import Container
from tests.images.podman import build, podman, settings

# Each is in the Debian package of the same name.
_PROGRAMS = ["podman", "runc", "debootstrap", "catatonit", "iptables"]


@pytest.fixture(scope="session", autouse=True)
def _host(tmp_path_factory):
    problems = []
    if os.geteuid() != 0:
        problems.append("run it as root, which debootstrap needs")
    if not shutil.which("apt-get"):
        problems.append("run it on Debian or Ubuntu")
    if missing := [name for name in _PROGRAMS if not shutil.which(name)]:
        problems.append(f"run `apt-get install {' '.join(missing)}`")
    if not shutil.which("rustc"):
        problems.append("install Rust, which is copied into the image that builds kvcache")
    if bases.PYTHON_VERSION not in bases.SUITES:
        problems.append(f"make .venv with a Python that Debian has: {' or '.join(bases.SUITES)}")
    if problems:
        pytest.exit(f"To test the images, {', and '.join(problems)}.", returncode=1)
    file = tmp_path_factory.mktemp("podman") / "containers.conf"
    file.write_text(settings())
    os.environ["CONTAINERS_CONF"] = str(file)


@pytest.fixture(scope="session")
def base_images():
    return {"RUST_IMAGE": bases.rust(), "BASE_IMAGE": bases.debian()}


@pytest.fixture(scope="session")
def daemon_image(base_images):
    return build(
        "localhost/kvcache-test/kvcache:0", ROOT / "deploy/Dockerfile", ROOT, **base_images
    )


@pytest.fixture(scope="session")
def vllm_image(base_images):
    name, arguments = "localhost/kvcache-test/vllm-kvcache:0", {"ENGINE_IMAGE": bases.engine()}
    return build(name, ROOT / "deploy/Dockerfile", ROOT, "--target=vllm", **base_images | arguments)


@pytest.fixture(scope="session")
def public_model(model, tmp_path_factory):
    """The model, in a folder that a container's user can read."""
    folder = Path(shutil.copytree(model, tmp_path_factory.mktemp("public") / "model"))
    for path in (folder, *folder.iterdir()):
        path.chmod(0o755)
    return folder


@pytest.fixture
def name():
    """A prefix for the test's containers, pods and volumes."""
    return f"kvcache-test-{uuid.uuid4().hex[:8]}"


@pytest.fixture
def volume(name, stack):
    def create(purpose):
        podman("volume", "create", f"{name}-{purpose}")
        stack.callback(podman, "volume", "rm", f"{name}-{purpose}")
        return f"{name}-{purpose}"

    return create


@pytest.fixture
def run(stack):
    """`podman run --detach`. The container is removed when the test ends."""

    def start(*args):
        container = Container(podman("create", "--pull=never", *args).strip())
        stack.callback(container.remove)
        podman("start", container.name)
        return container

    return start
