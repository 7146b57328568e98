"""For ranks that have called `commlib.jax.distributed.initialize`."""

import jax
import numpy as np
from jax.sharding import Mesh, NamedSharding
from jax.sharding import PartitionSpec as P


def mesh_of(ranks=None, names="x"):
    devices = np.array(jax.devices("cpu"))
    return Mesh(devices if ranks is None else devices[np.array(ranks)], names)


def put(values, mesh, spec=None):
    """Shard an array that every rank has, by default along its first axis."""
    sharding = NamedSharding(mesh, P(mesh.axis_names) if spec is None else spec)
    return jax.make_array_from_callback(values.shape, sharding, lambda index: values[index])


def mapped(function, mesh):
    """Return `function` under `jit` and `shard_map`, with a block of rows for each device."""
    rows = P(mesh.axis_names)
    return jax.jit(jax.shard_map(function, mesh=mesh, in_specs=rows, out_specs=rows))


def local(x):
    return np.asarray(x.addressable_data(0))


def run(function, inputs, mesh=None):
    """Give each device of the mesh its entry of `inputs`, and return this rank's result."""
    mesh = mesh_of() if mesh is None else mesh
    return local(mapped(function, mesh)(put(np.concatenate(inputs), mesh)))


def psum(x):
    return jax.lax.psum(x, "x")
