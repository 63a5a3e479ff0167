"""A pydicom plug-in for the compressions that its others lack: 12-bit JPEG and High-Throughput JPEG 2000."""

from contextlib import suppress

from pydicom import Dataset, uid
from pydicom.pixels import get_decoder
from pydicom.pixels.decoders.base import DecodeRunner

_NAME = "monai_dtsc"
_SYNTAXES = (uid.JPEGExtended12Bit, uid.HTJ2KLossless, uid.HTJ2KLosslessRPCL, uid.HTJ2K)


def is_available(syntax: str) -> bool:
    """pydicom asks this of every plug-in."""
    return syntax in _SYNTAXES


def decode_frame(stream: bytes, runner: DecodeRunner) -> bytes:
    import imagecodecs

    if runner.transfer_syntax == uid.JPEGExtended12Bit:
        values = imagecodecs.jpeg8_decode(stream)
    else:
        values = imagecodecs.jpeg2k_decode(stream)
    if values.ndim == 3:  # the codecs interleave the channels, and undo a colour transform that the stream declares
        runner.set_option("planar_configuration", 0)
        if runner.transfer_syntax == uid.JPEGExtended12Bit or runner.photometric_interpretation != "YBR_FULL":
            runner.set_option("photometric_interpretation", "RGB")
    return values.astype(runner.pixel_dtype).tobytes()


def plugin_for(file: Dataset) -> str:
    """This plug-in's name if the file needs it. Otherwise "", which lets pydicom choose."""
    syntax = file.file_meta.TransferSyntaxUID
    plain_jpeg = syntax == uid.JPEGExtended12Bit and file.get("BitsStored") == 8
    return _NAME if syntax in _SYNTAXES and not plain_jpeg else ""


for _syntax in _SYNTAXES:
    with suppress(ValueError):  # an exported bundle holds a copy of this module, which may have come first
        get_decoder(_syntax).add_plugin(_NAME, (__name__, "decode_frame"))
