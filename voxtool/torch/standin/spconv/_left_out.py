"""The modules of spconv that voxtool leaves out."""

_NO_INT8 = "voxtool has no int8 layers; use float16 or bfloat16."
_TUNING = "It builds or tunes spconv's own kernels, and voxtool chooses its kernels by rule."
_REASONS = {
    "spconv.pytorch.quantization": _NO_INT8,
    "voxtool.torch.quantization": _NO_INT8,  # What `from spconv.pytorch import quantization` asks for.
    **{
        f"spconv.{name}": _TUNING
        for name in ("algo", "algocore", "benchmark", "build", "core_cc", "csrc", "gencode")
    },
}


class LeftOutModules:
    """An entry of `sys.meta_path` that finds nothing, and says why such a module is missing."""

    def find_spec(self, name: str, path: object = None, target: object = None) -> None:
        if reason := _REASONS.get(name):
            raise ImportError(f"{name} is not supported by voxtool, which stands in for spconv. {reason}")
