"""The list of commands, and `voxtool --help`, which answers without the time that click takes to import."""

HELP_FLAGS = ["-h", "--help"]
COMMANDS = {
    "Prepare one file": {
        "rulebook": "Build one sparse convolution's rulebook.",
        "network": "Build the rulebook of every layer of a network.",
        "voxelize": "Turn points into voxels.",
        "coalesce": "Sort coordinate rows and merge equal ones.",
        "nonzero": "List the nonzero cells of a dense array.",
        "triu-indices": "List the cells of a matrix's upper triangle.",
        "conv": "Apply a stored rulebook to features and weights.",
    },
    "Work on a dataset": {
        "batch": "Run a command on many files.",
        "stats": "Count each layer's voxels, pairs and operations.",
    },
    "Deploy": {
        "infer": "Run a saved model on points or voxels.",
        "compile": "Write a saved model as C.",
    },
    "Inspect": {
        "info": "Show what a file holds, and how it would be read.",
        "verify": "Check results for damage and wrong pairs.",
        "plot": "Draw a rulebook or a network.",
        "presets": "List the built-in networks, or print one.",
        "doctor": "Check the GPU and the optional extras.",
    },
}
NAMES = [name for section in COMMANDS.values() for name in section]

_HELP = """\
Usage: voxtool [OPTIONS] COMMAND [ARGS]...

  Prepare voxel data for sparse convolution, with one exact answer on the GPU
  and the CPU.

  voxtool rulebook input.h5 --kernel 3 3 3

Options:
  --version   Show the version and exit.
  -h, --help  Show this message and exit.

{commands}
  Run `voxtool COMMAND --help` for a command's options."""


def help_text() -> str:
    """What `voxtool --help` prints."""
    width, lines = max(map(len, NAMES)), []
    for title, section in COMMANDS.items():
        lines += [f"{title}:", *(f"  {name:{width}}  {text}" for name, text in section.items()), ""]
    return _HELP.format(commands="\n".join(lines))
