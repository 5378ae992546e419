"""`cumm.core_cc.tensorview_bind`."""

from cumm.tensorview import Activation, Tensor

__all__ = ["Activation", "Tensor"]
