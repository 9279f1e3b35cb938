"""Gradients of a compiled call. The kernels give the values, and nothing more is done unless someone asks for more.

`backward()` then runs the call's operators again in eager PyTorch, as activation checkpointing does.
"""

from firesteel.gradients.call import Gradients, draws

__all__ = ["Gradients", "draws"]
