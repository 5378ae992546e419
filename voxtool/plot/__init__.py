"""The `plot` command's job: a stored result as an image file."""

import io
import os
import warnings
from pathlib import Path

import xxhash

from voxtool.core.errors import FileError, OptionError
from voxtool.core.extras import require
from voxtool.core.failures import blaming
from voxtool.core.results import StoredModel
from voxtool.core.text import printable
from voxtool.inputs.address import Address
from voxtool.networks.model.saved import SavedModel
from voxtool.ops.rulebook.padded import unpadded
from voxtool.remote.paths import as_path
from voxtool.store.results import load
from voxtool.store.safe import check_target, replacing

_METADATA = {
    ".png": ("Software", {}),
    ".svg": ("Description", {"Date": None}),
    ".pdf": ("Creator", {"CreationDate": None}),
}
"""For each format, the field that carries our mark as plain text, and the dates to leave out."""
_LARGEST_IMAGE = 64 << 20


def plot(
    address: Address | str | os.PathLike[str], image: str | os.PathLike[str], force: bool = False
) -> None:
    """Draw a result. Only an earlier picture of the same result is replaced without `force`."""
    address, image = Address.parse(address), as_path(image)
    if (suffix := image.suffix.lower()) not in _METADATA:
        raise OptionError(
            f"Cannot tell an image format from {image}.", f"End its name in {', '.join(_METADATA)}."
        )
    matplotlib = require("matplotlib", "plot", "Plotting")
    from voxtool.plot.figure import draw
    from voxtool.plot.model import draw_model

    result = unpadded(load(str(address)))
    name = str(Address(Path(address.file.name), address.path))
    mark = f"voxtool plot {xxhash.xxh3_64_hexdigest(os.fsencode(name))}"
    _check_replaceable(image, address.file, mark, force)
    field, undated = _METADATA[suffix]
    picture = io.BytesIO()
    # Users' names are text, not formulas, and the salt makes an SVG's ids repeat.
    settings = {"text.parse_math": False, "text.usetex": False, "svg.hashsalt": mark, "font.size": 8}
    with blaming(address), matplotlib.rc_context(settings), warnings.catch_warnings():
        # A name in a script that the font lacks shows as boxes, which says as much as the warning does.
        warnings.filterwarnings("ignore", "Glyph .* missing from")
        if isinstance(result, StoredModel):
            figure = draw_model(SavedModel(result, name), printable(name))
        else:
            figure = draw(result, name)
        figure.savefig(picture, format=suffix[1:], metadata={field: mark, **undated})
    with replacing(image) as out:
        _check_replaceable(image, address.file, mark, force)
        out.write(picture.getbuffer())


def _check_replaceable(image: Path, source: Path, mark: str, force: bool) -> None:
    if (status := check_target(image)) is None:
        return
    with blaming(image):
        if os.path.samestat(status, source.stat()):
            raise FileError("This is the input.", "Choose another name for the image.")
        if not force and (status.st_size > _LARGEST_IMAGE or mark.encode() not in image.read_bytes()):
            raise FileError("It exists, and is not a picture of this result.", "Use --force to replace it.")
