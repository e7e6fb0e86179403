"""Models that give an output for each pixel."""

import itertools


def unet(lib, widths=(16, 32, 64, 128)):
    def pair(inputs, outputs):
        return lib.chain(lib.unit(inputs, outputs, 3), lib.unit(outputs, outputs, 3))

    def unet(m, x):
        levels = [m.encoders[0](x)]
        for encode in m.encoders[1:]:
            levels.append(encode(m.halve(levels[-1])))
        y = levels.pop()
        for double, decode in zip(m.doublers, m.decoders, strict=True):
            y = decode(lib.concat([levels.pop(), double(y)], 1))
        return m.classify(y)

    return lib.module(
        unet,
        encoders=[pair(*sizes) for sizes in itertools.pairwise((1, *widths))],
        halve=lib.nn.MaxPool2d(2),
        doublers=[lib.nn.ConvTranspose2d(2 * width, width, 2, 2) for width in widths[-2::-1]],
        decoders=[pair(2 * width, width) for width in widths[-2::-1]],
        classify=lib.nn.Conv2d(widths[0], 2, 1),
    )


def style_transfer(lib):
    nn = lib.nn

    def unit(inputs, outputs, kernel, stride=1, clips=True):
        layers = nn.ReflectionPad2d(kernel // 2), nn.Conv2d(inputs, outputs, kernel, stride)
        return lib.chain(
            *layers, nn.InstanceNorm2d(outputs, affine=True), nn.ReLU() if clips else None
        )

    middle = [
        lib.residual(lib.chain(unit(64, 64, 3), unit(64, 64, 3, clips=False))) for _ in range(3)
    ]
    down = unit(3, 16, 9), unit(16, 32, 3, 2), unit(32, 64, 3, 2)
    up = [lib.chain(nn.Upsample(scale_factor=2), unit(2 * width, width, 3)) for width in (32, 16)]
    return lib.chain(*down, *middle, *up, nn.ReflectionPad2d(4), nn.Conv2d(16, 3, 9))


def deblurrer(lib, width=24):
    """LayerNorm over channels, gates and a pixel shuffle, as in NAFNet."""
    nn = lib.nn

    def by_pixel(m, x):
        return m.norm(x.swapaxes(1, 2).swapaxes(2, 3)).swapaxes(2, 3).swapaxes(1, 2)

    def gate(m, x):
        half = x.shape[1] // 2
        return x[:, :half] * x[:, half:]

    def half_block(size, spatial):
        return lib.residual(
            lib.chain(
                lib.module(by_pixel, norm=nn.LayerNorm(size)),
                nn.Conv2d(size, 2 * size, 1),
                nn.Conv2d(2 * size, 2 * size, 3, padding=1, groups=2 * size) if spatial else None,
                lib.module(gate),
                lib.excitation(size, size, "Identity", "Identity") if spatial else None,
                nn.Conv2d(size, size, 1),
            )
        )

    def level(size, below):
        block = half_block(size, True), half_block(size, False)
        if not below:
            return lib.chain(*block)
        down, up = nn.Conv2d(size, 2 * size, 2, 2), nn.Conv2d(2 * size, 4 * size, 1, bias=False)
        inner = lib.chain(down, level(2 * size, below - 1), up, nn.PixelShuffle(2))
        return lib.chain(*block, lib.residual(inner), half_block(size, True))

    ends = nn.Conv2d(3, width, 3, padding=1), nn.Conv2d(width, 3, 3, padding=1)
    return lib.residual(lib.chain(ends[0], level(width, 2), ends[1]))


def road_segmenter(lib, classes=19):
    """Split channels, factored and dilated convolutions and a channel shuffle, as in LEDNet."""
    nn, F = lib.nn, lib.F

    def halve(m, x):
        return F.relu(m.norm(lib.concat([m.conv(x), F.max_pool2d(x, 2)], 1)))

    def down(inputs, outputs):
        conv = nn.Conv2d(inputs, outputs - inputs, 3, 2, 1)
        return lib.module(halve, conv=conv, norm=nn.BatchNorm2d(outputs))

    def pair(width, step):
        tall = nn.Conv2d(width, width, (3, 1), 1, (step, 0), (step, 1))
        wide = nn.Conv2d(width, width, (1, 3), 1, (0, step), (1, step))
        return tall, nn.ReLU(), wide, nn.BatchNorm2d(width), nn.ReLU()

    def shuffled(m, x):
        (batch, width, *size), half = x.shape, x.shape[1] // 2
        y = F.relu(x + lib.concat([m.left(x[:, :half]), m.right(x[:, half:])], 1))
        return y.reshape(batch, 2, half, *size).swapaxes(1, 2).reshape(batch, width, *size)

    def block(width, step):
        left, right = (lib.chain(*pair(width // 2, 1), *pair(width // 2, step)) for _ in range(2))
        return lib.module(shuffled, left=left, right=right)

    early = down(3, 32), block(32, 1), down(32, 64), block(64, 1), down(64, 128)
    late = [block(128, step) for step in (1, 2, 5, 9)]
    head = nn.Conv2d(128, classes, 1), nn.Upsample(scale_factor=8, mode="bilinear")
    return lib.chain(*early, *late, *head)


def super_resolver(lib, width=48, kept=12):
    """Each step keeps some channels and refines the rest, as in IMDN; then a pixel shuffle."""
    nn = lib.nn

    def distil(m, x):
        found, rest = [], x
        for conv in m.steps:
            y = lib.F.leaky_relu(conv(rest), 0.05)
            found.append(y[:, :kept])
            rest = y[:, kept:]
        return m.merge(lib.concat(found, 1)) + x

    def block():
        sizes = [(width, width), *[(width - kept, width)] * 2, (width - kept, kept)]
        steps = [nn.Conv2d(*pair, 3, padding=1) for pair in sizes]
        return lib.module(distil, steps=steps, merge=nn.Conv2d(4 * kept, width, 1))

    body = lib.chain(block(), block(), block(), nn.Conv2d(width, width, 3, padding=1))
    ends = nn.Conv2d(3, width, 3, padding=1), nn.Conv2d(width, 3 * 16, 3, padding=1)
    return lib.chain(ends[0], lib.residual(body), ends[1], nn.PixelShuffle(4))
