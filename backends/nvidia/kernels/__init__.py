"""Device code that only NVIDIA GPUs run. These modules import Triton."""
