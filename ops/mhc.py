"""DeepSeek-V4's hyper-connections, and V4.1's delayed form: M tokens, each with n residual streams of H values."""

import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

import hal
from hal import SmallWeight
from hal.op.arguments import Arguments, Case
from hal.op.call import Call
from hal.op.contract import Built
from hal.op.inputs import Inputs
from ops._common import ACTIVATIONS, FP8, define_op, fresh, widened
from ops.norm import normalised


class MhcPre(NamedTuple):
    layer_input: Tensor
    post: Tensor
    comb: Tensor


class MhcPostPre(NamedTuple):
    new_residual: Tensor
    layer_input: Tensor
    post: Tensor
    comb: Tensor


class MhcPreDelayed(NamedTuple):
    layer_input: Tensor
    post: Tensor
    comb: Tensor
    pre: Tensor


class MhcPostPreDelayed(NamedTuple):
    new_residual: Tensor
    layer_input: Tensor
    post: Tensor
    comb: Tensor
    pre: Tensor


def hc_combine_reference(residual: Tensor, pre: Tensor) -> Tensor:
    """The streams [M, n, H] summed with weights pre [M, n], as [M, H]."""
    return _combine(residual, pre)


def mhc_post_reference(x: Tensor, residual: Tensor, post: Tensor, comb: Tensor) -> Tensor:
    """A layer's output x [M, H] mixed into the streams: out[j] = post[j] * x + sum_i comb[i, j] * residual[i]."""
    return _post(x, residual, post, comb)


def mhc_pre_reference(
    residual: Tensor,
    weight: SmallWeight,
    scale: Tensor,
    base: Tensor,
    *,
    rms_eps: float = 1e-6,
    hc_eps: float = 1e-6,
    sinkhorn_iters: int = 20,
    norm_weight: Tensor | None = None,
) -> MhcPre:
    """A layer's input, through `rms_norm` if there is a norm_weight, and the gates that mix its output back in."""
    post, comb, pre = _gates(residual, weight, scale, base, rms_eps, hc_eps, sinkhorn_iters)
    return MhcPre(_layer_input(residual, pre, norm_weight, rms_eps), post, comb)


def mhc_post_pre_reference(
    x: Tensor,
    residual: Tensor,
    post: Tensor,
    comb: Tensor,
    weight: SmallWeight,
    scale: Tensor,
    base: Tensor,
    *,
    rms_eps: float = 1e-6,
    hc_eps: float = 1e-6,
    sinkhorn_iters: int = 20,
    norm_weight: Tensor | None = None,
) -> MhcPostPre:
    """`mhc_post` of one layer, then `mhc_pre` of the next."""
    new_residual = _post(x, residual, post, comb)
    post, comb, pre = _gates(new_residual, weight, scale, base, rms_eps, hc_eps, sinkhorn_iters)
    return MhcPostPre(new_residual, _layer_input(new_residual, pre, norm_weight, rms_eps), post, comb)


def mhc_pre_delayed_reference(
    residual: Tensor,
    pre: Tensor | None,
    weight: SmallWeight,
    scale: Tensor,
    base: Tensor,
    *,
    rms_eps: float = 1e-6,
    hc_eps: float = 1e-6,
    sinkhorn_iters: int = 20,
    norm_weight: Tensor | None = None,
) -> MhcPreDelayed:
    """`mhc_pre` that combines with the `pre` of the layer before, or takes stream 0 for None, and hands on its own."""
    gates = _gates(residual, weight, scale, base, rms_eps, hc_eps, sinkhorn_iters)
    return MhcPreDelayed(_layer_input(residual, pre, norm_weight, rms_eps), *gates)


def mhc_post_pre_delayed_reference(
    x: Tensor,
    residual: Tensor,
    post: Tensor,
    comb: Tensor,
    pre: Tensor,
    weight: SmallWeight,
    scale: Tensor,
    base: Tensor,
    *,
    rms_eps: float = 1e-6,
    hc_eps: float = 1e-6,
    sinkhorn_iters: int = 20,
    norm_weight: Tensor | None = None,
) -> MhcPostPreDelayed:
    """`mhc_post` of one layer, then `mhc_pre_delayed` of the next."""
    new_residual = _post(x, residual, post, comb)
    gates = _gates(new_residual, weight, scale, base, rms_eps, hc_eps, sinkhorn_iters)
    return MhcPostPreDelayed(new_residual, _layer_input(new_residual, pre, norm_weight, rms_eps), *gates)


def hc_head_reference(
    residual: Tensor, weight: SmallWeight, scale: Tensor, base: Tensor, *, rms_eps: float = 1e-6, hc_eps: float = 1e-6
) -> Tensor:
    """The streams folded into one before the output head: the `pre` branch of `mhc_pre` alone."""
    return _combine(residual, (_project(residual, weight, rms_eps) * scale + base).sigmoid() + hc_eps)


def _combine(residual: Tensor, pre: Tensor) -> Tensor:
    streams = widened(residual)
    return fresh((pre.to(streams.dtype)[:, :, None] * streams).sum(1), residual.dtype)


def _post(x: Tensor, residual: Tensor, post: Tensor, comb: Tensor) -> Tensor:
    mixed = torch.baddbmm(post[:, :, None] * x[:, None, :], comb.transpose(1, 2), widened(residual))
    return mixed.to(residual.dtype).contiguous()


def _layer_input(residual: Tensor, pre: Tensor | None, norm_weight: Tensor | None, rms_eps: float) -> Tensor:
    combined = fresh(residual[:, 0], residual.dtype) if pre is None else _combine(residual, pre)
    return combined if norm_weight is None else normalised(combined, norm_weight, rms_eps)


def _gates(
    residual: Tensor, weight: Tensor, scale: Tensor, base: Tensor, rms_eps: float, hc_eps: float, sinkhorn_iters: int
) -> tuple[Tensor, Tensor, Tensor]:
    """post, comb and pre."""
    n = residual.shape[1]
    cuts = [n, n, n * n]
    parts = zip(_project(residual, weight, rms_eps).split(cuts, dim=1), base.split(cuts), strict=True)
    pre, post, comb = (z * scale[index] + offset for index, (z, offset) in enumerate(parts))
    comb = comb.unflatten(1, (n, n)).softmax(2) + hc_eps
    comb = comb / (comb.sum(1, keepdim=True) + hc_eps)
    for _ in range(sinkhorn_iters - 1):
        comb = comb / (comb.sum(2, keepdim=True) + hc_eps)
        comb = comb / (comb.sum(1, keepdim=True) + hc_eps)
    return (2 * post.sigmoid()).contiguous(), comb.contiguous(), (pre.sigmoid() + hc_eps).contiguous()


def _project(residual: Tensor, weight: Tensor, rms_eps: float) -> Tensor:
    flat = widened(residual).flatten(1)
    return (flat @ weight.T) * torch.rsqrt(flat.square().mean(1, keepdim=True) + rms_eps)


def _check_pre(args: Arguments, pre: Any, is_delayed: bool, has_post: bool) -> None:
    if pre is None and is_delayed and not has_post:  # A model's first layer.
        args.case["pre_dtype"] = "none"
    else:
        dtypes = torch.float32 if is_delayed else (*ACTIVATIONS, torch.float64, *FP8)
        args.tensor("pre", pre, "M n", dtypes, dtype_as="pre_dtype")


def _check(args: Arguments, *, residual: Tensor, **given: Any) -> None:
    """Each op of the family has some of these arguments."""
    args.tensor("residual", residual, "M n H", ACTIVATIONS, dtype_as="dtype")
    args.positive("residual", "n", "H")
    _, n, hidden = residual.shape
    if "pre" in given:
        _check_pre(args, given["pre"], is_delayed="weight" in given, has_post="x" in given)
    if "x" in given:
        args.tensor("x", given["x"], "M H", residual.dtype)
        args.tensor("post", given["post"], "M n", torch.float32)
        args.tensor("comb", given["comb"], "M n n", torch.float32)
    if "weight" in given:
        mixes, parts = (n * (n + 2), 3) if "sinkhorn_iters" in given else (n, 1)
        args.tensor("weight", given["weight"], (mixes, n * hidden), torch.float32)
        args.tensor("scale", given["scale"], (parts,), torch.float32)
        args.tensor("base", given["base"], (mixes,), torch.float32)
        args.number("rms_eps", given["rms_eps"], least=0)
        args.number("hc_eps", given["hc_eps"], least=0)
    if "sinkhorn_iters" in given:
        args.integer("sinkhorn_iters", given["sinkhorn_iters"], least=1)
    if given.get("norm_weight") is not None:
        args.tensor("norm_weight", given["norm_weight"], "H", ACTIVATIONS, dtype_as="norm_dtype")


def _inputs(
    names: Sequence[str],
    parts: int,
    make: Inputs,
    M: int = 1,
    n: int = 4,
    H: int = 4096,
    dtype: str = "bfloat16",
    pre_dtype: str | None = "float32",
    norm_dtype: str | None = None,
) -> Built:
    mixes, has_pre = n * (n + 2) if parts == 3 else n, pre_dtype not in (None, "none")
    makers: dict[str, Callable[[], Tensor | None]] = {
        "x": lambda: make.normal(M, H, dtype=dtype),
        "residual": lambda: make.normal(M, n, H, dtype=dtype),
        "pre": lambda: make.normal(M, n, dtype=str(pre_dtype), mean=0.5, std=0.3) if has_pre else None,
        "post": lambda: make.uniform(M, n, high=2.0),
        "comb": lambda: make.uniform(M, n, n, high=2 / max(n, 1)),
        "weight": lambda: make.normal(mixes, n * H, std=max(n * H, 1) ** -0.5),
        "scale": lambda: make.uniform(parts, low=0.4, high=1.2),
        "base": lambda: make.normal(mixes, std=0.5),
    }
    tensors = tuple(makers[name]() for name in names)
    return *tensors, {"norm_weight": make.normal(H, dtype=norm_dtype, mean=1.0, std=0.3)} if norm_dtype else {}


def _tolerance(call: Call) -> float:
    return 1e-5 if call.device.type == "cpu" and call.case["dtype"] == "float32" else 5e-3


_SAMPLES: list[Case] = [
    {"M": 3, "H": 64},
    {"M": 3, "H": 64, "dtype": "float16"},
    {"M": 3, "H": 64, "dtype": "float32"},
    {"M": 3, "n": 8, "H": 64},
    {"M": 2, "H": 4096},
    {"M": 2, "H": 7168},
    {"M": 1100, "H": 4096},
]
_DELAYED_SAMPLES: list[Case] = [
    *_SAMPLES[:4],
    {"M": 2, "H": 5120},
    {"M": 2, "H": 5120, "norm_dtype": "bfloat16"},
    {"M": 900, "H": 5120},
    {"M": 200, "H": 5120, "norm_dtype": "bfloat16"},
]
_FIRST_LAYER_CASES: list[Case] = [
    {"M": 3, "H": 72, "pre_dtype": "none"},
    {"M": 9, "H": 5120, "pre_dtype": "none", "norm_dtype": "bfloat16"},
]
_EDGE_CASES: list[Case] = [
    {"M": 0},
    {"M": 1, "H": 1024},
    {"M": 5, "H": 37, "dtype": "float32"},
    {"M": 2, "n": 3, "H": 40},
    {"M": 33, "H": 512},
    {"M": 130, "H": 256},
]
_NORMED_CASES: list[Case] = [
    {"M": 3, "H": 64, "norm_dtype": "bfloat16"},
    {"M": 2, "H": 37, "dtype": "float32", "norm_dtype": "float32"},
    {"M": 2, "H": 4096, "norm_dtype": "bfloat16", "rms_eps": 0.25},
    {"M": 600, "H": 7168, "norm_dtype": "float32"},
]


def _definition(
    arguments: str,
    outputs: Callable[..., Any],
    rows: Sequence[tuple[int, int]],
    parts: int = 0,
    samples: Sequence[Case] = _SAMPLES,
    edge_cases: Sequence[Case] = (),
) -> hal.define_op:
    names = arguments.split()
    options: Case = {"rms_eps": 0.25, "hc_eps": 0.05, **({"sinkhorn_iters": 2} if parts == 3 else {})}
    norms: list[Case] = [{"norm_dtype": "bfloat16"}] if parts == 3 else []
    return define_op(
        inputs=functools.partial(_inputs, names, parts),
        tolerance=_tolerance,
        check=_check,
        outputs=outputs,
        samples=samples,
        edge_cases=[
            *_EDGE_CASES,
            *([{"M": 2, "H": 2048, **options}] if parts else []),
            *_NORMED_CASES * len(norms),
            *edge_cases,
        ],
        extras=("norm_weight",) if norms else (),
        batch_dims=("M",),
        per_row=tuple(name for name in names if name not in ("weight", "scale", "base")),
        may_overwrite={"new_residual" if parts else "result": "residual"} if "x" in names else {},
        benchmarks=[{"M": tokens, "H": hidden} for tokens, hidden in rows],
    )


def _outputs_combined(residual: Tensor, *_: Any, **__: Any) -> Tensor:
    return residual.new_empty(residual.shape[0], residual.shape[2])


def _outputs_post(x: Tensor, residual: Tensor, *_: Any, **__: Any) -> Tensor:
    return residual.new_empty(residual.shape)


def _outputs_pre(residual: Tensor, weight: Tensor, *_: Any, **__: Any) -> MhcPre:
    tokens, n, _hidden = residual.shape
    return MhcPre(_outputs_combined(residual), weight.new_empty(tokens, n), weight.new_empty(tokens, n, n))


def _outputs_post_pre(x: Tensor, residual: Tensor, post: Tensor, *_: Any, **__: Any) -> MhcPostPre:
    return MhcPostPre(_outputs_post(x, residual), *_outputs_pre(residual, post))


def _outputs_pre_delayed(residual: Tensor, pre: Tensor | None, weight: Tensor, *_: Any, **__: Any) -> MhcPreDelayed:
    return MhcPreDelayed(*_outputs_pre(residual, weight), weight.new_empty(residual.shape[:2]))


def _outputs_post_pre_delayed(x: Tensor, residual: Tensor, post: Tensor, *_: Any, **__: Any) -> MhcPostPreDelayed:
    return MhcPostPreDelayed(*_outputs_post_pre(x, residual, post), post.new_empty(residual.shape[:2]))


hc_combine = _definition("residual pre", _outputs_combined, [(1, 7168), (1024, 7168), (16384, 7168)])(
    hc_combine_reference
)


mhc_post = _definition("x residual post comb", _outputs_post, [(32, 7168), (4096, 7168)])(mhc_post_reference)


mhc_pre = _definition("residual weight scale base", _outputs_pre, [(1, 4096), (32, 4096), (1024, 4096)], parts=3)(
    mhc_pre_reference
)


_SWEEP = [(tokens, hidden) for hidden in (4096, 7168) for tokens in (1, 16, 32, 36, 48, 64, 128, 1024, 4096)]


mhc_post_pre = _definition("x residual post comb weight scale base", _outputs_post_pre, _SWEEP, parts=3)(
    mhc_post_pre_reference
)


mhc_pre_delayed = _definition(
    "residual pre weight scale base",
    _outputs_pre_delayed,
    [(1, 5120), (32, 5120), (1024, 5120)],
    parts=3,
    samples=_DELAYED_SAMPLES,
    edge_cases=_FIRST_LAYER_CASES,
)(mhc_pre_delayed_reference)


mhc_post_pre_delayed = _definition(
    "x residual post comb pre weight scale base",
    _outputs_post_pre_delayed,
    [(tokens, 5120) for tokens in (1, 32, 128, 1024, 4096)],
    parts=3,
    samples=_DELAYED_SAMPLES,
)(mhc_post_pre_delayed_reference)


hc_head = _definition("residual weight scale base", _outputs_combined, [(32, 4096), (1024, 4096)], parts=1)(
    hc_head_reference
)
