"""Each distribution declares what it imports, and nothing that it does not use."""

import sys
import tomllib
from functools import cache
from importlib.metadata import packages_distributions
from pathlib import Path

import grimp
import pytest
from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

ROOT = Path(__file__).parents[2]
PACKAGES = ["ftcluster", "ftcoord", "ftworker", "ftops", "ftclient"]

providers = cache(packages_distributions)


def declared(folder, extra=None):
    project = tomllib.loads((folder / "pyproject.toml").read_text())["project"]
    lines = project["optional-dependencies"][extra] if extra else project["dependencies"]
    return {canonicalize_name(each.name): each.specifier for each in map(Requirement, lines)}


@pytest.fixture(scope="module")
def graph():
    graph = grimp.build_graph(*PACKAGES, include_external_packages=True, cache_dir=None)
    for module in graph.modules:  # importing a module imports its package first
        if package := module.rpartition(".")[0]:
            graph.add_import(importer=module, imported=package)
    return graph


def imported(graph, packages):
    """The distributions that these packages import, directly or through the project's others."""
    modules = set().union(*(graph.find_upstream_modules(name, True) for name in packages))
    foreign = {name.partition(".")[0] for name in modules} - {*PACKAGES, *sys.stdlib_module_names}
    # Many distributions may share the namespace `google`.
    found = {"protobuf" if name == "google" else _provider(name) for name in foreign}
    return set(map(canonicalize_name, found))


def _provider(module):
    (name,) = {name for name in providers()[module] if not name.startswith("types-")}
    return name


def test_the_full_install_declares_its_imports(graph):
    through_transformers = {"tiktoken"}
    expected = {*declared(ROOT), *declared(ROOT, "ray")} - through_transformers
    assert imported(graph, PACKAGES) == expected


def test_the_client_declares_its_imports(graph):
    assert imported(graph, ["ftclient"]) == set(declared(ROOT / "client"))


def test_the_client_asks_for_the_same_versions_as_the_full_install():
    assert declared(ROOT / "client").items() <= declared(ROOT).items()
