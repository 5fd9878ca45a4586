"""The rules that keep the Python package readable, checked on its source."""

import ast
import graphlib
import subprocess
import sys
from pathlib import Path

import pytest

import kvcache_connector

PACKAGE = "kvcache_connector"
ROOT = Path(kvcache_connector.__file__).parent
MODULES = {
    ".".join(path.relative_to(ROOT.parent).with_suffix("").parts).removesuffix(".__init__"): (
        ast.parse(path.read_text())
    )
    for path in ROOT.rglob("*.py")
}


def imports_of(module):
    """Yields all imports, even in functions. `from a import b` gives `a.b` if that is a module."""
    for node in ast.walk(MODULES[module]):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            assert node.level == 0, f"{module} has a relative import"
            for name in (f"{node.module}.{alias.name}" for alias in node.names):
                yield name if name in MODULES or name == f"{PACKAGE}._native" else node.module


@pytest.mark.parametrize("depth", [2, 3, None], ids=["top folders", "subfolders", "modules"])
def test_there_is_no_import_cycle(depth):
    def unit(name):
        return ".".join(name.split(".")[:depth])

    graph = graphlib.TopologicalSorter()
    for module in MODULES:
        graph.add(unit(module), *{unit(name) for name in imports_of(module)} - {unit(module)})
    order = list(graph.static_order())  # It raises CycleError, which names the cycle.
    assert order.index(unit(f"{PACKAGE}.client.jobs")) < order.index(unit(f"{PACKAGE}.vllm.entry"))


@pytest.mark.parametrize(
    ("folder", "engine"),
    [("client", "vllm"), ("client", "sglang"), ("vllm", "sglang"), ("sglang", "vllm")],
)
def test_a_folder_imports_nothing_of_an_engine_that_is_not_its_own(folder, engine):
    modules = [module for module in MODULES if module.startswith(f"{PACKAGE}.{folder}")]
    imported = {name for module in modules for name in imports_of(module)}
    assert f"{PACKAGE}.client.transfers" in imported
    assert [name for name in imported if engine in name.split(".")] == []
    assert folder != "client" or PACKAGE not in imported


def test_the_public_client_loads_neither_vllm_nor_torch():
    program = f"import sys, {PACKAGE}.client; print(*sys.modules)"
    loaded = subprocess.check_output([sys.executable, "-c", program], text=True).split()
    assert f"{PACKAGE}.client.api" in loaded
    assert {"vllm", "torch", f"{PACKAGE}.vllm"}.isdisjoint(loaded)


def written_attributes(tree):
    """The `a.b` of each `a.b = ...`, `a.b += ...` and `a.b[c] = ...`."""
    for node in ast.walk(tree):
        if isinstance(getattr(node, "ctx", None), ast.Store):
            target = node.value if isinstance(node, ast.Subscript) else node
            if isinstance(target, ast.Attribute):
                yield target


def test_only_the_request_state_writes_its_fields_and_only_the_scheduler_has_it_do_so():
    folder = f"{PACKAGE}.vllm.scheduler"
    (state,) = (
        node
        for node in MODULES[f"{folder}.request"].body
        if getattr(node, "name", None) == "RequestState"
    )
    fields = {target.attr for target in written_attributes(state)}
    methods = [node for node in state.body if isinstance(node, ast.FunctionDef)]
    writers = {method.name for method in methods if any(written_attributes(method))} - {"__init__"}
    assert "phase" in fields
    assert "admit" in writers

    callers = set()
    for module, tree in MODULES.items():
        if module.startswith(f"{PACKAGE}.sglang"):
            continue
        foreign = (t for t in written_attributes(tree) if ast.unparse(t.value) != "self")
        assert fields.isdisjoint(target.attr for target in foreign), module
        if any(isinstance(node, ast.Attribute) and node.attr in writers for node in ast.walk(tree)):
            callers.add(module)
    assert callers - {f"{folder}.request"} == {f"{folder}.scheduler"}
