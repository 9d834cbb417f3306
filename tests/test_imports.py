"""Imports run one way. Those within functions, and those only for type checking, count too."""

import ast
from graphlib import TopologicalSorter
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
# Each may import only those after it. A module belongs to the longest name that it starts with.
LAYERS = [
    "edgeserve.__main__",
    "edgeserve.cli",
    "edgeserve.doctor",
    "edgeserve.up",
    "edgeserve.api",
    "edgeserve.daemon.team",
    "edgeserve.daemon",
    "edgeserve.daemon.hosting",
    "edgeserve.daemon.access",
    "edgeserve.pool",
    "edgeserve.models.verify",
    "edgeserve.settings",
    "edgeserve.chat",
    "edgeserve.placement",
    "edgeserve.models",
    "edgeserve.engine",
    "edgeserve.kv",
    "edgeserve.install",
    "edgeserve.net",
    "edgeserve",
    "experts.ggml",
    "experts.store",
    "experts.kernels",
    "experts",
    "tui",
]


@pytest.fixture(scope="module")
def imports():
    files = {
        ".".join(path.relative_to(ROOT).with_suffix("").parts).removesuffix(".__init__"): path
        for package in ("edgeserve", "experts", "tui")
        for path in (ROOT / package).rglob("*.py")
    }

    def imported(path):
        for node in ast.walk(ast.parse(path.read_bytes())):
            if isinstance(node, ast.Import):
                yield from (alias.name for alias in node.names)
            elif isinstance(node, ast.ImportFrom):
                assert not node.level, f"{path} has a relative import"
                names = (f"{node.module}.{alias.name}" for alias in node.names)
                yield from (name if name in files else node.module for name in names)

    return {module: set(imported(path)) & files.keys() for module, path in files.items()}


def depth(module):
    return LAYERS.index(max((layer for layer in LAYERS if f"{module}.".startswith(f"{layer}.")), key=len))


def test_no_import_runs_upward(imports):
    assert [(module, used) for module in imports for used in imports[module] if depth(used) < depth(module)] == []


def test_no_modules_form_a_circle(imports):
    assert len(list(TopologicalSorter(imports).static_order())) == len(imports)
