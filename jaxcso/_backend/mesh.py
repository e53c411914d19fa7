"""Splits work over the devices of the ambient mesh. Parameters and states stay replicated."""

import contextvars
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax.sharding import AxisType, PartitionSpec

from jaxcso._core.partition import Tree, is_array

_already_split = contextvars.ContextVar("already_split", default=False)


def free_axes() -> tuple[str, ...]:
    """The mesh's axes; none without a mesh, on one device, or where the work is already split."""
    mesh = jax.sharding.get_abstract_mesh()
    return () if mesh.empty or mesh.size == 1 or mesh.manual_axes or _already_split.get() else tuple(mesh.axis_names)


def device_count() -> int:
    return jax.sharding.get_abstract_mesh().size if free_axes() else 1


def on_each_device(function: Callable[[jax.Array], Tree]) -> Tree:
    """function(device index) for every device, stacked.

    This is a sharded `vmap`. In a `shard_map`, the traced values that a user's functions close over would keep the
    wrong type.
    """
    devices = shard_rows(jnp.arange(device_count(), dtype=jnp.int32))
    token = _already_split.set(True)
    try:
        results = jax.vmap(function)(devices)
    finally:
        _already_split.reset(token)
    return shard_rows(results)


def shard_rows(batch: Tree) -> Tree:
    """Asks the compiler to split a batch along its leading axis. This moves work, and never changes a result."""
    axes, devices = free_axes(), device_count()

    def shard(leaf: Any) -> Any:
        if not is_array(leaf) or leaf.ndim == 0 or leaf.shape[0] % devices:
            return leaf
        return jax.lax.with_sharding_constraint(leaf, PartitionSpec(axes))

    return jax.tree.map(shard, batch) if axes else batch


def with_automatic_axes(function: Callable[..., Tree], *arguments: Tree) -> Tree:
    """Calls a function with the compiler choosing the shardings, also under `jax.make_mesh`'s explicit axes."""
    _refuse_checked_shard_map()
    if AxisType.Explicit not in jax.sharding.get_abstract_mesh().axis_types:
        return function(*arguments)
    return jax.sharding.auto_axes(function, out_sharding=PartitionSpec())(*arguments)


def _refuse_checked_shard_map() -> None:
    axes = jax.sharding.get_abstract_mesh().manual_axes
    # Where shard_map tracks what varies between devices, an index has another type than a constant.
    if axes and jax.typeof(jax.lax.axis_index(axes[0])) != jax.typeof(jnp.zeros((), jnp.int32)):
        raise ValueError(
            "jaxcso was called inside shard_map with check_vma=True, which would add up every gradient across devices, "
            "those of the inner problem too. Pass check_vma=False, or use jax.set_mesh in place of shard_map."
        )
