"""Computing with each expert's own tokens, in arrays of fixed shapes.

A "slot" is one token at one of its active experts. Arrays of slots stay in the tokens' order, and each function here
sorts them by expert into tiles. Every expert has a first tile a little larger than the mean load, and one batched
product serves all of those. The slots that do not fit go through a loop, a tile at a time, for as many rounds as they
need. So no token is dropped, and the work follows the number of slots however they are spread.

Each device sorts its own rows of the batch. If the batch is not split and the experts are, it takes its own experts.
"""

from collections.abc import Callable
from typing import Any, cast

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int

# The expert of each slot. A slot with NO_EXPERT is skipped.
type Experts = Int[Array, "batch tokens active"]
type Slots = Float[Array, "batch tokens active channels"]
NO_EXPERT = -1

# Up to this many tokens, a product takes as long as reading its matrix does, so a smaller tile would save no time.
_FEW_TOKENS = 128
_LARGEST_LOOP_TILE = 1024
_LARGEST_GRAM_TILE = 512
# The first tiles' size over the mean load, and the multiple that it is rounded up to.
_HEADROOM = 1.125
_ALIGNMENT = 16


def map_by_expert[Parameters](
    function: Callable[[Parameters, Array], Array], parameters: Parameters, experts: Experts, vectors: Slots
) -> Float[Array, "batch tokens active *results"]:
    """Applies `function` to each slot's vector with its expert's parameters. A skipped slot's result is zero.

    The arrays in `parameters` have a leading axis of experts. `function` gets those of some experts, with their tiles
    as (experts, 1, slots, channels), and keeps these three axes in its result.
    """
    rows = _split_axis(experts)
    split = None if rows else _split_axis(parameters)

    def on_device(parameters: Parameters, experts: Array, vectors: Array) -> Array:
        def apply(expert: Array | None, slots: Array) -> Array:
            return function(_of_expert(parameters, expert), _take(vectors, slots)[:, None])[:, 0]

        def step(results: Array, expert: Array | None, slots: Array) -> Array:
            return results.at[slots].set(apply(expert, slots), mode="drop", unique_indices=True)

        like = jax.eval_shape(apply, jnp.int32(0), jnp.zeros((1, 1), jnp.int32))
        results = jnp.zeros((experts.size, *like.shape[2:]), like.dtype)
        results = _fold_tiles(step, results, experts, _count(parameters), split)
        results = results.reshape(*experts.shape, *like.shape[2:])
        return cast(Array, jax.lax.psum(results, split)) if split else results

    return _split_as(_on_each_device(on_device, (split, rows, rows), rows, parameters, experts, vectors), experts)


def add_by_expert[Sums](add: Callable[..., Sums], sums: Sums, experts: Experts, *vectors: Slots) -> Sums:
    """Adds each slot to its expert's sums. The arrays in `sums` have a leading axis of experts.

    `add` gets the sums of some experts, and their tiles of each of `vectors` as (experts, 1, slots, channels). Tiles
    are padded with zeros, which must add nothing.
    """
    rows, split = _split_axis(experts), _split_axis(sums)

    def add_tiles(sums: Sums, experts: Array, vectors: tuple[Array, ...]) -> Sums:
        def step(sums: Sums, expert: Array | None, slots: Array) -> Sums:
            added = add(_of_expert(sums, expert), *(_take(each, slots)[:, None] for each in vectors))
            if expert is None:
                return added
            return cast(
                Sums, jax.tree.map(lambda a, b: jax.lax.dynamic_update_slice_in_dim(a, b, expert, 0), sums, added)
            )

        return _fold_tiles(step, sums, experts, _count(sums), None if rows else split)

    def increments(experts: Array, vectors: tuple[Array, ...]) -> object:
        count = _count(sums) // (jax.lax.axis_size(split) if split and not rows else 1)
        zeros = jax.tree.map(lambda array: jnp.zeros((count, *array.shape[1:]), array.dtype), sums)
        own = add_tiles(zeros, experts, vectors)
        if not rows:
            return own
        return jax.lax.psum_scatter(own, rows, tiled=True) if split else jax.lax.psum(own, rows)

    if rows or split:
        added = _on_each_device(increments, (rows, rows), split, experts, vectors)
        return cast(Sums, jax.tree.map(jnp.add, sums, _sharded_like(added, sums)))
    # No device needs another's tokens, so the sums are updated in place.
    return _sharded_like(_on_each_device(add_tiles, (None, None, None), None, sums, experts, vectors), sums)


def mix_in_sequences(experts: Experts, count: int, keys: Slots, values: Slots) -> Slots:
    """K K^T V, where K and V are the rows of `keys` and `values` that one sequence sends to one of `count` experts.

    The slots are sorted by sequence and expert, which makes K K^T block-diagonal, and each tile of slots meets only the
    windows of slots that its blocks reach. A skipped slot is a block by itself.
    """
    _, tokens, active = experts.shape
    size = min(max(_aligned(2 * tokens * active / count), _FEW_TOKENS), _LARGEST_GRAM_TILE)

    def on_device(experts: Array, keys: Array, values: Array) -> Array:
        total = experts.size
        groups = (jnp.arange(len(experts))[:, None, None] * count + experts).reshape(-1)
        groups = jnp.where(experts.reshape(-1) == NO_EXPERT, -1 - jnp.arange(total), groups)
        order = jnp.argsort(groups)
        ordered, firsts = groups[order], jnp.arange(0, total, size)
        starts = (ordered < ordered[firsts, None]).sum(1)
        ends = (ordered <= ordered[jnp.minimum(firsts + size, total) - 1, None]).sum(1)

        def step(mixed: Array, tile: Array, offset: Array) -> Array:
            own = _slots_between(order, tile * size, total, size)
            others = _slots_between(order, starts[tile] + offset, ends[tile], 2 * size)
            together = groups.at[own].get(mode="clip")[:, None] == groups.at[others].get(mode="clip")
            gram = jnp.where(together, _take(keys, own) @ _take(keys, others).T, 0)
            added = _take(mixed, own) + gram @ _take(values, others)
            return mixed.at[own].set(added, mode="drop", unique_indices=True)

        zeros = jnp.zeros((total, values.shape[-1]), values.dtype)
        return _fold_pieces(step, zeros, ends - starts, 2 * size).reshape(values.shape)

    rows = _split_axis(experts)
    return _split_as(_on_each_device(on_device, (rows,) * 3, rows, experts, keys, values), values)


def _tile_sizes(tokens: int, active: int, count: int) -> tuple[int, int]:
    """The size of each expert's first tile, and that of the tiles in the loop."""
    load = tokens * active / count
    # If most experts get no token, only the loop is used, which does not read their matrices.
    if load <= 1 / 4:
        return 0, min(tokens, _FEW_TOKENS)
    # A small load varies more, and its product's time goes to reading the matrix, so it gets more room.
    first = min(_aligned(max(_HEADROOM * load, min(2 * load, _FEW_TOKENS))), tokens)
    return first, min(max(_aligned(first / 2), _FEW_TOKENS), _LARGEST_LOOP_TILE, tokens - first)


def _aligned(size: float) -> int:
    return int(-(-size // _ALIGNMENT)) * _ALIGNMENT


def _fold_tiles[State](
    step: Callable[[State, Array | None, Array], State], state: State, experts: Array, count: int, split: str | None
) -> State:
    """Calls `step` with None and the first tiles' slots, and then with the expert and the slots of each further tile.

    The device has `count` experts: all of them, or its share along the mesh axis `split`.
    """
    batch, tokens, active = experts.shape
    first, size = _tile_sizes(batch * tokens, active, count * (jax.lax.axis_size(split) if split else 1))
    own = experts.reshape(-1) - (jax.lax.axis_index(split) * count if split else 0)
    order, edges = jnp.argsort(own), (own < jnp.arange(count + 1)[:, None]).sum(1)
    starts, ends = edges[:-1], edges[1:]
    if first:
        state = step(state, None, _slots_between(order, starts, ends, first))
    # A token has at most one slot at each expert.
    if first == batch * tokens:
        return state

    def further_tile(state: State, expert: Array, offset: Array) -> State:
        return step(state, expert, _slots_between(order, starts[expert] + first + offset, ends[expert], size)[None])

    return _fold_pieces(further_tile, state, jnp.maximum(ends - starts - first, 0), size)


def _fold_pieces[State](step: Callable[[State, Array, Array], State], state: State, lengths: Array, size: int) -> State:
    """Cuts each of `lengths` into pieces of `size`, and calls `step` with the length's index and the piece's offset."""
    pieces = -(-lengths // size)
    ends = jnp.cumsum(pieces)

    def body(number: Array, state: State) -> State:
        index = (ends <= number).sum()
        return step(state, index, (number - ends[index] + pieces[index]) * size)

    return cast(State, jax.lax.fori_loop(0, ends[-1], body, state))


def _slots_between(order: Array, starts: Array, ends: Array | int, size: int) -> Int[Array, "*tiles size"]:
    """`size` slots of `order` from each start. From its end on, a tile is padded with distinct indices out of range."""
    places = starts[..., None] + jnp.arange(size)
    padding = len(order) + jnp.arange(places.size).reshape(places.shape)
    return jnp.where(places < jnp.asarray(ends)[..., None], order.at[places].get(mode="clip"), padding)


def _take(vectors: Array, slots: Array) -> Array:
    return vectors.reshape(-1, vectors.shape[-1]).at[slots].get(mode="fill", fill_value=0)


def _of_expert[Tree](tree: Tree, expert: Array | None) -> Tree:
    if expert is None:
        return tree
    return cast(Tree, jax.tree.map(lambda array: jax.lax.dynamic_slice_in_dim(array, expert, 1), tree))


def _count(tree: object) -> int:
    return len(jax.tree.leaves(tree)[0])


def _mesh(tree: object) -> Any:
    """The arrays' mesh. A child with one device sets no mesh, and there an array of new zeros has an empty one."""
    return max((jax.typeof(array).sharding.mesh for array in jax.tree.leaves(tree)), key=lambda mesh: mesh.size)


def _split_axis(tree: object) -> str | None:
    """The mesh axis over which any of these arrays is split between several devices."""
    names = (name for array in jax.tree.leaves(tree) for name in jax.typeof(array).sharding.spec if name)
    return next(names, None) if _mesh(tree).size > 1 else None


def _sharded_like[Tree](tree: object, like: Tree) -> Tree:
    return cast(Tree, jax.tree.map(_split_as, tree, like))


def _split_as(array: Array, like: Array) -> Array:
    """Splits the leading axes as `like` does. JAX tells a mesh axis of one device from no axis."""
    sharding = jax.NamedSharding(_mesh(array), jax.typeof(like).sharding.spec)
    return cast(Array, jax.sharding.reshard(array, sharding))


def _on_each_device(
    function: Callable[..., object], axes: tuple[str | None, ...], result_axis: str | None, *trees: object
) -> Any:
    """Runs `function` on each device's part of `trees`, whose leading axes are split over these mesh axes."""
    mesh = _mesh(trees)
    specs = tuple(jax.P(axis) for axis in axes)
    placed = (
        jax.sharding.reshard(tree, jax.NamedSharding(mesh, spec)) for tree, spec in zip(trees, specs, strict=True)
    )
    return jax.shard_map(function, mesh=mesh, in_specs=specs, out_specs=jax.P(result_axis), check_vma=False)(*placed)
