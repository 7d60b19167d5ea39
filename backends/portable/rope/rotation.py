"""RoPE and the Hadamard transform on tiles in registers, for the kernels that include them."""

import triton
import triton.language as tl


@triton.jit
def table_rows(cos_sin, positions, last_position, R: tl.constexpr):
    """They lie in the table, whatever the positions are."""
    return cos_sin + tl.minimum(tl.maximum(positions, 0), last_position).to(tl.int64) * R


@triton.jit
def prefetch_angles(cos_sin, position_at, last_position, R: tl.constexpr, PREFETCH: tl.constexpr):
    """For before the PDL wait. The position may still change then, so the row that it returns is a guess."""
    row = table_rows(cos_sin, tl.load(position_at), last_position, R)
    PREFETCH(row + tl.minimum(32 * tl.arange(0, 8), R - 1))
    return row


@triton.jit
def rotated(a, b, cos, sin):
    return tl.fma(a, cos, -(b * sin)), tl.fma(b, cos, a * sin)


@triton.jit
def neighbours(tile):
    return tl.split(tl.reshape(tile, (tile.shape[0], tile.shape[1] // 2, 2)))


@triton.jit
def interleaved(a, b):
    return tl.reshape(tl.join(a, b), (a.shape[0], 2 * a.shape[1]))


@triton.jit
def last_columns(D: tl.constexpr, BLOCK_D: tl.constexpr):
    """[1, BLOCK_D], ending with column D - 1, so that the last pairs are the tile's. Negative ones are padding."""
    return tl.arange(0, BLOCK_D)[None, :] - (BLOCK_D - D)


@triton.jit
def last_angles(rows, R: tl.constexpr, BLOCK_D: tl.constexpr):
    """The cosines and sines for `with_last_rotated`, from `table_rows` [any, 1]."""
    pairs = last_columns(R // 2, BLOCK_D // 2)
    return tl.load(rows + pairs, pairs >= 0), tl.load(rows + R // 2 + pairs, pairs >= 0)


@triton.jit
def guessed_angles(rows, guess, R: tl.constexpr, BLOCK_D: tl.constexpr):
    """`last_angles` of `rows`. Where those are the `guess`, no load waits for the position."""
    cos, sin = last_angles(guess, R, BLOCK_D)
    pairs = last_columns(R // 2, BLOCK_D // 2)
    is_wrong = (pairs >= 0) & (rows.to(tl.int64) != guess.to(tl.int64))
    return tl.load(rows + pairs, is_wrong, other=cos), tl.load(rows + R // 2 + pairs, is_wrong, other=sin)


@triton.jit
def with_last_rotated(tile, cos, sin, R: tl.constexpr):
    """An fp32 tile of `last_columns`, with the neighbours in its last R turned."""
    a, b = neighbours(tile)
    new_a, new_b = rotated(a, b, cos, sin)
    turns = last_columns(R // 2, a.shape[1]) >= 0
    return interleaved(tl.where(turns, new_a, a), tl.where(turns, new_b, b))


@triton.jit
def hadamard(tile):
    """Each row times Sylvester's matrix, over the root of its length."""
    ROWS: tl.constexpr = tile.shape[0]
    D: tl.constexpr = tile.shape[1]
    is_first = tl.arange(0, 2)[None, :, None] == 0
    for bit in tl.static_range(16):
        if (1 << bit) < D:  # A sum over two is one shuffle at most, where a split would move the whole tile.
            halves = tl.reshape(tile, (ROWS * D >> bit + 1, 2, 1 << bit))
            total = tl.sum(halves, 1, keep_dims=True)
            tile = tl.reshape(tl.where(is_first, total, tl.fma(halves, -2.0, total)), (ROWS, D))
    return tile * D**-0.5
