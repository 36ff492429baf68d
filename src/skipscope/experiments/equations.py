"""The formulas of Furusho and Ikeda (2019), as printed. Angles are in radians."""

import numpy as np

FAMILIES = ("plain", "residual", "residual-bn")


def table_1(family: str, angle: np.ndarray, layer: int = 0) -> np.ndarray:
    """The angle after a layer, in which the ReLU's fraction shrinks angles and the rest keeps them."""
    fraction = {"plain": 1, "residual": 1 / 2, "residual-bn": 1 / (layer + 3)}[family]
    psi = (np.sin(angle) + (np.pi - angle) * np.cos(angle)) / np.pi
    return np.arccos((fraction * psi + (1 - fraction) * np.cos(angle)).clip(-1, 1))


def table_2(family: str, angle: float, depth: np.ndarray) -> np.ndarray:
    """The MLP's rate, and the ResNets' lower bounds. The paper leaves `a` open: it is the first layer's."""
    a = table_1("plain", np.array(angle)) / angle
    kept = {"plain": a**depth, "residual": ((1 + a) / 2) ** depth, "residual-bn": 2 / (depth + 2)}
    return angle * kept[family]


def equation_7(theta: np.ndarray, angle: float) -> np.ndarray:
    return np.cos(theta) * np.cos(theta - angle)


def angles_from_gram(gram: np.ndarray) -> np.ndarray:
    """Definition 1, for each pair of distinct inputs."""
    lengths = np.sqrt(gram.diagonal())
    cosines = gram / np.outer(lengths, lengths)
    return np.arccos(cosines[np.triu_indices(len(gram), 1)].clip(-1, 1))
