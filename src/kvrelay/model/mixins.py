"""Changes how a module computes, and leaves its weights and their names alone."""

from functools import cache

from torch import nn


def mix_in(module: nn.Module, mixin: type) -> None:
    stock: type = type(module)
    module.__class__ = _mixed(mixin, stock)


@cache
def _mixed(mixin: type, stock: type) -> type:
    return type(f"{mixin.__name__.strip('_')}{stock.__name__}", (mixin, stock), {})
