"""DeepSeek-V4 from ops alone. docs/deepseek-v4.md describes it."""

from ops.deepseek_v4.config import CheckpointError, Config
from ops.deepseek_v4.random_checkpoint import write_random_checkpoint

__all__ = ["CheckpointError", "Config", "write_random_checkpoint"]
