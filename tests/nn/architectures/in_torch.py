"""The models and losses of `in_cfund`, as they are commonly written for PyTorch."""

import torch
from torch import nn
from torch.nn import functional as F
from torch.nn.utils import weight_norm
from torch.nn.utils.rnn import pack_padded_sequence, pad_packed_sequence

EPS = 1e-8


# ---- U-Net ----


def double_conv(inputs, outputs):
    return nn.Sequential(
        nn.Conv2d(inputs, outputs, 3, padding=1, bias=False),
        nn.BatchNorm2d(outputs),
        nn.ReLU(inplace=True),
        nn.Conv2d(outputs, outputs, 3, padding=1, bias=False),
        nn.BatchNorm2d(outputs),
        nn.ReLU(inplace=True),
    )


class Up(nn.Module):
    def __init__(self, inputs, outputs):
        super().__init__()
        self.up = nn.Upsample(scale_factor=2, mode="bilinear", align_corners=True)
        self.conv = double_conv(inputs, outputs)

    def forward(self, x, skip):
        x = self.up(x)
        dy, dx = skip.shape[2] - x.shape[2], skip.shape[3] - x.shape[3]
        x = F.pad(x, [dx // 2, dx - dx // 2, dy // 2, dy - dy // 2])
        return self.conv(torch.cat([skip, x], dim=1))


class UNet(nn.Module):
    def __init__(self, width, classes):
        super().__init__()
        self.first = double_conv(1, width)
        self.downs = nn.ModuleList(
            nn.Sequential(nn.MaxPool2d(2), double_conv(n * width, 2 * n * width)) for n in (1, 2)
        )
        self.ups = nn.ModuleList(Up(3 * n * width, n * width) for n in (2, 1))
        self.last = nn.Conv2d(width, classes, 1)

    def forward(self, x):
        x, skips = self.first(x), []
        for down in self.downs:
            skips.append(x)
            x = down(x)
        for up in self.ups:
            x = up(x, skips.pop())
        return self.last(x)


def dice_loss(logits, labels):
    chances = F.softmax(logits, dim=1)
    truth = F.one_hot(labels, logits.shape[1]).permute(0, 3, 1, 2).to(logits.dtype)
    overlap = (chances * truth).sum(dim=(2, 3))
    dice = (2 * overlap + 1) / (chances.sum(dim=(2, 3)) + truth.sum(dim=(2, 3)) + 1)
    return 1 - dice.mean() + F.cross_entropy(logits, labels)


# ---- CRNN ----


class CRNN(nn.Module):
    def __init__(self, height, width, classes):
        super().__init__()
        self.cnn = nn.Sequential(
            nn.Conv2d(1, width, 3, padding=1),
            nn.ReLU(),
            nn.MaxPool2d(2, 2),
            nn.Conv2d(width, 2 * width, 3, padding=1, bias=False),
            nn.BatchNorm2d(2 * width),
            nn.ReLU(),
            nn.MaxPool2d((2, 2), (2, 1), (0, 1)),
        )
        self.rnn = nn.LSTM(2 * width * (height // 4), 2 * width, num_layers=2, bidirectional=True)
        self.out = nn.Linear(4 * width, classes)

    def forward(self, x):
        x = self.cnn(x)
        batch, channels, height, steps = x.shape
        x, _ = self.rnn(x.reshape(batch, channels * height, steps).permute(2, 0, 1))
        return F.log_softmax(self.out(x), dim=2).transpose(0, 1)


def ctc_loss(log_chances, target):
    labels, label_lengths = target
    batch, steps, _ = log_chances.shape
    return F.ctc_loss(
        log_chances.transpose(0, 1), labels, torch.full((batch,), steps), label_lengths
    )


# ---- TCN ----


class Chomp(nn.Module):
    def __init__(self, size):
        super().__init__()
        self.size = size

    def forward(self, x):
        return x[:, :, : -self.size].contiguous()


class TemporalBlock(nn.Module):
    def __init__(self, inputs, outputs, kernel, dilation):
        super().__init__()
        padding = (kernel - 1) * dilation
        options = {"padding": padding, "dilation": dilation}
        self.conv1 = weight_norm(nn.Conv1d(inputs, outputs, kernel, **options))
        self.conv2 = weight_norm(nn.Conv1d(outputs, outputs, kernel, **options))
        self.net = nn.Sequential(
            self.conv1, Chomp(padding), nn.ReLU(), self.conv2, Chomp(padding), nn.ReLU()
        )
        self.downsample = nn.Conv1d(inputs, outputs, 1) if inputs != outputs else None

    def forward(self, x):
        residual = x if self.downsample is None else self.downsample(x)
        return F.relu(self.net(x) + residual)


class TCN(nn.Module):
    def __init__(self, inputs, width, levels):
        super().__init__()
        blocks = [TemporalBlock(width if i else inputs, width, 3, 2**i) for i in range(levels)]
        self.network = nn.Sequential(*blocks)
        self.linear = nn.Linear(width, 1)

    def forward(self, x):
        return self.linear(self.network(x).transpose(1, 2))


mse_loss = F.mse_loss


# ---- Conv-TasNet ----


class TasNorm(nn.Module):
    """Over channels and time (global layer norm), or if causal over channels alone."""

    def __init__(self, channels, causal):
        super().__init__()
        self.axes = (1,) if causal else (1, 2)
        self.gamma = nn.Parameter(torch.ones(1, channels, 1))
        self.beta = nn.Parameter(torch.zeros(1, channels, 1))

    def forward(self, x):
        mean = x.mean(dim=self.axes, keepdim=True)
        variance = ((x - mean) ** 2).mean(dim=self.axes, keepdim=True)
        return self.gamma * (x - mean) / (variance + EPS) ** 0.5 + self.beta


class TasBlock(nn.Module):
    def __init__(self, width, dilation, causal):
        super().__init__()
        hidden, padding = 2 * width, 2 * dilation if causal else dilation
        self.net = nn.Sequential(
            nn.Conv1d(width, hidden, 1),
            nn.PReLU(),
            TasNorm(hidden, causal),
            nn.Conv1d(hidden, hidden, 3, padding=padding, dilation=dilation, groups=hidden),
            Chomp(padding) if causal else nn.Identity(),
            nn.PReLU(),
            TasNorm(hidden, causal),
        )
        self.residual = nn.Conv1d(hidden, width, 1)
        self.skip = nn.Conv1d(hidden, width, 1)

    def forward(self, x):
        h = self.net(x)
        return x + self.residual(h), self.skip(h)


class ConvTasNet(nn.Module):
    def __init__(self, filters, width, levels, window, causal=False):
        super().__init__()
        self.filters, self.sources = filters, 2
        self.encoder = nn.Conv1d(1, filters, window, stride=window // 2, bias=False)
        self.bottleneck = nn.Sequential(TasNorm(filters, causal), nn.Conv1d(filters, width, 1))
        self.blocks = nn.ModuleList(TasBlock(width, 2**i, causal) for i in range(levels))
        self.masks = nn.Sequential(nn.PReLU(), nn.Conv1d(width, self.sources * filters, 1))
        self.decoder = nn.ConvTranspose1d(filters, 1, window, stride=window // 2, bias=False)
        self.chomp = Chomp(window // 2) if causal else nn.Identity()

    def forward(self, mixture):
        batch = mixture.shape[0]
        encoded = F.relu(self.encoder(mixture[:, None]))
        x, skips = self.bottleneck(encoded), 0.0
        for block in self.blocks:
            x, skip = block(x)
            skips = skips + skip
        masks = F.sigmoid(self.masks(skips)).reshape(batch, self.sources, self.filters, -1)
        masked = masks * encoded[:, None]
        sources = [self.decoder(masked[:, i]) for i in range(self.sources)]
        return self.chomp(torch.cat(sources, dim=1))


def si_snr(estimate, source):
    estimate = estimate - estimate.mean(dim=-1, keepdim=True)
    source = source - source.mean(dim=-1, keepdim=True)
    energy = torch.sum(source**2, dim=-1, keepdim=True) + EPS
    signal = torch.sum(estimate * source, dim=-1, keepdim=True) * source / energy
    ratio = torch.sum(signal**2, dim=-1) / (torch.sum((estimate - signal) ** 2, dim=-1) + EPS)
    return 10 * torch.log10(ratio + EPS)


def si_snr_loss(estimates, sources):
    """For whichever order of the two sources fits better."""
    orders = [si_snr(estimates[:, order], sources).mean(dim=1) for order in ([0, 1], [1, 0])]
    return -torch.stack(orders).amax(dim=0).mean()


# ---- A GRU with attention pooling ----


class AttentionGRU(nn.Module):
    def __init__(self, inputs, hidden, classes):
        super().__init__()
        self.gru = nn.GRU(inputs, hidden, batch_first=True, bidirectional=True)
        self.score = nn.Sequential(
            nn.Linear(2 * hidden, hidden), nn.Tanh(), nn.Linear(hidden, 1, bias=False)
        )
        self.out = nn.Linear(2 * hidden, classes)

    def forward(self, x, lengths):
        packed = pack_padded_sequence(x, lengths, batch_first=True, enforce_sorted=False)
        h, _ = pad_packed_sequence(self.gru(packed)[0], batch_first=True, total_length=x.shape[1])
        is_padding = torch.arange(x.shape[1])[None] >= lengths[:, None]
        scores = self.score(h).squeeze(-1).masked_fill(is_padding, -torch.inf)
        weights = F.softmax(scores, dim=1)
        return self.out(torch.bmm(weights.unsqueeze(1), h).squeeze(1))


MaskedAttentionGRU = AttentionGRU
cross_entropy = F.cross_entropy


# ---- VAE ----


class VAE(nn.Module):
    def __init__(self, inputs, hidden, latent):
        super().__init__()
        self.encode = nn.Sequential(
            nn.Linear(inputs, hidden), nn.ReLU(), nn.Linear(hidden, 2 * latent)
        )
        self.decode = nn.Sequential(nn.Linear(latent, hidden), nn.ReLU(), nn.Linear(hidden, inputs))

    def forward(self, x):
        mean, log_var = self.encode(x).chunk(2, -1)
        z = mean + torch.exp(log_var / 2) * torch.randn_like(mean) if self.training else mean
        return self.decode(z), mean, log_var


def elbo(output, target):
    y, mean, log_var = output
    return F.mse_loss(y, target) - torch.mean(1 + log_var - mean**2 - torch.exp(log_var)) / 2


# ---- Layer-norm LSTM ----


class LayerNormLSTMCell(nn.Module):
    def __init__(self, inputs, hidden):
        super().__init__()
        self.weight_ih = nn.Parameter(torch.randn(4 * hidden, inputs))
        self.weight_hh = nn.Parameter(torch.randn(4 * hidden, hidden))
        self.norm_i, self.norm_h = nn.LayerNorm(4 * hidden), nn.LayerNorm(4 * hidden)
        self.norm_c = nn.LayerNorm(hidden)

    def forward(self, x, state):
        h, c = state
        gates = self.norm_i(x @ self.weight_ih.T) + self.norm_h(h @ self.weight_hh.T)
        i, f, g, o = gates.chunk(4, dim=1)
        c = self.norm_c(F.sigmoid(f) * c + F.sigmoid(i) * torch.tanh(g))
        return F.sigmoid(o) * torch.tanh(c), c


class LayerNormLSTM(nn.Module):
    def __init__(self, inputs, hidden):
        super().__init__()
        self.hidden = hidden
        self.cell = LayerNormLSTMCell(inputs, hidden)
        self.out = nn.Linear(hidden, 1)

    def forward(self, x):
        h = c = x.new_zeros(x.shape[0], self.hidden)
        outputs = []
        for t in range(x.shape[1]):
            h, c = self.cell(x[:, t], (h, c))
            outputs.append(h)
        return self.out(torch.stack(outputs, dim=1))
