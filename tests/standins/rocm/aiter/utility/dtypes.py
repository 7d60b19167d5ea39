import torch

from .._library import ARCH

fp8 = {"gfx942": torch.float8_e4m3fnuz, "gfx950": torch.float8_e4m3fn}.get(ARCH, torch.uint8)
bf16, fp16, fp32, i32 = torch.bfloat16, torch.float16, torch.float32, torch.int32
