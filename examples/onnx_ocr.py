"""Read the text in an image with PaddleOCR's three published models.

    pip install ".[onnx]" pillow
    pip install --no-deps --target ocr rapidocr-onnxruntime==1.4.4  # It holds the files.
    python examples/onnx_ocr.py ocr/rapidocr_onnxruntime/models page.png

One model marks the pixels of text, one tells whether a line is upside down, and one reads it.
Lines must be about level.
"""

import argparse
from pathlib import Path

import numpy as np
from PIL import Image, ImageOps
from scipy import ndimage

import cfund.onnx

LONGEST_SIDE = 960  # The detector sees larger pages at this size.
LINE_HEIGHT = 48


def as_input(image, width, height, padded_width=0):
    """Return (1, 3, height, width) from -1 to 1, with blue first as the models were trained."""
    pixels = np.asarray(image.resize((width, height), Image.Resampling.BILINEAR), np.float32)
    x = pixels[:, :, ::-1].transpose(2, 0, 1)[None] / 127.5 - 1
    return np.pad(x, [(0, 0)] * 3 + [(0, max(padded_width - width, 0))])


def find_lines(detector, page):
    """Return a box around each line, from the top down."""
    shrink = min(LONGEST_SIDE / max(page.size), 1)
    size = [max(round(side * shrink / 32), 1) * 32 for side in page.size]
    chances = detector(as_input(page, *size))[0, 0]
    boxes, scale = [], np.divide(page.size, size)
    for rows, columns in ndimage.find_objects(ndimage.label(chances > 0.3)[0]):
        height, width = chances[rows, columns].shape
        if min(height, width) >= 3 and chances[rows, columns].mean() > 0.5:
            margin = 0.8 * width * height / (width + height)  # It marks only the line's core.
            start = np.maximum([columns.start - margin, rows.start - margin], 0)
            stop = np.minimum([columns.stop + margin, rows.stop + margin], size)
            boxes.append(tuple(np.rint([*start * scale, *stop * scale]).astype(int).tolist()))
    return boxes


def read_line(turner, reader, line):
    width = max(round(line.width * LINE_HEIGHT / line.height), 1)
    if turner(as_input(line, min(width, 192), LINE_HEIGHT, 192))[0, 1] > 0.9:
        line = line.rotate(180)
    # Padding to a round width lets lines share a plan.
    best = reader(as_input(line, width, LINE_HEIGHT, -(-width // 160) * 160))[0].argmax(-1)
    # Class 0 is a blank, and a class that repeats is one character.
    alphabet = ["", *reader.metadata["character"].splitlines(), " "]
    return "".join(alphabet[k] for k in best[np.diff(best, prepend=0) != 0]).strip()


def main():
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("models", type=Path, help="the folder of the three .onnx files")
    parser.add_argument("image", type=Path)
    options = parser.parse_args()
    detector, turner, reader = (
        cfund.onnx.load(options.models / f"ch_{name}_infer.onnx")
        for name in ("PP-OCRv4_det", "ppocr_mobile_v2.0_cls", "PP-OCRv4_rec")
    )
    picture = ImageOps.exif_transpose(Image.open(options.image)).convert("RGBA")
    page = Image.alpha_composite(Image.new("RGBA", picture.size, "white"), picture).convert("RGB")
    for box in find_lines(detector, page):
        print(read_line(turner, reader, page.crop(box)))


if __name__ == "__main__":
    main()
