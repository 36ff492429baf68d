"""Data sets from names, files and folders, and batches fitted to a model."""

from skipscope.data.preparing import fit_preprocessing, prepare
from skipscope.data.readers import load_data
from skipscope.data.sampling import Sample, sample_batch
from skipscope.data.sets import Data
from skipscope.data.splits import ImageFiles, Tensors

__all__ = [
    "Data",
    "ImageFiles",
    "Sample",
    "Tensors",
    "fit_preprocessing",
    "load_data",
    "prepare",
    "sample_batch",
]
