"""The winsorized measure itself. Training needs only its weights."""

from torch import Tensor

from uhm import horizon_weights


def horizon_measure(k: Tensor, lam: Tensor, gamma: float, k_max: Tensor) -> tuple:
    """The winsorized ξ(k), ν(k) and p_H(k)."""
    chance = (lam * gamma) ** (k - 1) * (k <= k_max) * (1 - lam * gamma * (k < k_max))
    w_xi, w_nu = horizon_weights(k, lam, gamma, k_max)
    return w_xi * chance, w_nu * chance, chance
