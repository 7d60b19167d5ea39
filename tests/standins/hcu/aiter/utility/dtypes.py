import torch

from .._library import ARCH

fp8 = torch.float8_e4m3fn if ARCH == "gfx938" else torch.uint8
bf16, fp16, fp32, i32 = torch.bfloat16, torch.float16, torch.float32, torch.int32
