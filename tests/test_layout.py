"""Imports point one way."""

import pathlib
import re

import pytest

import jaxcso

SHARED = {"_core", "_backend"}
MAY_IMPORT = {
    "_core": set(),
    "_backend": {"_core"},
    "cso": SHARED,
    "bilevel": SHARED | {"extend"},
    "running": SHARED,
    "problems": SHARED | {"cso", "bilevel"},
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
