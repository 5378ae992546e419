"""Layers that run one of torch's modules on the features."""

from typing import Any, ClassVar, TypeVar

import torch
from torch import nn

from voxtool.minkowski.layer import MinkowskiModuleBase
from voxtool.minkowski.rows import Rows, check_tensor
from voxtool.minkowski.shortcuts import batch_norm, relu

Kind = TypeVar("Kind", bound=Rows)


class MinkowskiNonlinearityBase(MinkowskiModuleBase):
    """A subclass names torch's `MODULE`, whose arguments it takes."""

    MODULE: ClassVar[type[nn.Module]]

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__()
        self.module = self.MODULE(*args, **kwargs)

    def forward(self, input: Kind) -> Kind:
        check_tensor(input, Rows, self)
        module: Any = self._modules["module"]
        return input.with_features(module(input._F))


class MinkowskiELU(MinkowskiNonlinearityBase):
    MODULE = nn.ELU


class MinkowskiHardshrink(MinkowskiNonlinearityBase):
    MODULE = nn.Hardshrink


class MinkowskiHardsigmoid(MinkowskiNonlinearityBase):
    MODULE = nn.Hardsigmoid


class MinkowskiHardtanh(MinkowskiNonlinearityBase):
    MODULE = nn.Hardtanh


class MinkowskiHardswish(MinkowskiNonlinearityBase):
    MODULE = nn.Hardswish


class MinkowskiLeakyReLU(MinkowskiNonlinearityBase):
    MODULE = nn.LeakyReLU


class MinkowskiLogSigmoid(MinkowskiNonlinearityBase):
    MODULE = nn.LogSigmoid


class MinkowskiPReLU(MinkowskiNonlinearityBase):
    MODULE = nn.PReLU


class MinkowskiReLU(MinkowskiNonlinearityBase):
    MODULE = nn.ReLU

    def forward(self, input: Kind) -> Kind:
        check_tensor(input, Rows, self)
        return input.with_features(relu(self._modules["module"], input._F))


class MinkowskiReLU6(MinkowskiNonlinearityBase):
    MODULE = nn.ReLU6


class MinkowskiRReLU(MinkowskiNonlinearityBase):
    MODULE = nn.RReLU


class MinkowskiSELU(MinkowskiNonlinearityBase):
    MODULE = nn.SELU


class MinkowskiCELU(MinkowskiNonlinearityBase):
    MODULE = nn.CELU


class MinkowskiGELU(MinkowskiNonlinearityBase):
    MODULE = nn.GELU


class MinkowskiSigmoid(MinkowskiNonlinearityBase):
    MODULE = nn.Sigmoid


class MinkowskiSiLU(MinkowskiNonlinearityBase):
    MODULE = nn.SiLU


class MinkowskiMish(MinkowskiNonlinearityBase):
    MODULE = nn.Mish


class MinkowskiSoftplus(MinkowskiNonlinearityBase):
    MODULE = nn.Softplus


class MinkowskiSoftshrink(MinkowskiNonlinearityBase):
    MODULE = nn.Softshrink


class MinkowskiSoftsign(MinkowskiNonlinearityBase):
    MODULE = nn.Softsign


class MinkowskiTanh(MinkowskiNonlinearityBase):
    MODULE = nn.Tanh


class MinkowskiTanhshrink(MinkowskiNonlinearityBase):
    MODULE = nn.Tanhshrink


class MinkowskiThreshold(MinkowskiNonlinearityBase):
    MODULE = nn.Threshold


class MinkowskiSoftmin(MinkowskiNonlinearityBase):
    MODULE = nn.Softmin


class MinkowskiSoftmax(MinkowskiNonlinearityBase):
    MODULE = nn.Softmax


class MinkowskiLogSoftmax(MinkowskiNonlinearityBase):
    MODULE = nn.LogSoftmax


class MinkowskiDropout(MinkowskiNonlinearityBase):
    MODULE = nn.Dropout


class MinkowskiAlphaDropout(MinkowskiNonlinearityBase):
    MODULE = nn.AlphaDropout


class MinkowskiSinusoidal(MinkowskiModuleBase):
    """`sin(x @ kernel + bias) * coef`."""

    def __init__(self, in_channel: int, out_channel: int) -> None:
        super().__init__()
        self.in_channel, self.out_channel = in_channel, out_channel
        self.kernel, self.bias, self.coef = (
            nn.Parameter(torch.rand(rows, out_channel)) for rows in (in_channel, 1, 1)
        )

    def forward(self, input: Kind) -> Kind:
        check_tensor(input, Rows, self)
        return input.with_features(torch.addmm(self.bias, input._F, self.kernel).sin() * self.coef)


class MinkowskiLinear(MinkowskiModuleBase):
    """torch's `Linear`, as `linear`."""

    def __init__(self, in_features: int, out_features: int, bias: bool = True) -> None:
        super().__init__()
        self.linear = nn.Linear(in_features, out_features, bias)

    def forward(self, input: Kind) -> Kind:
        check_tensor(input, Rows, self)
        return input.with_features(self.linear(input._F))


class MinkowskiBatchNorm(MinkowskiModuleBase):
    """torch's `BatchNorm1d`, as `bn`."""

    bn: Any

    def __init__(
        self,
        num_features: int,
        eps: float = 1e-5,
        momentum: float | None = 0.1,
        affine: bool = True,
        track_running_stats: bool = True,
    ) -> None:
        super().__init__()
        self.bn = nn.BatchNorm1d(num_features, eps, momentum, affine, track_running_stats)

    def forward(self, input: Kind) -> Kind:
        check_tensor(input, Rows, self)
        return input.with_features(batch_norm(self._modules["bn"], input._F))


class MinkowskiSyncBatchNorm(MinkowskiBatchNorm):
    """torch's `SyncBatchNorm`, as `bn`."""

    def __init__(
        self,
        num_features: int,
        eps: float = 1e-5,
        momentum: float | None = 0.1,
        affine: bool = True,
        track_running_stats: bool = True,
        process_group: Any = None,
    ) -> None:
        super().__init__(num_features, eps, momentum, affine, track_running_stats)
        self.bn = nn.SyncBatchNorm.convert_sync_batchnorm(self.bn, process_group)

    @classmethod
    def convert_sync_batchnorm(cls, module: nn.Module, process_group: Any = None) -> nn.Module:
        """The module with this in place of every `MinkowskiBatchNorm`, on the same parameters and buffers."""
        if isinstance(module, MinkowskiBatchNorm):
            new = cls(module.bn.num_features).train(module.training)
            new.bn = nn.SyncBatchNorm.convert_sync_batchnorm(module.bn, process_group)
            return new
        for name, child in module.named_children():
            module.add_module(name, cls.convert_sync_batchnorm(child, process_group))
        return module
