"""The Helm chart, rendered."""

from harness.helm import CHART, ROOT, Refused, helm, render

__all__ = ["CHART", "ROOT", "Refused", "containers", "helm", "named", "pod", "pods", "render"]


def pod(objects, kind):
    (found,) = [each for each in objects if each["kind"] == kind]
    return found["spec"]["template"]["spec"]


def pods(objects):
    """The pod template of each workload, by the workload's name."""
    workloads = (each for each in objects if "template" in each["spec"])
    return {each["metadata"]["name"]: each["spec"]["template"] for each in workloads}


def containers(spec):
    return named(spec["initContainers"] + spec["containers"])


def named(items):
    return {item["name"]: item for item in items}
