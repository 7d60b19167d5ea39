"""TensorRT-LLM's mHC ops as the lite wheel has them. Only dtypes are validated; sizes come from the ints."""

import torch
from standin_kit import mhc
from standin_kit.library import Library, abort_unless, exit_with, is_broken, require, require_dtype
from standin_kit.memory import overlap, vectors_at, view_at
from standin_kit.rows import rms_norm

if is_broken("trtllm_kernel"):
    # A wheel built for another torch binds lazily, so the loader ends the process instead of raising.
    exit_with(127, "python: symbol lookup error: libtrtllm_kernel.so: undefined symbol: _ZN5torch7Library4_defE")

__version__ = "1.3.0.post20260924"
ops_raw = torch.ops.trtllm
_library = Library("trtllm_kernel")

_TWO_KERNEL_FMA, _ALL_IN_ONE_FMA = 1, 3
# tile_n -> the most K splits compiled for it; the smaller powers of two exist too.
_MOST_SPLITS = {
    _TWO_KERNEL_FMA: {1: 8, 2: 8, 3: 4, 4: 2, 6: 1, 8: 1, 12: 1, 24: 1},
    _ALL_IN_ONE_FMA: {1: 2, 2: 2, 3: 1, 4: 1, 6: 1, 8: 1, 12: 1, 24: 1},
}
_SPLIT_COUNTS = (1, 2, 4, 8, 16)
_SCALARS = "float rms_eps, float hc_pre_eps, float hc_sinkhorn_eps, float hc_post_mult_value, int sinkhorn_repeat"


def _streams_at(tensor, tokens, hidden):
    abort_unless(hidden % 8 == 0, "misaligned address: 8 must divide hidden_size")
    return vectors_at(tensor, (tokens, mhc.STREAMS, hidden))


def _post_inputs_at(x, residual, post_mix, comb_mix, tokens, hidden):
    return (
        vectors_at(x, (tokens, hidden)),
        _streams_at(residual, tokens, hidden),
        view_at(post_mix, (tokens, mhc.STREAMS)),
        view_at(comb_mix, (tokens, mhc.STREAMS, mhc.STREAMS)),
    )


def _store(tensor, values, inputs):
    """Thread blocks race when an output is also an input."""
    destination = (vectors_at if tensor.dtype == torch.bfloat16 else view_at)(tensor, values.shape)
    races = any(overlap(destination, source) for source in inputs)
    return destination.copy_(values * torch.nan if races else values)


def _pre_mapping(partials, residual, hc_scale, hc_base, scalars, mean_over=None):
    scale, base = view_at(hc_scale, (3,)), view_at(hc_base, (mhc.MIX_COLUMNS,))
    return mhc.pre_mapping(partials, residual, scale, base, scalars, mean_over)


@_library.torch_op(
    "trtllm",
    "Tensor residual, Tensor x, Tensor post_mix, Tensor comb_mix, Tensor(a!) out, int B, int hidden_size",
)
def mhc_post_mapping(residual, x, post_mix, comb_mix, out, tokens, hidden):
    require_dtype(torch.bfloat16, residual=residual, x=x, out=out)
    require_dtype(torch.float32, post_mix=post_mix, comb_mix=comb_mix)
    # The real op returns and leaves the error for some unrelated later launch to report.
    abort_unless(tokens > 0, "invalid configuration argument: empty grid")
    inputs = _post_inputs_at(x, residual, post_mix, comb_mix, tokens, hidden)
    _store(out, mhc.post_mapping(*inputs), inputs)


@_library.torch_op(
    "trtllm",
    "Tensor y_acc, Tensor r_acc, Tensor residual, Tensor hc_scale, Tensor hc_base, Tensor(a!) post_mix, "
    f"Tensor(b!) comb_mix, Tensor(c!) layer_input, int M, int K, int hidden_size, {_SCALARS}, "
    "int num_splits, int block_size=0",
)
def mhc_big_fuse(
    y_acc, r_acc, residual, hc_scale, hc_base, post_mix, comb_mix, layer_input, tokens, width, hidden, *rest
):
    scalars, splits = rest[:5], rest[5]
    require_dtype(torch.bfloat16, residual=residual, layer_input=layer_input)
    require_dtype(torch.float32, y_acc=y_acc, r_acc=r_acc, hc_scale=hc_scale, hc_base=hc_base)
    require_dtype(torch.float32, post_mix=post_mix, comb_mix=comb_mix)
    if tokens <= 0:
        return
    require(splits in _SPLIT_COUNTS, f"mhcBigFuseLaunch: num_splits must be one of {_SPLIT_COUNTS}")
    partials = view_at(y_acc, (splits, tokens, mhc.MIX_COLUMNS)), view_at(r_acc, (splits, tokens))
    residual = _streams_at(residual, tokens, hidden)
    results = _pre_mapping(partials, residual, hc_scale, hc_base, scalars, width)
    for output, values in zip((post_mix, comb_mix, layer_input), results, strict=True):
        _store(output, values, (*partials, residual))


def _check_tactic(backend, tile_n, splits, tile_m):
    require(backend in _MOST_SPLITS, "the TF32 MMA fused-HC backend requires BUILD_DEEP_GEMM=ON")
    abort_unless(tile_n != 0, "floating point exception: modulo by tile_n = 0")
    if backend == _ALL_IN_ONE_FMA:
        abort_unless(tile_m != 0, "floating point exception: division by tile_m = 0")
        require(tile_m in (1, 2, 4), f"unsupported tile_m={tile_m}")
    compiled = splits in _SPLIT_COUNTS and splits <= _MOST_SPLITS[backend].get(tile_n, 0)
    require(compiled, f"unsupported (tile_n={tile_n}, ks={splits})")


@_library.torch_op(
    "trtllm",
    "Tensor x_prev, Tensor residual_prev, Tensor post_mix_prev, Tensor comb_mix_prev, Tensor w, "
    "Tensor hc_scale, Tensor hc_base, Tensor(a!) residual_cur, Tensor(b!) post_mix_cur, "
    "Tensor(c!) comb_mix_cur, Tensor(d!) layer_input_cur, Tensor(e!) y_acc_workspace, "
    "Tensor(f!) r_acc_workspace, Tensor(g!) done_counter_workspace, int M, int hidden_size, int hc_mult, "
    f"{_SCALARS}, int backend=0, int tile_n=0, int num_k_splits=0, int bigfuse_block_size=0, int tile_m=1, "
    "Tensor? norm_weight=None, float norm_eps=0.0",
)
def mhc_fused_hc(
    x,
    residual,
    post_mix,
    comb_mix,
    w,
    hc_scale,
    hc_base,
    residual_out,
    post_out,
    comb_out,
    layer_input,
    y_acc,
    r_acc,
    done_counter,
    tokens,
    hidden,
    hc_mult,
    rms_eps,
    pre_eps,
    sinkhorn_eps,
    post_multiplier,
    sinkhorn_repeat,
    backend=0,
    tile_n=0,
    splits=0,
    block_size=0,
    tile_m=1,
    norm_weight=None,
    norm_eps=0.0,
):
    require_dtype(torch.bfloat16, x=x, residual=residual, residual_out=residual_out, layer_input=layer_input)
    require_dtype(torch.float32, post_mix=post_mix, comb_mix=comb_mix, post_out=post_out, comb_out=comb_out)
    require_dtype(torch.float32, w=w, hc_scale=hc_scale, hc_base=hc_base, y_acc=y_acc, r_acc=r_acc)
    if norm_weight is not None:
        require_dtype(torch.bfloat16, norm_weight=norm_weight)
        require(norm_weight.is_contiguous() and norm_weight.numel() == hidden, "norm_weight must be dense [H]")
    if tokens <= 0:
        return
    require(hc_mult == mhc.STREAMS, f"hc_mult={hc_mult} not supported (only 4)")
    require(hidden % 64 == 0, f"64 must divide hidden_size, got {hidden}")
    _check_tactic(backend, tile_n, splits, tile_m)

    inputs = _post_inputs_at(x, residual, post_mix, comb_mix, tokens, hidden)
    unrounded = mhc.post_mapping(*inputs)
    next_residual = _store(residual_out, unrounded, inputs)
    # The projection sees the residual before its rounding to bf16, unlike a composed post and pre.
    weights = vectors_at(w, (mhc.MIX_COLUMNS, mhc.STREAMS * hidden))
    products, squares = mhc.split_projection(unrounded.flatten(1), weights, splits)
    if backend == _ALL_IN_ONE_FMA:
        require_dtype(torch.int32, done_counter=done_counter)
        view_at(done_counter, (-(-tokens // tile_m),)).fill_(mhc.MIX_COLUMNS // tile_n * splits)
        products, squares = products.sum(0, keepdim=True), squares.sum(0, keepdim=True)
    partials = _store(y_acc, products, inputs), _store(r_acc, squares, inputs)

    scalars = (rms_eps, pre_eps, sinkhorn_eps, post_multiplier, sinkhorn_repeat)
    post, comb, combined = _pre_mapping(partials, next_residual, hc_scale, hc_base, scalars)
    if norm_weight is not None:
        combined = rms_norm(combined, norm_weight.flatten(), norm_eps)
    for output, values in ((post_out, post), (comb_out, comb), (layer_input, combined)):
        _store(output, values, (*inputs, *partials, next_residual))


# The wheel offers these through torch.ops alone.
del mhc_post_mapping, mhc_big_fuse, mhc_fused_hc
