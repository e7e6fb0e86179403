"""Models that find boxes in an image."""

import itertools


def csp_detector(lib):
    """Cross-stage blocks, a pooling pyramid and a top-down neck, as in small YOLOs."""

    def unit(*sizes):
        return lib.unit(*sizes, activation="SiLU")

    def cross_stage(m, x):
        return m.mix(lib.concat([m.deep(x), m.shallow(x)], 1))

    def stage(inputs, outputs, count):
        half = outputs // 2
        inner = [
            lib.residual(lib.chain(unit(half, half), unit(half, half, 3))) for _ in range(count)
        ]
        deep, shallow = lib.chain(unit(inputs, half), *inner), unit(inputs, half)
        return lib.module(cross_stage, deep=deep, shallow=shallow, mix=unit(outputs, outputs))

    def detector(m, x):
        levels = list(itertools.accumulate(m.down, lambda y, block: block(y), initial=m.stem(x)))
        pyramid = list(itertools.accumulate(range(3), lambda y, _: m.pool(y), initial=levels[-1]))
        found = [m.top(lib.concat(pyramid, 1))]
        for block, skip in zip(m.up, levels[-2::-1], strict=False):
            found.append(block(lib.concat([m.enlarge(found[-1]), skip], 1)))
        boxes = [head(y).reshape(len(y), 21, -1) for head, y in zip(m.heads, found, strict=True)]
        return lib.F.sigmoid(lib.concat(boxes, 2))

    return lib.module(
        detector,
        stem=unit(3, 16, 3, 2),
        down=[
            lib.chain(unit(w // 2, w, 3, 2), stage(w, w, n))
            for w, n in ((32, 1), (64, 2), (128, 3), (256, 1))
        ],
        pool=lib.nn.MaxPool2d(5, 1, 2),
        top=unit(1024, 128),
        enlarge=lib.nn.Upsample(scale_factor=2),
        up=[stage(256, 128, 1), stage(192, 64, 1)],
        heads=[lib.nn.Conv2d(width, 21, 1) for width in (128, 128, 64)],
    )


def tiny_yolo(lib):
    """YOLOv3-tiny at half its width."""

    def unit(*sizes):
        return lib.unit(*sizes, activation="LeakyReLU")

    def stages(*widths):
        pairs = itertools.pairwise(widths)
        return itertools.chain(*[(lib.nn.MaxPool2d(2), unit(*pair, 3)) for pair in pairs])

    def tiny_yolo(m, x):
        fine = m.early(x)
        coarse = m.late(fine)
        boxes = m.large(coarse), m.small(lib.concat([m.enlarge(coarse), fine], 1))
        return lib.concat([found.reshape(len(x), 75, -1) for found in boxes], 2)

    return lib.module(
        tiny_yolo,
        early=lib.chain(unit(3, 8, 3), *stages(8, 16, 32, 64, 128)),
        late=lib.chain(*stages(128, 256), unit(256, 512, 3), unit(512, 128)),
        large=lib.chain(unit(128, 256, 3), lib.nn.Conv2d(256, 75, 1)),
        enlarge=lib.chain(unit(128, 64), lib.nn.Upsample(scale_factor=2)),
        small=lib.chain(unit(192, 128, 3), lib.nn.Conv2d(128, 75, 1)),
    )


def face_detector(lib):
    """Separable 5×5 blocks and two heads of anchors, as in BlazeFace."""
    nn = lib.nn

    def block(inputs, outputs, stride=1):
        depthwise = lib.unit(inputs, inputs, 5, stride, inputs, None)
        body = lib.chain(depthwise, lib.unit(inputs, outputs, activation=None))
        halve = nn.MaxPool2d(2) if stride > 1 else None
        widen = nn.Conv2d(inputs, outputs, 1) if outputs > inputs else nn.Identity()
        return lib.residual(body, lib.chain(halve, widen), "ReLU")

    def stage(inputs, outputs):
        return block(inputs, outputs, 2), block(outputs, outputs), block(outputs, outputs)

    def face_detector(m, x):
        fine = m.early(x)
        found = m.small(fine), m.large(m.late(fine))
        anchors = [y.swapaxes(1, 2).swapaxes(2, 3).reshape(len(x), -1, 17) for y in found]
        return lib.concat(anchors, 1)

    first = lib.unit(3, 24, 5, 2), block(24, 24), block(24, 24)
    return lib.module(
        face_detector,
        early=lib.chain(*first, *stage(24, 48), *stage(48, 88)),
        late=lib.chain(*stage(88, 96)),
        small=nn.Conv2d(88, 2 * 17, 1),
        large=nn.Conv2d(96, 6 * 17, 1),
    )


def centernet(lib, classes=20):
    """A narrow ResNet, three transposed convolutions, and heads for centres, sizes and offsets."""
    nn = lib.nn

    def block(inputs, outputs, stride):
        body = lib.unit(inputs, outputs, 3, stride), lib.unit(outputs, outputs, 3, activation=None)
        shortcut = lib.unit(inputs, outputs, 1, stride, activation=None) if stride > 1 else None
        return lib.residual(lib.chain(*body), shortcut, "ReLU")

    def enlarge(inputs, outputs):
        spread = nn.ConvTranspose2d(inputs, outputs, 4, 2, 1, bias=False)
        return lib.chain(spread, nn.BatchNorm2d(outputs), nn.ReLU())

    def centernet(m, x):
        features = m.body(x)
        centres, *others = (head(features) for head in m.heads)
        return lib.concat([lib.F.sigmoid(centres), *others], 1)

    stem = lib.unit(3, 32, 7, 2), nn.MaxPool2d(3, 2, 1), block(32, 32, 1)
    down = [block(*pair, 2) for pair in itertools.pairwise((32, 64, 128, 256))]
    up = [enlarge(*pair) for pair in itertools.pairwise((256, 128, 64, 32))]
    heads = [
        lib.chain(nn.Conv2d(32, 32, 3, padding=1), nn.ReLU(), nn.Conv2d(32, count, 1))
        for count in (classes, 2, 2)
    ]
    return lib.module(centernet, body=lib.chain(*stem, *down, *up), heads=heads)
