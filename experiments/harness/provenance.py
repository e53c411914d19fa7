"""Which code, libraries and machine made a result, for the cache of trials and for the report."""

import ast
import contextlib
import functools
import hashlib
import importlib.util
import platform
import subprocess
import sys
from pathlib import Path
from typing import Any

import jax
import numpy as np
import optax

import jaxcso
from experiments.harness.workers import usable_cores

PACKAGES = ("jaxcso", "experiments")
DOCUMENTED = (ast.Module, ast.ClassDef, ast.FunctionDef, ast.AsyncFunctionDef)


def code_digest(module: str) -> str:
    """A digest of a loaded module's source, and of all that it imports from our packages or from its own.

    Comments, docstrings and layout do not count.
    """
    followed = {*PACKAGES, module.partition(".")[0]}
    digests: dict[str, str] = {}
    waiting = [module]
    while waiting:
        name = waiting.pop()
        if name in digests or name.partition(".")[0] not in followed or not (path := _source_path(name)):
            continue
        parent = name.rpartition(".")[0]
        package = name if path.name == "__init__.py" else parent
        digests[name], imported = _read(path.read_bytes(), package)
        waiting += [parent, *imported]
    return hashlib.sha256(repr(sorted(digests.items())).encode()).hexdigest()


def commit(root: Path = Path(__file__).parents[2]) -> dict[str, Any] | None:
    """The commit that is checked out, and whether our packages differ from it. None if git does not track them."""

    def git(*arguments: str) -> str:
        command = ["git", "--no-optional-locks", "-C", str(root), *arguments]
        return subprocess.run(command, capture_output=True, text=True, check=True).stdout.strip()

    try:
        git("ls-files", "--error-unmatch", *PACKAGES)  # an installed copy may lie inside another project's repository
        return {"hash": git("rev-parse", "HEAD"), "dirty": bool(git("status", "--porcelain", "--", *PACKAGES))}
    except (OSError, subprocess.CalledProcessError):
        return None


def versions() -> dict[str, str]:
    modules = (jaxcso, jax, optax, np)
    return {"python": platform.python_version()} | {module.__name__: module.__version__ for module in modules}


def hardware() -> dict[str, Any]:
    return {
        "system": f"{platform.system()} {platform.machine()}",
        "processor": processor(),
        "cores": len(usable_cores()),
        "backend": jax.default_backend(),
        "devices": [device.device_kind for device in jax.local_devices()],
    }


@functools.cache
def processor() -> str:
    with contextlib.suppress(OSError):
        for line in Path("/proc/cpuinfo").read_text().splitlines():
            if line.startswith("model name"):
                return line.partition(":")[2].strip()
    return platform.processor()


def _source_path(name: str) -> Path | None:
    """Found without importing, so that a module counts even if a function imports it only later."""
    top, *parts = name.split(".")
    if not (origin := getattr(sys.modules.get(top), "__file__", None)):
        return None
    if not parts:
        return Path(origin)
    stem = Path(origin).parent.joinpath(*parts)
    return next((path for path in (stem / "__init__.py", stem.with_suffix(".py")) if path.is_file()), None)


@functools.cache
def _read(source: bytes, package: str) -> tuple[str, list[str]]:
    """The digest of one file, and every name that may be a module that it imports."""
    tree, imported = ast.parse(source), []
    for node in ast.walk(tree):
        if isinstance(node, DOCUMENTED) and ast.get_docstring(node) is not None:
            del node.body[0]
        elif isinstance(node, ast.Import):
            imported += [alias.name for alias in node.names]
        elif isinstance(node, ast.ImportFrom):
            origin = importlib.util.resolve_name("." * node.level + (node.module or ""), package)
            imported += [origin, *(f"{origin}.{alias.name}" for alias in node.names)]
    return hashlib.sha256(ast.dump(tree).encode()).hexdigest(), imported
