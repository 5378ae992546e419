"""BatchNorm with its residual and activation, which the torch layers and graphed models share."""

ACTIVATIONS = {
    *("tanh", "sigmoid", "relu", "selu", "gelu", "gelu_tanh", "silu", "mish", "hardsigmoid", "hardswish"),
    *("leaky_relu", "clamp", "elu", "softplus"),
}
"""The functions of functions.cuh that may follow a BatchNorm. The gradient of `clamp` is that of hardtanh."""
STATISTICS = 6
"""The numbers that the forward pass keeps of each channel for the backward pass."""
