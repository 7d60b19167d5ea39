"""RoPE on SGLang, vLLM and FlashInfer. The engines work in place."""

import functools
from types import SimpleNamespace
from typing import Any

from torch import Tensor

import hal
from backends.common.checks import half_rows, require
from backends.nvidia import AMPERE_ON
from backends.nvidia.runtime.engines import declare_behind, in_sglang, in_vllm

_declare = functools.partial(declare_behind, "rope", archs=AMPERE_ON)


def _copied(x: Tensor, out: Tensor) -> Tensor:
    return out if out.data_ptr() == x.data_ptr() else out.copy_(x)


@_declare("vllm", {"rope": in_vllm("rotary_embedding")}, writes_out=True, in_place=True)
def vllm(lib: SimpleNamespace, x: Tensor, positions: Tensor, cos_sin: Tensor, *, out: Tensor, **options: Any) -> None:
    layout = not options["interleaved"], options["offset"], options["inverse"]
    lib.rope(positions.long(), _copied(x, out), None, x.shape[2], cos_sin, *layout)


def _vectors_take(
    platform: hal.Platform, x: Tensor, positions: Tensor, cos_sin: Tensor, *, offset: int, inverse: bool, **_: Any
) -> str | None:
    return half_rows(x, 16) or require(
        (not inverse, "inverse=False"),
        (
            cos_sin.shape[1] in (32, 64, 128, 256) and offset % 16 == 0,
            "an R of 32, 64, 128 or 256, at a multiple of 16",
        ),
    )


@_declare(
    "sglang",
    {"rope": in_sglang("attention.rope:apply_rope_inplace")},
    accepts=_vectors_take,
    writes_out=True,
    in_place=True,
)
def sglang(lib: SimpleNamespace, x: Tensor, positions: Tensor, cos_sin: Tensor, *, out: Tensor, **options: Any) -> None:
    turning = _copied(x, out).narrow(2, options["offset"], cos_sin.shape[1])
    lib.rope(turning, turning[:, :0], cos_sin, positions, is_neox=not options["interleaved"])


def _flashinfer_takes(platform: hal.Platform, x: Tensor, *tensors: Tensor, offset: int, **options: Any) -> str | None:
    fits = require((offset == 0, "offset=0"), (x.shape[2] in (64, 128, 256, 512), "a D of 64, 128, 256 or 512"))
    return fits or _vectors_take(platform, x, *tensors, offset=offset, **options)


@_declare("flashinfer", {"rope": "flashinfer.rope:apply_rope_with_cos_sin_cache"}, accepts=_flashinfer_takes)
def flashinfer(
    lib: SimpleNamespace, x: Tensor, positions: Tensor, cos_sin: Tensor, *, interleaved: bool, **_: Any
) -> Tensor:
    """It insists on keys, for which the first head stands."""
    return lib.rope(positions, x.flatten(1), x[:, 0], x.shape[2], cos_sin, is_neox=not interleaved)[0].view(x.shape)
