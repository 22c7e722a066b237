"""The source is layered: a module imports only from its own layer, without a cycle, and from lower layers."""

import ast
import graphlib
import importlib.metadata
import sys
import tomllib

import pytest
from helpers import ROOT

# From lowest to highest. A name is a root module, or a directory with all of its modules.
LAYERS = [
    ["errors", "files", "packing"],
    ["ops"],
    ["model", "linear", "deltanet", "rope", "lora", "batch", "config_schema", "configurator"],
    ["formats", "pretrained"],
    ["shard", "engine", "data"],
    ["inference"],
    ["reference", "loss", "reward_model", "reward", "judge", "episode", "rollout"],
    ["run"],
    ["train_sft", "train_dpo", "train_online_dpo", "train_grpo", "train_reward"]
    + ["eval", "generate", "export", "plot", "show_rollouts", "launch", "__main__"],
]
LAYER_BY_NAME = {}
for layer_index, layer_names in enumerate(LAYERS):
    LAYER_BY_NAME |= dict.fromkeys(layer_names, layer_index)

TORCH_FREE_MODULES = [*LAYERS[0], "inference.scheduler"]
# The root is first on sys.path, so a root name would hide these from users and dependencies, installed here or not.
COMMON_PACKAGES = {"build", "datasets", "distributed", "evaluate", "kernels", "tokenizers"}


def find_library_packages():
    return [path.parent.name for path in ROOT.glob("*/__init__.py")]


def find_modules():
    """Dotted name -> path, of each root module and each module in a package."""
    paths = list(ROOT.glob("*.py"))
    for package in find_library_packages():
        paths.extend((ROOT / package).rglob("*.py"))
    modules = {}
    for path in paths:
        name = ".".join(path.relative_to(ROOT).with_suffix("").parts)
        modules[name.removesuffix(".__init__")] = path
    return modules


MODULES = find_modules()


def get_top_level_name(module):
    return module.partition(".")[0]


def read_imports(module):
    """The modules that any import statement in `module` names, inside functions too."""
    imports = set()
    for node in ast.walk(ast.parse(MODULES[module].read_text(encoding="utf-8"))):
        if isinstance(node, ast.Import):
            imports.update(alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            assert node.level == 0, f"{module} has a relative import"
            for alias in node.names:
                submodule = f"{node.module}.{alias.name}"
                imports.add(submodule if submodule in MODULES else node.module)
    return imports


IMPORTS = {module: read_imports(module) for module in MODULES}


def find_transitive_imports(module):
    """All that importing `module` can import, its package's __init__.py included."""
    visited = set()
    pending = [module]
    while pending:
        name = pending.pop()
        if name not in visited:
            visited.add(name)
            pending.append(get_top_level_name(name))
            pending.extend(IMPORTS.get(name, ()))
    return visited


def test_every_module_has_a_layer():
    assert {get_top_level_name(module) for module in MODULES} == set(LAYER_BY_NAME)


def test_no_module_imports_from_a_higher_layer():
    """Commands are the highest layer, so no library module imports one. Examples and benchmarks are above them."""
    layer_by_name = LAYER_BY_NAME | dict.fromkeys(["bench", "config", "examples", "tests"], len(LAYERS))
    violations = []
    for module, imports in IMPORTS.items():
        for imported in imports:
            if layer_by_name.get(get_top_level_name(imported), 0) > layer_by_name[get_top_level_name(module)]:
                violations.append(f"{module} imports {imported}")
    assert violations == []


def test_imports_have_no_cycle():
    order = list(graphlib.TopologicalSorter(IMPORTS).static_order())  # a CycleError names the cycle
    assert set(MODULES) <= set(order)


@pytest.mark.parametrize("module", TORCH_FREE_MODULES)
def test_module_does_not_import_torch(module):
    assert module in MODULES
    assert "torch" not in find_transitive_imports(module)


def test_no_root_name_shadows_a_package():
    root_names = set(LAYER_BY_NAME) - {"__main__"}
    installed_names = set(importlib.metadata.packages_distributions())
    assert root_names & (installed_names | sys.stdlib_module_names | COMMON_PACKAGES) == set()


def test_every_package_is_shipped_and_type_checked():
    tools = tomllib.loads((ROOT / "pyproject.toml").read_text())["tool"]
    for package in find_library_packages():
        assert f"nanoalign.{package}" in tools["setuptools"]["packages"]
        assert package in tools["mypy"]["files"]
