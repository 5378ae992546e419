FOLDER = "torch/engines/cuda"
KERNELS = [
    *(
        ("networks/model/rows.cu", name, "")
        for name in ("scatter_rows<u16>", "gather_rows<u32>", "copy_rows<u32>")
    ),
    *(
        ("networks/model/channels.cu", name, f"#define Element {element}")
        for name in ("elementwise", "across_channels", "select_channels")
        for element in ("float", "double")
    ),
    (f"{FOLDER}/bounds.cu", "bound_rows", ""),
    *((f"{FOLDER}/frames.cu", name, "") for name in ("visit_cells", "fill_dense<uint4>", "take_rows<u16>")),
]
