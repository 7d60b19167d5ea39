import dataclasses
import json

from standin_kit.library import Library, require

library = Library("humming", RuntimeError("no CUDA installation found"))


@dataclasses.dataclass(kw_only=True, frozen=True)
class LayerConfig:
    shape_n: int
    shape_k: int
    a_dtype: str
    b_dtype: str
    c_dtype: str
    bs_dtype: str | None = None
    num_experts: int = 0
    input_scale_group_size: int = 0
    weight_scale_group_size: int = 0
    weight_scale_2_type: str | None = None
    use_fused_e8m0_scale: bool | None = None
    use_packed_k_layout: bool | None = None

    def __post_init__(self):
        weights = self.b_dtype, self.bs_dtype, self.weight_scale_group_size, self.c_dtype
        require(weights == ("float4e2m1", "float8e8m0", 32, "bfloat16"), "the stand-in has MXFP4", NotImplementedError)
        kind = (
            self.input_scale_group_size,
            self.weight_scale_2_type,
            self.use_fused_e8m0_scale,
            self.use_packed_k_layout,
        )
        kinds = {"bfloat16": (0, None, False, False), "float8e4m3": (128, "channel", True, True)}
        require(kind == kinds.get(self.a_dtype), "the stand-in has W4A16, and W4A8 by channel", NotImplementedError)
        require(self.shape_n % 64 == self.shape_k % 128 == 0, "no tile fits", AssertionError)

    def to_str(self):
        return json.dumps(dataclasses.asdict(self))
