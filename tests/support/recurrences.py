"""Recurrent operations for the tests of kernels, and what they should compute, in NumPy."""

import numpy as np

from precast.targets import ops
from precast.targets.layout.tiling import ceil_div


def convolve_op(width, taps):
    """With SiLU as its epilogue."""
    weight = ops.Array("weight", (taps, width))
    silu = ops.Apply("Mul", (weight, ops.Apply("Sigmoid", (weight,))))
    state = ops.RecurrentState("window", (taps - 1, width))
    return ops.Convolve((ops.Rows("y", width),), ops.Rows("x", width), weight, ops.Array("bias", (width,)), state, silu)


def scan_op(heads, key_heads, key_dim, value_dim, *, delta, tiled=False):
    size = heads * value_dim
    groups = heads if delta else key_heads
    return ops.Scan(
        outputs=(ops.Rows("y", size),),
        packed=ops.Rows("packed", 2 * key_heads * key_dim + size),
        gate=ops.Rows("gate", size),
        dt=ops.Rows("dt", heads),
        beta=ops.Rows("beta", heads) if delta else None,
        skip=None if delta else ops.Array("skip", (heads,)),
        dt_bias=ops.Array("dt_bias", (heads,)),
        rate=ops.Array("rate", (heads,)),
        scale=ops.Array("scale", (groups, size // groups)),
        epsilon=0.01,
        state=ops.RecurrentState("state", (heads * ceil_div(value_dim, ops.STATE_STRIP), key_dim, ops.STATE_STRIP)),
        tiled=tiled,
    )


def expected(op, given):
    """One whole sequence, in float64. `given` has each operand's values, by its name."""
    given = {name: array.astype(np.float64) for name, array in given.items()}
    return _convolve(**given) if isinstance(op, ops.Convolve) else _scan(op, **given)


def _silu(x):
    return x / (1 + np.exp(-x))


def _convolve(x, weight, bias):
    padded = np.pad(x, ((len(weight) - 1, 0), (0, 0)))
    return _silu(bias + sum(padded[tap : tap + len(x)] * row for tap, row in enumerate(weight)))


def _scan(op, packed, gate, dt, dt_bias, rate, scale, beta=None, skip=None):
    tokens, heads = dt.shape
    key_dim, size = op.state.shape[1], gate.shape[1]
    key_size = (packed.shape[1] - size) // 2
    if op.beta:
        queries, keys, values = np.split(packed, [key_size, 2 * key_size], axis=1)
    else:
        values, keys, queries = np.split(packed, [size, size + key_size], axis=1)
    key_heads = key_size // key_dim
    order = np.arange(heads) % key_heads if op.tiled else np.arange(heads) // (heads // key_heads)
    queries, keys = (x.reshape(tokens, key_heads, key_dim)[:, order] for x in (queries, keys))
    values = values.reshape(tokens, heads, -1)
    if op.beta:
        queries, keys = (x / np.sqrt(np.square(x).sum(-1, keepdims=True) + 1e-6) for x in (queries, keys))
        queries /= np.sqrt(key_dim)
    steps = np.logaddexp(0, dt + dt_bias)
    state, results = np.zeros((heads, key_dim, size // heads)), np.zeros_like(values)
    for t in range(tokens):
        state *= np.exp(steps[t] * rate)[:, None, None]
        if op.beta:
            update = (values[t] - np.einsum("hk,hkv->hv", keys[t], state)) / (1 + np.exp(-beta[t]))[:, None]
        else:
            update = values[t] * steps[t][:, None]
        state += keys[t][:, :, None] * update[:, None, :]
        results[t] = np.einsum("hk,hkv->hv", queries[t], state)

    def norm(x):
        x = x.reshape(tokens, *scale.shape)
        return (x / np.sqrt(np.square(x).mean(-1, keepdims=True) + op.epsilon) * scale).reshape(tokens, size)

    if op.beta:
        return norm(results) * _silu(gate)
    return norm((results + values * skip[:, None]).reshape(tokens, size) * _silu(gate))
