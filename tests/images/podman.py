"""Runs podman."""

import json
import resource
import subprocess


class CommandError(Exception):
    pass


def settings():
    """A containers.conf. It leaves the seccomp profile and the capabilities at their defaults."""
    # By default podman raises these two limits, which takes CAP_SYS_RESOURCE.
    files = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
    limits = [f"nofile={files}:{files}", "nproc=4096:4096"]
    # crun, podman's other runtime, refuses a host with hybrid cgroups.
    return f'[containers]\ndefault_ulimits = {json.dumps(limits)}\n[engine]\nruntime = "runc"\n'


def output(*command, **options):
    command = [str(word) for word in command]
    result = subprocess.run(command, capture_output=True, text=True, check=False, **options)
    if result.returncode != 0:
        said = (result.stdout + result.stderr)[-6000:]
        raise CommandError(f"{' '.join(command)} exited with status {result.returncode}:\n{said}")
    return result.stdout


def podman(*args, **options):
    return output("podman", *args, **options)


def inspect(container):
    (found,) = json.loads(podman("container", "inspect", container))
    return found


def has_image(name):
    return subprocess.run(["podman", "image", "exists", name], check=False).returncode == 0


def build(name, dockerfile, context, *flags, **arguments):
    """Docker's format keeps a HEALTHCHECK. The host's network reaches the host's mirrors."""
    command = ["podman", "build", "--format=docker", "--network=host", "--pull=never", *flags]
    command += [f"--build-arg={key}={value}" for key, value in arguments.items()]
    subprocess.run([*command, "--tag", name, "--file", dockerfile, context], check=True)
    return name
