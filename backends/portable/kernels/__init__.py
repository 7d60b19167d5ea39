"""Our Triton kernels, each with the function that plans its launches. These modules import Triton."""
