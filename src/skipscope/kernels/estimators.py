"""Learning with the kernel of a network that is never trained, as scikit-learn estimators."""

from collections.abc import Iterator
from contextlib import contextmanager
from math import inf, prod
from numbers import Real
from typing import Any, Self

import numpy as np
import scipy.linalg
import scipy.optimize
import scipy.special
import torch
from sklearn.base import BaseEstimator, ClassifierMixin, MultiOutputMixin, RegressorMixin
from sklearn.utils import validation
from sklearn.utils.multiclass import check_classification_targets
from sklearn.utils.validation import check_is_fitted
from torch import Tensor, nn

from skipscope._utils.devices import CPU, resolve_device
from skipscope._utils.global_state import on_cpu
from skipscope._utils.progress import Progress, silent
from skipscope.capture import Batch, preserved, record
from skipscope.errors import InputError, MissingPackageError, ModelError, UnsupportedError
from skipscope.kernels.inputs import float64_device
from skipscope.kernels.matrix import kernel
from skipscope.kernels.ridge import RIDGES, Array, LeftOut, Solution, leave_one_out, solve
from skipscope.kernels.tile_plan import MEMORY, TilePlan

_ENTRIES = 1 << 25
"""The kernel between training and test inputs is held this many entries at a time."""


@on_cpu()
def default_network(features: int) -> nn.Module:
    """A ReLU stack. The kernel reads only these variances, so the layers are narrow and not random."""
    depth, weight_var, bias_var = 3, 2.0, 0.1
    layers: list[nn.Module] = [nn.Flatten()]
    for fan_in in [features] + [8] * depth:
        layer = nn.utils.skip_init(nn.Linear, fan_in, 8, dtype=torch.float64)
        signs = torch.tensor([1.0, -1.0] * 4, dtype=torch.float64)
        layer.weight.data[:] = signs[:, None] * (weight_var / fan_in) ** 0.5
        layer.bias.data[:] = signs * bias_var**0.5
        layers += [layer, nn.ReLU()]
    return nn.Sequential(*layers[:-1])


class _KernelRidge(BaseEstimator):
    def __init__(
        self,
        model: nn.Module | None = None,
        *,
        kind: str = "nngp",
        parameterization: str = "standard",
        ridge: float | None = None,
        input_shape: tuple[int, ...] | None = None,
        device: str | None = None,
        memory: int = MEMORY,
    ):
        self.model, self.kind, self.parameterization = model, kind, parameterization
        self.ridge, self.input_shape, self.device, self.memory = ridge, input_shape, device, memory

    def _validated(self, X: Any, y: Any, **options: Any) -> tuple[Any, Any]:
        if self.ridge is not None and not (isinstance(self.ridge, Real) and 0 <= self.ridge < inf):
            raise InputError(
                f"The ridge is {self.ridge!r}. Pass a number from 0 up, or None to have it chosen."
            )
        if not hasattr(validation, "validate_data"):
            raise MissingPackageError(
                "The kernel estimators need scikit-learn 1.6 or later. "
                "Run: pip install --upgrade scikit-learn (the kernels extra)."
            )
        with _as_input_error():
            return validation.validate_data(self, _numpy(X), _numpy(y), allow_nd=True, **options)

    def _fit(self, X: Any, targets: Array, counted: Any, progress: Progress) -> tuple[Solution, LeftOut]:
        self._offset, self._std = 0.0, 1.0
        self._model = default_network(prod(X.shape[1:])) if self.model is None else self.model
        if self.model is None:
            self._offset = X.mean(0, dtype=np.float64)
            self._std = float(np.sqrt(np.mean(np.square(X - self._offset)))) or 1.0
        self.X_fit_, self._dtype = X.copy(), "float64"
        if self._reads_ids(X):
            self._dtype = "int64"
        matrix = kernel(self._model, self._inputs(X), progress=progress, **self._options).cpu().numpy()
        self._size = float((matrix.diagonal() / len(matrix)).sum())
        if not self._size > 0:
            raise UnsupportedError("The model's output is zero for all inputs. Give its last layer weights.")
        matrix /= self._size
        self._centre = targets.mean(0)
        candidates = RIDGES if self.ridge is None else np.array([float(self.ridge)])
        left_out = leave_one_out(matrix, targets - self._centre, candidates, counted)
        solution = solve(matrix, targets - self._centre, left_out.ridge)
        self.ridge_, self.jitter_, self._weights = left_out.ridge, solution.jitter, solution.weights
        return solution, left_out

    @property
    def _options(self) -> dict[str, Any]:
        return {"kind": self.kind, "parameterization": self.parameterization, "memory": self.memory}

    def _inputs(self, X: Any) -> Tensor:
        if self.input_shape is not None and prod(self.input_shape) != prod(X.shape[1:]):
            raise InputError(
                f"Each input has {prod(X.shape[1:])} numbers, which do not make the shape "
                f"{self.input_shape}. Correct input_shape."
            )
        if self.model is None:
            X = (X - self._offset) / self._std
        device = float64_device(resolve_device(self.device or CPU))
        inputs = torch.tensor(np.ascontiguousarray(X, self._dtype), device=device)
        return inputs.view(-1, *self.input_shape or X.shape[1:])

    def _reads_ids(self, X: Any) -> bool:
        """Whether whole numbers are token ids, which the model will not take as floats."""
        if self.model is None or X.dtype.kind not in "iu":
            return False
        try:
            with preserved(self.model):
                record(self.model, Batch.of(self._inputs(X[[0, -1]])), varied=False)
        except ModelError:
            return True
        return False

    def _parts(self, X: Any) -> Iterator[tuple[Tensor, Array]]:
        """Test inputs, some at a time, and their kernel with the training inputs."""
        check_is_fitted(self)
        with _as_input_error():
            X = validation.validate_data(self, _numpy(X), allow_nd=True, reset=False)
        if X.shape[1:] != self.X_fit_.shape[1:]:
            raise InputError(
                f"Each input has shape {X.shape[1:]}, but those of fit had {self.X_fit_.shape[1:]}. "
                "Reshape them."
            )
        known, size = self._inputs(self.X_fit_), max(1, _ENTRIES // len(self.X_fit_))
        for start in range(0, len(X), size):
            part = self._inputs(X[start : start + size])
            yield part, kernel(self._model, known, part, **self._options).cpu().numpy() / self._size

    def _scores(self, cross_kernel: Array) -> Array:
        return cross_kernel.T @ self._weights + self._centre


class KernelClassifier(ClassifierMixin, _KernelRidge):
    """Classifies with the infinite-width kernel of a network, by ridge regression on one-hot targets.

    Parameters
    ----------
    model : nn.Module, optional
        Its inputs are passed as they are. By default three ReLU layers, on inputs that are centred and
        divided by one common standard deviation.
    kind, parameterization, memory
        As for `skipscope.kernel`.
    ridge : float, optional
        A fraction of the kernel's mean diagonal. By default the one with the least leave-one-out error.
    input_shape : tuple, optional
        The shape of one input, for rows that are flattened images.
    device : str, optional
        Where the kernel is computed.

    Attributes
    ----------
    ridge_, jitter_ : float
        The ridge, and what more was added where duplicate inputs left the system singular.
    loo_score_ : float
        The leave-one-out accuracy.
    """

    def fit(self, X: Any, y: Any, *, progress: Progress = silent) -> Self:
        X, y = self._validated(X, y)
        with _as_input_error():
            check_classification_targets(y)
        classes, labels = np.unique(y, return_inverse=True)
        if len(classes) < 2:
            raise InputError("The labels hold only one class. Pass examples of two or more.")
        targets = (labels[:, None] == np.arange(len(classes))).astype(np.float64)
        # A class with one example cannot be predicted from the others, so it is ignored for the ridge.
        _, left_out = self._fit(X, targets, np.bincount(labels)[labels] > 1, progress)
        scores, truth = left_out.predictions + self._centre, (left_out.targets + self._centre).argmax(1)
        self.classes_, self.loo_score_ = classes, float(np.mean(scores.argmax(1) == truth))
        self._inverse_temperature = _inverse_temperature(scores, truth)
        return self

    def decision_function(self, X: Any) -> Array:
        """A score for each class, or with two classes the second's score minus the first's."""
        scores = self._all_scores(X)
        return scores[:, 1] - scores[:, 0] if len(self.classes_) == 2 else scores

    def predict(self, X: Any) -> Any:
        best = self._all_scores(X).argmax(1)
        return self.classes_[best]

    def predict_proba(self, X: Any) -> Array:
        """A softmax of the scores, at the temperature that suits the leave-one-out predictions."""
        return scipy.special.softmax(self._all_scores(X) * self._inverse_temperature, axis=1)

    def _all_scores(self, X: Any) -> Array:
        return np.concatenate([self._scores(cross_kernel) for _, cross_kernel in self._parts(X)])


class KernelRegressor(MultiOutputMixin, RegressorMixin, _KernelRidge):
    """Gaussian process regression with the infinite-width kernel of a network.

    The parameters, `ridge_` and `jitter_` are those of `KernelClassifier`. `loo_score_` is the
    leave-one-out R², and `noise_` the estimated standard deviation of the targets' noise.
    """

    def fit(self, X: Any, y: Any, *, progress: Progress = silent) -> Self:
        X, y = self._validated(X, y, multi_output=True, y_numeric=True)
        with _as_input_error():
            targets = np.asarray(y, np.float64).reshape(len(y), -1)
        solution, left_out = self._fit(X, targets, np.ones(len(y), bool), progress)
        self._factor, self._shape = solution.factor, y.shape[1:]
        errors = np.square(left_out.predictions - left_out.targets)
        self._amplitude = (errors / left_out.variances[:, None]).mean(0)
        self.noise_ = np.sqrt(self._amplitude * (self.ridge_ + self.jitter_)).reshape(self._shape)[()]
        total = np.square(left_out.targets).sum()
        self.loo_score_ = float(1 - errors.sum() / total) if total else 1.0
        return self

    def predict(self, X: Any, return_std: bool = False) -> Array | tuple[Array, Array]:
        """The mean, and on request the standard deviation, of a new observation: noise included."""
        means, stds = [], []
        for part, cross_kernel in self._parts(X):
            means.append(self._scores(cross_kernel))
            if return_std:
                stds.append(np.sqrt(self._variance(part, cross_kernel)[:, None] * self._amplitude))
        mean = np.concatenate(means).reshape(-1, *self._shape)
        return (mean, np.concatenate(stds).reshape(mean.shape)) if return_std else mean

    def _variance(self, part: Tensor, cross_kernel: Array) -> Array:
        reference = TilePlan(self._model, self._inputs(self.X_fit_), **self._options).reference
        prior = TilePlan(self._model, part, reference=reference, **self._options).diagonal().cpu().numpy()
        explained = scipy.linalg.solve_triangular(self._factor, cross_kernel, lower=True, check_finite=False)
        return (prior / self._size - np.square(explained).sum(0)).clip(0) + self.ridge_ + self.jitter_


def _inverse_temperature(scores: Array, truth: Any) -> float:
    """Temperature scaling. Labels are smoothed by one pseudo-example, so that the result stays finite."""
    count, classes = scores.shape
    targets = (count * (truth[:, None] == np.arange(classes)) + 1 / classes) / (count + 1)

    def loss(inverse_temperature: float) -> float:
        return -(targets * scipy.special.log_softmax(inverse_temperature * scores, axis=1)).sum()

    return float(scipy.optimize.minimize_scalar(loss, bounds=(1, 100), method="bounded").x)


def _numpy(values: Any) -> Any:
    if not isinstance(values, Tensor):
        return values
    return (values.double() if values.is_floating_point() else values).detach().cpu().numpy()


@contextmanager
def _as_input_error() -> Iterator[None]:
    try:
        yield
    except ValueError as error:
        raise InputError(str(error)) from error
