import torch
from standin_kit import block_gemm, mhc
from standin_kit.library import abort_unless, require, require_contiguous, require_dtype, require_shape

from ._library import MAJOR, library, require_tensor_maps

_ALIGNMENT = 128


@library.function
def tf32_hc_prenorm_gemm(a, b, d, sqr_sum, num_splits=None):
    require_dtype(torch.bfloat16, a=a)
    require_dtype(torch.float32, b=b, d=d, sqr_sum=sqr_sum)
    require(a.stride(-1) == b.stride(-1) == d.stride(-1) == 1, "a, b and d must be row-major")
    require_contiguous(sqr_sum=sqr_sum)
    (tokens, width), columns = a.shape, len(b)
    require_shape("b", b, (columns, width))
    require(num_splits is None or num_splits >= 1, "num_splits must be positive")
    split_axis = () if num_splits is None else (num_splits,)
    require_shape("d", d, (*split_axis, tokens, columns))
    require_shape("sqr_sum", sqr_sum, (*split_axis, tokens))
    if tokens == 0:
        return
    require(0 < columns <= 32 and columns % 8 == 0, "N must be a multiple of 8, at most 32")
    require(width > 0 and width % 64 == 0, "K must be a multiple of 64")
    require_tensor_maps(a, b, d)
    abort_unless((num_splits or 1) <= width // 64, "a split has no K block")
    products, squares = mhc.split_projection(a, mhc.to_tf32(b, rounded=False), num_splits or 1)
    d.copy_(products.view(d.shape))
    sqr_sum.copy_(squares.view(sqr_sum.shape))


@library.function
def bf16_gemm_nt(a, b, d, c=None, compiled_dims=""):
    require_dtype(torch.bfloat16, a=a, b=b)
    require(d.dtype in (torch.bfloat16, torch.float32), f"d cannot be {d.dtype}")
    require(a.dim() == 2 and 1 in a.stride() and 1 in b.stride(), "a and b must be row- or column-major")
    require(d.stride(-1) == 1, "d must be row-major")
    require_shape("b", b, (len(b), a.shape[1]))
    require_shape("d", d, (len(a), len(b)))
    if c is not None:
        require_dtype(d.dtype, c=c)
    if a.numel() and b.numel():
        require_tensor_maps(a, b, d)
    product = a.float() @ b.float().T
    d.copy_(product if c is None else product + c)


def _check_product(a, b, d, dtype):
    require_dtype(dtype, a=a, b=b)
    require_dtype(torch.bfloat16, d=d)
    require(a.stride(-1) == b.stride(-1) == d.stride(-1) == 1, "a, b and d must be row-major")
    require(b.dim() == 2 or b.stride(0) == b.shape[1] * b.shape[2], "the groups of b must lie back to back")
    require_shape("a", a, (len(d), b.shape[-1]))
    require_shape("d", d, (len(a), b.shape[-2]))
    if a.numel() and b.numel():
        require_tensor_maps(a, b, d)


def _unpacked(words, b):
    """Blackwell's own layout: for each row of b, four exponents to an int32, stored by columns."""
    rows, k_blocks = b.shape[-2], block_gemm.blocks(b.shape[-1])
    require_shape("sfb", words, (*b.shape[:-1], -(-k_blocks // 4)))
    require(words.stride()[-2:] == (1, -(-rows // 4) * 4), "sfb must be MN-major and TMA-aligned")
    require(words.dim() == 2 or words.stride(0) == words.stride(2) * words.shape[2], "sfb's groups must be dense")
    abort_unless(words.data_ptr() % 16 == 0, "misaligned address")
    exponents = (words[..., None] >> torch.tensor([0, 8, 16, 24]) & 255).flatten(-2)[..., :k_blocks]
    scales = torch.exp2(exponents - 127.0).where(exponents < 255, torch.nan)
    by_block = scales[..., ::128, :]
    is_blocked = by_block.repeat_interleave(128, -2)[..., :rows, :].allclose(scales, 0, 0, equal_nan=True)
    require(is_blocked, "the stand-in has one scale for 128 rows", NotImplementedError)
    return by_block


def _checked_b_scale(a, a_scale, b, b_scale, d, recipes):
    require(recipes == (None, None, None), "the stand-in has the default recipe", NotImplementedError)
    _check_product(a, b, d, torch.float8_e4m3fn)
    require_dtype(torch.float32, sfa=a_scale)
    require_shape("sfa", a_scale, (len(a), block_gemm.blocks(a.shape[1])))
    for scales in (a_scale, b_scale) if MAJOR > 9 else ():
        is_packable = scales.dtype == torch.int32 or not (scales.view(torch.int32) & ~0x7F800000).any()
        abort_unless(is_packable, "device assert: a scale is no power of two")
    if MAJOR > 9 and b_scale.dtype == torch.int32:
        return _unpacked(b_scale, b)
    require_dtype(torch.float32, sfb=b_scale)
    require_shape("sfb", b_scale, (*b.shape[:-2], *map(block_gemm.blocks, b.shape[-2:])))
    require(b_scale.is_contiguous() or b_scale.mT.is_contiguous(), "sfb must be contiguous, or so once transposed")
    return b_scale


@library.function
def fp8_gemm_nt(a, b, d, c=None, recipe=None, recipe_a=None, recipe_b=None, compiled_dims="", disable_ue8m0_cast=False):
    require(c is None, "sm90 cannot accumulate with 128 x 128 scales")
    b_scale = _checked_b_scale(*a, *b, d, (recipe, recipe_a, recipe_b))
    d.copy_(block_gemm.product(*a, b[0], b_scale))


@library.function
def fp8_einsum(expr, a, b, d, c=None, recipe=(1, 128, 128)):
    require(expr == "bhr,hdr->bhd" and c is None, "the stand-in has one expression", NotImplementedError)
    require(tuple(recipe) == (1, 128, 128), "the stand-in has the default recipe", NotImplementedError)
    (a, a_scale), (b, b_scale) = a, b
    require(a.dim() == a_scale.dim() == b.dim() == b_scale.dim() == d.dim() == 3, "every tensor must be 3-D")
    require(a.shape[1] == a_scale.shape[1] == len(b) == len(b_scale) == d.shape[1], "the batch sizes must agree")
    require_contiguous(sfb=b_scale)
    for h in range(len(b)):
        checked = _checked_b_scale(a[:, h], a_scale[:, h], b[h], b_scale[h], d[:, h], (None, None, None))
        d[:, h] = block_gemm.product(a[:, h], a_scale[:, h], b[h], checked)


@library.function
def get_mk_alignment_for_contiguous_layout():
    return _ALIGNMENT


def _fill_by_tile(d, grouped_layout, b, use_psum_layout, product):
    """A tile's group is read from its first row alone. Rows of padding get garbage."""
    require(b.numel(), "N, K and the number of groups must be positive")
    require_dtype(torch.int32, grouped_layout=grouped_layout)
    require_contiguous(grouped_layout=grouped_layout)
    require_shape("grouped_layout", grouped_layout, (len(b if use_psum_layout else d),))
    d.fill_(torch.nan)
    if use_psum_layout:
        ends = grouped_layout.tolist()
        starts = [-(-end // _ALIGNMENT) * _ALIGNMENT for end in [0, *ends[:-1]]]
        for group, (start, end) in enumerate(zip(starts, ends, strict=True)):
            abort_unless(start <= end <= len(d), "illegal memory access: a group's end")
            d[start:end] = product(slice(start, end), group)
        return
    for start in range(0, len(d), _ALIGNMENT):
        group = int(grouped_layout[start])
        abort_unless(group < len(b), "illegal memory access: group id")
        if group >= 0:
            rows = start + (grouped_layout[start : start + _ALIGNMENT] >= 0).nonzero()[:, 0]
            d[rows] = product(rows, group).to(d.dtype)


@library.function
def m_grouped_fp8_gemm_nt_contiguous(
    a,
    b,
    d,
    grouped_layout,
    recipe=None,
    recipe_a=None,
    recipe_b=None,
    compiled_dims="nk",
    disable_ue8m0_cast=False,
    use_psum_layout=False,
):
    (a, a_scale), (b, b_scale) = a, b
    b_scale = _checked_b_scale(a, a_scale, b, b_scale, d, (recipe, recipe_a, recipe_b))

    def product(rows, group):
        return block_gemm.product(a[rows], a_scale[rows], b[group], b_scale[group])

    _fill_by_tile(d, grouped_layout, b, use_psum_layout, product)


@library.function
def m_grouped_bf16_gemm_nt_contiguous(a, b, d, grouped_layout, compiled_dims="nk", use_psum_layout=False):
    _check_product(a, b, d, torch.bfloat16)
    require(a.shape[1] % 64 == 0, "K must be a multiple of 64")
    _fill_by_tile(d, grouped_layout, b, use_psum_layout, lambda rows, group: a[rows].float() @ b[group].float().T)


library.hide_missing(globals())
