// Functions of up to three numbers, and the gradients of those that serve as activations.

#include "ops/conv/cuda/kernels/elements.cuh"

// In the order of FUNCTIONS in networks/model.
enum class Function {
    COPY, ABS, EXP, LOG, SQRT, TANH, SIGMOID, LOG_SIGMOID, RELU, SELU, GELU, GELU_TANH, SILU, MISH, HARDSIGMOID,
    HARDSWISH, ADD, MULTIPLY, DIVIDE, MAXIMUM, MINIMUM, POWER, LEAKY_RELU, MULTIPLY_ADD, CLAMP, ELU, SOFTPLUS
};

// A NaN wins, as in torch.
__device__ inline Sum larger(Sum a, Sum b) { return a > b || a != a ? a : b; }
__device__ inline Sum smaller(Sum a, Sum b) { return a < b || a != a ? a : b; }

__device__ __forceinline__ Sum apply(Function function, Sum a, Sum b, Sum c) {
    switch (function) {
        case Function::ABS: return fabs(a);
        case Function::EXP: return exp(a);
        case Function::LOG: return log(a);
        case Function::SQRT: return sqrt(a);
        case Function::TANH: return tanh(a);
        case Function::SIGMOID: return 1 / (1 + exp(-a));
        case Function::LOG_SIGMOID: return smaller(a, 0) - log1p(exp(-fabs(a)));
        case Function::RELU: return larger(a, 0);
        case Function::SELU: return Sum(1.0507009873554805) * (a > 0 ? a : Sum(1.6732632423543772) * expm1(a));
        case Function::GELU: return a / 2 * (1 + erf(a * Sum(0.7071067811865476)));
        case Function::GELU_TANH: return a / 2 * (1 + tanh(Sum(0.7978845608028654) * (a + Sum(0.044715) * a * a * a)));
        case Function::SILU: return a / (1 + exp(-a));
        case Function::MISH: return a * tanh(log1p(exp(a)));
        case Function::HARDSIGMOID: return smaller(larger(a + 3, 0), 6) / 6;
        case Function::HARDSWISH: return a * smaller(larger(a + 3, 0), 6) / 6;
        case Function::ADD: return a + b;
        case Function::MULTIPLY: return a * b;
        case Function::DIVIDE: return a / b;
        case Function::MAXIMUM: return larger(a, b);
        case Function::MINIMUM: return smaller(a, b);
        case Function::POWER: return b == 2 ? a * a : pow(a, b);
        case Function::LEAKY_RELU: return a > 0 ? a : a * b;
        case Function::MULTIPLY_ADD: return a * b + c;
        case Function::CLAMP: return smaller(larger(a, b), c);
        case Function::ELU: return a > 0 ? a : b * expm1(a * c);
        case Function::SOFTPLUS: return a * b > c ? a : log1p(exp(a * b)) / b;
        default: return a;
    }
}

// The gradient of `a`, from that of apply(function, a, b, c), for one of ACTIVATIONS. At a kink it is torch's.
// Where a function is flat, even an infinite gradient gives 0.
__device__ __forceinline__ Sum pass_back(Function function, Sum gradient, Sum a, Sum b, Sum c) {
    const Sum logistic = 1 / (1 + exp(-a));
    switch (function) {
        case Function::TANH: return gradient * (1 - tanh(a) * tanh(a));
        case Function::SIGMOID: return gradient * logistic * (1 - logistic);
        case Function::RELU: return a <= 0 ? 0 : gradient;
        case Function::SELU: return gradient * Sum(1.0507009873554805) * (a > 0 ? 1 : Sum(1.6732632423543772) * exp(a));
        case Function::GELU:
            return gradient * ((1 + erf(a * Sum(0.7071067811865476))) / 2 + a * exp(-a * a / 2) * Sum(0.3989422804014327));
        case Function::GELU_TANH: {
            const Sum rate = Sum(0.7978845608028654), cubic = Sum(0.044715) * a * a, t = tanh(rate * a * (1 + cubic));
            return gradient * (1 + t + a * (1 - t * t) * rate * (1 + 3 * cubic)) / 2;
        }
        case Function::SILU: return gradient * logistic * (1 + a * (1 - logistic));
        case Function::MISH: {
            const Sum t = tanh(log1p(exp(a)));
            return gradient * (t + a * logistic * (1 - t * t));
        }
        case Function::HARDSIGMOID: return a > -3 && a < 3 ? gradient / 6 : 0;
        case Function::HARDSWISH: return a <= -3 ? 0 : a < 3 ? gradient * (a / 3 + Sum(0.5)) : gradient;
        case Function::LEAKY_RELU: return a > 0 ? gradient : gradient * b;
        case Function::CLAMP: return a <= b || a >= c ? 0 : gradient;
        case Function::ELU: return a > 0 ? gradient : gradient * b * c * exp(a * c);
        case Function::SOFTPLUS: return a * b > c ? gradient : gradient / (1 + exp(-a * b));
        default: return gradient;
    }
}
