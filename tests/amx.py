"""Targets with AMX: its software model on any CPU, and the instructions themselves where the CPU has them."""

from dataclasses import replace

import pytest

from firesteel.driver.host import resolve_target
from firesteel.ir.target import AMX, AMX_INT8, AMX_MODEL

HAS_AMX = resolve_target(None, 1).has(AMX.feature)
KINDS = ["model", pytest.param("hardware", marks=pytest.mark.skipif(not HAS_AMX, reason="this CPU has no AMX"))]


def amx_target(kind="model", threads=2, quantized=False):
    host = resolve_target(None, threads).without(AMX.feature)
    features = [host.features, AMX.feature, AMX_INT8 * quantized, AMX_MODEL * (kind == "model")]
    return replace(host, features=",".join(filter(None, features)))
