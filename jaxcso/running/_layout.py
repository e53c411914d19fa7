"""Names the arrays of a run, to compare a saved or resumed one with the run that is asked for."""

from collections.abc import Mapping
from typing import Any

import jax

from jaxcso._core.partition import Tree


def name_of(path: Any) -> str:
    return jax.tree_util.keystr(path).removeprefix(".")


def named_leaves(tree: Tree) -> dict[str, Any]:
    return {name_of(path): leaf for path, leaf in jax.tree.leaves_with_path(tree)}


def layout(tree: Tree) -> dict[str, str]:
    return {name: f"{leaf.dtype}{list(leaf.shape)}" for name, leaf in named_leaves(tree).items()}


def differences(found: Mapping[str, Any], wanted: Mapping[str, Any]) -> str:
    """The first few differences in words, or an empty string."""
    names = [name for name in {**found, **wanted} if found.get(name, "absent") != wanted.get(name, "absent")]
    listed = [f"{name} is {found.get(name, 'absent')} there and {wanted.get(name, 'absent')} here" for name in names]
    return "; ".join(listed[:4]) + (f"; and {len(listed) - 4} more" if len(listed) > 4 else "")
