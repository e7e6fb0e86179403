from cfund._checks import Array

def sgd_step(
    weights: Array,
    gradient: Array,
    b: Array | None,
    lr: float,
    weight_decay: float,
    momentum: float,
    dampening: float,
    nesterov: bool,
) -> Array | None: ...
def adam_step(
    weights: Array,
    gradient: Array,
    m: Array,
    v: Array,
    largest_v: Array | None,
    lr: float,
    weight_decay: float,
    decoupled_decay: float,
    beta1: float,
    beta2: float,
    eps: float,
    step: int,
) -> Array | None: ...
def sum_of_squares(x: Array) -> float: ...
def cross_entropy(
    logits: Array, labels: Array, weights: Array | None, scale: float
) -> tuple[Array, Array]: ...
def pairwise_loss(
    logistic: bool,
    outputs: Array,
    targets: Array,
    weights: Array | None,
    positive_weights: Array | None,
    scale: float,
    each: bool,
) -> tuple[float | Array, Array]: ...
