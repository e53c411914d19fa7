"""Imports point one way, and one folder knows jaxprs."""

import pathlib
import re

import pytest

import jaxcso

SHARED = {"_core", "_tracing", "_backend"}
MAY_IMPORT = {
    "_core": set(),
    "_tracing": {"_core"},
    "_backend": {"_core", "_tracing"},
    "cso": SHARED,
    "bilevel": SHARED | {"extend"},
    "running": SHARED,
    "transforms": SHARED,
    "problems": SHARED | {"cso", "bilevel"},
    "minimizing": SHARED | {"cso", "bilevel"},
    "diagnostics": SHARED | {"cso", "bilevel"},
}


@pytest.mark.parametrize("package", MAY_IMPORT)
def test_a_package_imports_only_those_below_it(package):
    sources = [
        path.read_text(encoding="utf-8") for path in (pathlib.Path(jaxcso.__file__).parent / package).rglob("*.py")
    ]
    imported = set(re.findall(r"^\s*(?:from|import) jaxcso(?:\.| import )(\w+)", "\n".join(sources), re.MULTILINE))
    assert imported
    assert imported <= MAY_IMPORT[package] | {package}


def test_only_the_tracing_package_reads_a_jaxpr():
    root, reads = (
        pathlib.Path(jaxcso.__file__).parent,
        re.compile(r"jaxpr|\.eqns|\.equations?\b|\.operations\(|\.closed"),
    )
    readers = {path.relative_to(root).parts[0] for path in root.rglob("*.py") if reads.search(path.read_text("utf-8"))}
    assert readers == {"_tracing"}
