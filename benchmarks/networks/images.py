"""Models that classify an image."""


def _resnet(lib, stem, width, stages, classes, is_bottleneck=False):
    blocks = []
    for stage, (middle, count) in enumerate(stages):
        for stride in [2 if stage else 1] + [1] * (count - 1):
            out = middle * (4 if is_bottleneck else 1)
            if is_bottleneck:
                body = lib.unit(width, middle), lib.unit(middle, middle, 3, stride)
            else:
                body = (lib.unit(width, middle, 3, stride),)
            last = lib.unit(middle, out, 1 if is_bottleneck else 3, activation=None)
            fits = stride == 1 and width == out
            shortcut = None if fits else lib.unit(width, out, 1, stride, activation=None)
            blocks.append(lib.residual(lib.chain(*body, last), shortcut, "ReLU"))
            width = out
    return lib.chain(*stem, *blocks, lib.classifier(width, classes))


def resnet18(lib, counts=(2, 2, 2, 2), is_bottleneck=False):
    stem = lib.unit(3, 64, 7, 2), lib.nn.MaxPool2d(3, 2, 1)
    stages = [(64 << i, count) for i, count in enumerate(counts)]
    return _resnet(lib, stem, 64, stages, 1000, is_bottleneck)


def resnet50(lib):
    return resnet18(lib, (3, 4, 6, 3), True)


def resnet20(lib):
    return _resnet(lib, [lib.unit(3, 16, 3)], 16, [(16 << i, 3) for i in range(3)], 10)


def _inverted(lib, widths, kernels, counts, activation, excites):
    blocks, width = [lib.unit(3, 32, 3, 2, activation=activation)], 32
    for out, kernel, count, first in zip(
        widths, kernels, counts, (1, 2, 2, 2, 1, 2, 1), strict=True
    ):
        for stride in [first] + [1] * (count - 1):
            wide = width * (6 if len(blocks) > 1 else 1)
            body = lib.chain(
                lib.unit(width, wide, activation=activation) if wide > width else None,
                lib.unit(wide, wide, kernel, stride, wide, activation),
                lib.excitation(wide, width // 4, "SiLU", "Sigmoid") if excites else None,
                lib.unit(wide, out, activation=None),
            )
            blocks.append(lib.residual(body) if stride == 1 and width == out else body)
            width = out
    return lib.chain(
        *blocks, lib.unit(width, 1280, activation=activation), lib.classifier(1280, 1000)
    )


def mobilenet_v2(lib):
    widths, counts = (16, 24, 32, 64, 96, 160, 320), (1, 2, 3, 4, 3, 3, 1)
    return _inverted(lib, widths, [3] * 7, counts, "ReLU6", False)


def efficientnet_b0(lib):
    widths, counts = (16, 24, 40, 80, 112, 192, 320), (1, 2, 2, 3, 3, 4, 1)
    return _inverted(lib, widths, (3, 3, 5, 3, 5, 5, 3), counts, "SiLU", True)


def shufflenet_v2(lib):
    def shuffled(left, right):
        n, half, height, width = left.shape
        both = lib.concat([left, right], 1).reshape(n, 2, half, height, width)
        return both.swapaxes(1, 2).reshape(n, 2 * half, height, width)

    def halving(m, x):
        return shuffled(m.left(x), m.right(x))

    def keeping(m, x):
        half = x.shape[1] // 2
        return shuffled(x[:, :half], m.right(x[:, half:]))

    def branch(inputs, half, stride):
        depthwise = lib.unit(half, half, 3, stride, half, None)
        return lib.chain(lib.unit(inputs, half), depthwise, lib.unit(half, half))

    blocks, width = [lib.unit(3, 24, 3, 2), lib.nn.MaxPool2d(3, 2, 1)], 24
    for half, count in (58, 3), (116, 7), (232, 3):
        left = lib.chain(lib.unit(width, width, 3, 2, width, None), lib.unit(width, half))
        blocks.append(lib.module(halving, left=left, right=branch(width, half, 2)))
        blocks += [lib.module(keeping, right=branch(half, half, 1)) for _ in range(count)]
        width = 2 * half
    return lib.chain(*blocks, lib.unit(width, 1024), lib.classifier(1024, 1000))


def convnext_atto(lib):
    nn = lib.nn

    def by_pixel(m, x):
        return m.layers(x.swapaxes(1, 2).swapaxes(2, 3)).swapaxes(2, 3).swapaxes(1, 2)

    def pixelwise(width, *layers):
        return lib.module(by_pixel, layers=lib.chain(nn.LayerNorm(width), *layers))

    blocks = [nn.Conv2d(3, 40, 4, 4), pixelwise(40)]
    for width, count in (40, 2), (80, 2), (160, 6), (320, 2):
        blocks += [pixelwise(width // 2), nn.Conv2d(width // 2, width, 2, 2)] * (width > 40)
        for _ in range(count):
            mixer = pixelwise(
                width, nn.Linear(width, 4 * width), nn.GELU(), nn.Linear(4 * width, width)
            )
            blocks.append(
                lib.residual(lib.chain(nn.Conv2d(width, width, 7, 1, 3, groups=width), mixer))
            )
    return lib.chain(*blocks, lib.classifier(320, 1000))


def densenet40(lib, growth=12):
    nn = lib.nn

    def growing(m, x):
        return lib.concat([x, m.layers(x)], 1)

    def after_norm(inputs, outputs, kernel):
        conv = nn.Conv2d(inputs, outputs, kernel, padding=kernel // 2, bias=False)
        return nn.BatchNorm2d(inputs), nn.ReLU(), conv

    blocks, width = [nn.Conv2d(3, 2 * growth, 3, padding=1)], 2 * growth
    for stage in range(3):
        if stage:
            blocks += [*after_norm(width, width // 2, 1), nn.AvgPool2d(2)]
            width //= 2
        for _ in range(6):
            layers = *after_norm(width, 4 * growth, 1), *after_norm(4 * growth, growth, 3)
            blocks.append(lib.module(growing, layers=lib.chain(*layers)))
            width += growth
    return lib.chain(*blocks, nn.BatchNorm2d(width), nn.ReLU(), lib.classifier(width, 10))


def digits(lib):
    nn = lib.nn
    stages = [
        lib.chain(nn.Conv2d(*widths, 3, padding=1), nn.ReLU(), nn.MaxPool2d(2))
        for widths in ((1, 32), (32, 64))
    ]
    return lib.chain(*stages, nn.Flatten(), nn.Linear(64 * 7 * 7, 10))


def ghostnet(lib):
    def doubled(m, x):
        y = m.primary(x)
        return lib.concat([y, m.cheap(y)], 1)

    def ghost(inputs, outputs, activation):
        half = outputs // 2
        primary = lib.unit(inputs, half, activation=activation)
        cheap = lib.unit(half, half, 3, 1, half, activation)
        return lib.module(doubled, primary=primary, cheap=cheap)

    blocks, width = [lib.unit(3, 16, 3, 2)], 16
    for wide, out, kernel, stride, excites in [
        (16, 16, 3, 1, False),
        (48, 24, 3, 2, False),
        (72, 24, 3, 1, False),
        (72, 40, 5, 2, True),
        (120, 40, 5, 1, True),
        (240, 80, 3, 2, False),
        (200, 80, 3, 1, False),
        (480, 112, 3, 1, True),
        (672, 160, 5, 2, True),
        (960, 160, 5, 1, False),
    ]:
        body = lib.chain(
            ghost(width, wide, "ReLU"),
            lib.unit(wide, wide, kernel, stride, wide, None) if stride > 1 else None,
            lib.excitation(wide, wide // 4, "ReLU", "Hardsigmoid") if excites else None,
            ghost(wide, out, None),
        )
        shortcut = lib.chain(
            lib.unit(width, width, kernel, stride, width, None), lib.unit(width, out, 1, 1, 1, None)
        )
        blocks.append(lib.residual(body, None if (stride, width) == (1, out) else shortcut))
        width = out
    return lib.chain(*blocks, lib.unit(width, 960), lib.classifier(960, 1000))


def squeezenet(lib):
    nn, F = lib.nn, lib.F

    def fire(m, x):
        y = F.relu(m.squeeze(x))
        return lib.concat([F.relu(m.point(y)), F.relu(m.patch(y))], 1)

    layers, width = [nn.Conv2d(3, 64, 3, 2), nn.ReLU()], 64
    for stage in ((16, 16), (32, 32), (48, 48, 64, 64)):
        layers.append(nn.MaxPool2d(3, 2, ceil_mode=True))
        for narrow in stage:
            point, patch = (nn.Conv2d(narrow, 4 * narrow, k, padding=k // 2) for k in (1, 3))
            squeeze, width = nn.Conv2d(width, narrow, 1), 8 * narrow
            layers.append(lib.module(fire, squeeze=squeeze, point=point, patch=patch))
    head = nn.Conv2d(width, 1000, 1), nn.ReLU(), nn.AdaptiveAvgPool2d(1), nn.Flatten()
    return lib.chain(*layers, *head)


def poolformer(lib, widths=(32, 64, 160, 256), counts=(1, 1, 3, 1)):
    """Average pooling mixes the pixels, between layer norms and perceptrons."""
    nn = lib.nn

    def block(m, x):
        y = m.first(x).swapaxes(1, 3)
        x = x + (m.pool(y) - y).swapaxes(1, 3)
        return x + m.perceptron(x)

    def stage(m, x):
        return m.blocks(m.embed(x).swapaxes(1, 3)).swapaxes(1, 3)

    def new_block(n):
        layers = nn.LayerNorm(n), nn.Linear(n, 4 * n), nn.GELU(), nn.Linear(4 * n, n)
        pool = nn.AvgPool2d(3, 1, 1, count_include_pad=False)
        return lib.module(block, first=nn.LayerNorm(n), pool=pool, perceptron=lib.chain(*layers))

    stages = []
    for inputs, width, count in zip((3, *widths), widths, counts, strict=False):
        embed = nn.Conv2d(inputs, width, *((7, 4, 2) if inputs == 3 else (3, 2, 1)))
        blocks = lib.chain(*[new_block(width) for _ in range(count)])
        stages.append(lib.module(stage, embed=embed, blocks=blocks))
    return lib.chain(*stages, lib.classifier(widths[-1], 1000))
