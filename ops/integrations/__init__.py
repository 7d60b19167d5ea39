"""The ops inside other people's models. An integration imports its framework only when it is used."""

from ops.integrations import transformers

__all__ = ["transformers"]
