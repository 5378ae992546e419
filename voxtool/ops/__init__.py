"""The operations. Each folder holds a contract with its checks, a CPU version and a CUDA version."""
