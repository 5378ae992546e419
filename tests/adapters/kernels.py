KERNELS = [("adapters/spconv/masks.cu", "sort_masks", "")]
