"""Reads a part's serial number from a Data Matrix or QR code in its frame."""

import cv2
import numpy as np
import zxingcpp

from edge_runtime.common.images import Image
from edge_runtime.errors import FrameError

MAX_SERIAL_LENGTH = 256
FORMATS = zxingcpp.barcode_formats_from_str("DataMatrix,QRCode")


def read_serial(image: Image) -> str:
    """Return the text of the code in `image`, which is grey or BGR, of 8 or 16 bits.

    Raises FrameError unless there is exactly one text: a second may be a neighbouring part's.
    """
    if image.dtype != np.uint8:
        image = np.asarray(cv2.convertScaleAbs(image, alpha=255 / max(1, int(image.max()))))
    codes = zxingcpp.read_barcodes(image, FORMATS, text_mode=zxingcpp.TextMode.Plain)
    texts = {code.text for code in codes}
    if len(texts) != 1:
        message = f"The frame has {len(texts)} readable Data Matrix or QR codes; expected 1."
        raise FrameError("unreadable_code", message)
    if not 0 < len(serial := texts.pop()) <= MAX_SERIAL_LENGTH:
        message = f"The code has {len(serial)} characters; expected 1 to {MAX_SERIAL_LENGTH}."
        raise FrameError("unreadable_code", message)
    return serial
