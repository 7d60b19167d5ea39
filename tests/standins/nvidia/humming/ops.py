import json

import torch
from standin_kit import mxfp4
from standin_kit.library import abort_unless, require, require_contiguous, require_dtype, require_shape

from .config import LayerConfig, library


def _checked(name, tensor, dtype, *shape):
    require_dtype(dtype, **{name: tensor})
    require_shape(name, tensor, shape)
    require_contiguous(**{name: tensor})
    require(tensor.data_ptr() % 16 == 0, f"{name} must be 16-byte aligned")


def _scale_bytes(scales, N, K):
    n, block = mxfp4.places(N, K // 32)
    return scales.view(torch.uint8)[block, n // 64 * 64 + n % 8 * 8 + n % 64 // 8]


def _for_bf16(words, scales, N, K):
    n, k = mxfp4.places(N, K)
    word = words[k // 16, n // 64 * 128 + (n % 8 * 4 + k % 8 // 2) * 4 + n % 64 // 16]
    nibble = k % 2 * 4 + n % 16 // 8 * 2 + k % 16 // 8
    return mxfp4.scaled(word >> 4 * nibble & 15, _scale_bytes(scales, N, K))


def _for_fp8(words, offsets, factors, N, K):
    """A weight becomes an fp8 by adding its block's offset to its exponent, whether or not there is room."""
    n, k = mxfp4.places(N, K)
    word = words[k // 64, n // 16 * 128 + (n % 8 * 4 + k % 16 // 4) * 4 + k % 64 // 32 * 2 + n % 16 // 8]
    size, sign = word >> 4 * (k % 32 // 16 * 4 + k % 4) & 7, word >> 4 * (k % 4 * 2 + k % 32 // 16) + 3 & 1
    offset = _scale_bytes(offsets, N, K).long().repeat_interleave(32, 1)
    byte = (8 * offset + 4 * size - 4 * (size == 1)) * (size > 0) | sign << 7
    factor = factors[n // 32 * 32 + n % 8 // 2 * 8 + n % 32 // 8 * 2 + n % 2]
    return byte.to(torch.uint8).view(torch.float8_e4m3fn).float() * 64 * factor


@library.function
def humming_gemm(
    *,
    layer_config,
    inputs,
    weight,
    weight_scale,
    weight_scale_2=None,
    compute_config=None,
    tuning_config=None,
    input_scale=None,
    outputs=None,
    sorted_ids=None,
    expert_ids=None,
    num_tokens_padded=None,
    locks=None,
    top_k=1,
):
    layer, tuning = LayerConfig(**json.loads(layer_config)), json.loads(tuning_config)
    require(json.loads(compute_config)["gemm_type"] == "indexed", "the stand-in is indexed", NotImplementedError)
    E, N, K, M, is_fp8 = layer.num_experts, layer.shape_n, layer.shape_k, len(inputs), layer.use_fused_e8m0_scale
    step, tile = 64 if is_fp8 else 16, tuning["block_shape"][0]
    _checked("a", inputs, torch.float8_e4m3fn if is_fp8 else torch.bfloat16, M, K)
    _checked("b", weight, torch.int32, E, K // step, N * step // 8)
    _checked("bs", weight_scale, torch.float8_e8m0fnu, E, K // 32, N)
    _checked("c", outputs, torch.bfloat16, M * top_k, N)
    require_dtype(torch.int32, sorted_ids=sorted_ids, expert_ids=expert_ids, num_tokens_padded=num_tokens_padded)
    require((input_scale is not None) == is_fp8, "as must be given with fp8 activations, and only then")
    rows = inputs.float()
    if is_fp8:
        _checked("as", input_scale, torch.float32, M, K // 128)
        _checked("bs2", weight_scale_2, torch.bfloat16, E, N)
        rows = rows * input_scale.repeat_interleave(128, 1)
    abort_unless(not tuning["use_pdl"], "race: the tiles are read before the wait")
    if tuning["use_stream_k"]:
        require(locks is not None and len(locks) >= 2048, "locks must not be none if use_stream_k")
        abort_unless(not locks.any(), "hang: a lock is not clear")
    outputs.fill_(torch.nan)
    for index in range(-(-int(num_tokens_padded) // tile)):
        expert, pairs = int(expert_ids[index]), sorted_ids[index * tile : (index + 1) * tile].long()
        abort_unless(0 <= expert < E and len(pairs) == tile, "illegal memory access: a tile")
        pairs, stored = pairs[(pairs >= 0) & (pairs < M * top_k)], (weight[expert], weight_scale[expert])
        matrix = _for_fp8(*stored, weight_scale_2[expert], N, K) if is_fp8 else _for_bf16(*stored, N, K)
        outputs[pairs] = (rows[pairs // top_k].double() @ matrix.double().T).bfloat16()
    return outputs


library.hide_missing(globals())
