"""Spares Triton's interpreter the work that has no say in its results, which is most of its time."""

import dataclasses
import functools

import numpy as np
from triton.language import core
from triton.runtime import interpreter


def _patch_once_a_launch():
    """It patches its whole language again at every device call."""
    patch, launch, patched = interpreter._patch_lang, interpreter.GridExecutor.__call__, set()

    def patch_once(function):
        if id(function.__globals__) not in patched:
            patched.add(id(function.__globals__))
            return patch(function)

    def launch_afresh(*args, **kwargs):
        patched.clear()
        return launch(*args, **kwargs)

    interpreter._patch_lang, interpreter.GridExecutor.__call__ = patch_once, launch_afresh


def _remember_types():
    """It builds the types of every intermediate value, and of its shape, from nothing."""
    interpreter._get_np_dtype = functools.partial(_remembered, interpreter._get_np_dtype, {})
    make_block, make_tensor, blocks, tensors = core.block_type.__init__, core.tensor.__init__, {}, {}

    def block(self, element_ty, shape):
        key = element_ty.name, *map(int, shape)
        if key not in blocks:
            make_block(self, element_ty, shape)
            blocks[key] = vars(self)
        vars(self).update(blocks[key])

    def tensor(self, handle, type):
        if type.name not in tensors:
            make_tensor(self, handle, type)
            tensors[type.name] = {**vars(self), "handle": None}
        vars(self).update(tensors[type.name], handle=handle)

    core.block_type.__init__, core.tensor.__init__ = block, tensor


def _remembered(function, answers, kind):
    if kind.name not in answers:
        answers[kind.name] = function(kind)
    return answers[kind.name]


def _shift_for_bf16():
    """It takes each value apart, to get what a shift gives: it truncates too."""
    convert = interpreter._convert_float

    def shifted(values, source, target, rounding):
        if (source, target) == (core.bfloat16, core.float32):
            return values.astype(np.uint32) << 16
        if (source, target, rounding) == (core.float32, core.bfloat16, None):
            return (values.view(np.uint32) >> 16).astype(np.uint16)
        return convert(values, source, target, rounding)

    interpreter._convert_float = shifted


def speed_up():
    _patch_once_a_launch()
    _remember_types()
    _shift_for_bf16()
    builder = interpreter.interpreter_builder
    # It repeats each integer operation in 64 bits, for an assertion that only its debug mode makes.
    builder.options = dataclasses.replace(builder.options, sanitize_overflow=False)
