"""Fused multiply-adds for polynomials in Horner's form.

A lone `x * scale + shift` keeps eager's two roundings, since programs round or compare its result.
"""

from dataclasses import replace
from typing import Any

from firesteel.ir import scalar
from firesteel.ir.dtypes import FLOATS
from firesteel.ir.kernel import Kernel, rebuilt, transformed
from firesteel.ir.node import walk
from firesteel.ir.scalar import Scalar


def contract_polynomials(kernel: Kernel) -> Kernel:
    links = {node: parts for node in walk(kernel.expressions) if (parts := _link(node))}
    chained = {
        link for node, parts in links.items() for factor in parts[:2] if factor in links for link in (node, factor)
    }
    if not chained:
        return kernel

    def change(node: Any, args: list[Any]) -> Any:
        if node not in chained:
            return rebuilt(node, args)
        product, addend = sorted(args, key=lambda arg: arg.op == "const")
        return scalar.fma(product.args[0], product.args[1], addend) if product.op == "mul" else rebuilt(node, args)

    return replace(kernel, stores=transformed(kernel, change, {}))


def _link(node: Any) -> tuple[Scalar, ...]:
    """The operands of `a * b + constant`."""
    if node.op != "add" or node.dtype not in FLOATS:
        return ()
    product, addend = sorted(node.args, key=lambda arg: arg.op == "const")
    return (*product.args, addend) if product.op == "mul" and addend.op == "const" else ()
