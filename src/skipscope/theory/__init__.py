"""Pushes a covariance through a model's graph."""

from skipscope.theory.criticality import CriticalPoint, DepthScales, critical_point, depth_scales
from skipscope.theory.prediction import predict
from skipscope.theory.registry import rule
from skipscope.theory.signal import Signal

__all__ = ["CriticalPoint", "DepthScales", "Signal", "critical_point", "depth_scales", "predict", "rule"]
