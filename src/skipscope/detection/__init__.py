"""Training, scoring and running detectors on data in COCO's format."""

from skipscope.data.coco.annotations import Coco, read_coco
from skipscope.detection.inference import evaluate, predict
from skipscope.detection.metrics import Scores
from skipscope.detection.trainer import train

__all__ = ["Coco", "Scores", "evaluate", "predict", "read_coco", "train"]
