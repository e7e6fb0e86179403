"""Models that no kernel, rule or cost was tuned on. One that tuning looks at moves out of here."""

import itertools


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


def raw_audio(lib, widths=(64, 64, 128, 256)):
    """One long strided filter, and then pairs of short ones between pools, as in M11."""
    nn = lib.nn
    layers = [nn.Conv1d(1, widths[0], 80, 4), nn.BatchNorm1d(widths[0]), nn.ReLU()]
    for inputs, width in itertools.pairwise(widths):
        layers += [nn.MaxPool1d(4), *[lib.unit(n, width, 3, rank=1) for n in (inputs, width)]]
    return lib.chain(*layers, lib.classifier(widths[-1], 35, 1))


def ecg_classifier(lib, widths=(32, 48, 64, 96)):
    """Residual blocks with long kernels, and a GRU in both directions."""
    nn = lib.nn

    def block(inputs, outputs):
        body = lib.unit(inputs, outputs, 7, 2, rank=1), lib.unit(outputs, outputs, 7, 1, 1, None, 1)
        shortcut = lib.chain(nn.AvgPool1d(2, ceil_mode=True), nn.Conv1d(inputs, outputs, 1))
        return lib.residual(lib.chain(*body), shortcut, "ELU")

    def ecg_classifier(m, x):
        return m.out(m.context(m.body(x).swapaxes(1, 2))[0].mean(1))

    blocks = [block(*pair) for pair in itertools.pairwise(widths)]
    return lib.module(
        ecg_classifier,
        body=lib.chain(lib.unit(12, widths[0], 15, 2, rank=1), *blocks),
        context=nn.GRU(widths[-1], 64, batch_first=True, bidirectional=True),
        out=nn.Linear(128, 9),
    )


def nowcaster(lib, width=32):
    """A GRU of convolutions, written by hand, which takes frames and gives the next."""
    nn, F = lib.nn, lib.F

    def nowcaster(m, x):
        state = lib.zeros(x, (len(x), width, x.shape[3] // 2, x.shape[4] // 2))
        for t in range(x.shape[1]):
            frame = F.relu(m.encode(x[:, t]))
            gates = F.sigmoid(m.gates(lib.concat([frame, state], 1)))
            fresh = F.tanh(m.fresh(lib.concat([frame, gates[:, :width] * state], 1)))
            state = state + gates[:, width:] * (fresh - state)
        return m.decode(state)

    return lib.module(
        nowcaster,
        encode=nn.Conv2d(1, 16, 3, 2, 1),
        gates=nn.Conv2d(16 + width, 2 * width, 3, padding=1),
        fresh=nn.Conv2d(16 + width, width, 3, padding=1),
        decode=nn.ConvTranspose2d(width, 1, 4, 2, 1),
    )
