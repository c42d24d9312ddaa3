"""Images, and the placeholder tokens that stand for them in a sequence."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from io import BytesIO
from itertools import islice
from pathlib import Path

import PIL.Image
import PIL.ImageOps
import xxhash

from burnish.errors import InputError


@dataclass(frozen=True, slots=True)
class Image:
    """Equal to any image with the same bytes. Its pixels stay on disk."""

    digest: int
    path: str = field(compare=False)
    placeholder: int = field(default=-1, compare=False)
    length: int = field(default=0, compare=False)
    """So many `placeholder` tokens stand for it. The encoder sets both."""

    @classmethod
    def of(cls, content: bytes, path: Path) -> "Image":
        return cls(xxhash.xxh3_128_intdigest(content), str(path))

    def open(self) -> PIL.Image.Image:
        """Upright, as a camera's orientation tag asks."""
        try:
            content = Path(self.path).read_bytes()
        except OSError as error:
            raise InputError(f"The image {self.path} cannot be read: {error.strerror}.") from None
        if xxhash.xxh3_128_intdigest(content) != self.digest:
            raise InputError(f"The image {self.path} has changed since the run began. Restore it.")
        return PIL.ImageOps.exif_transpose(PIL.Image.open(BytesIO(content)))


def located(tokens: Sequence[int], images: Sequence[Image]) -> Iterator[tuple[Image, list[int]]]:
    """Each image takes the next placeholders, and the images that find none are left out.

    A placeholder after the last image, such as one that was sampled, is an ordinary token.
    """
    places = (index for index, token in enumerate(tokens) if token == images[0].placeholder)
    for image in images:
        if not (own := list(islice(places, image.length))):
            return
        if len(own) < image.length:
            raise ValueError("a sequence ends inside an image")
        yield image, own


def contents(tokens: tuple[int, ...], images: Sequence[Image]) -> tuple[int, ...]:
    """The tokens, with a number that is the image's own in place of each of its placeholders."""
    if not images:
        return tokens
    keys = list(tokens)
    for image, places in located(tokens, images):
        for place in places:
            keys[place] = ~image.digest
    return tuple(keys)
