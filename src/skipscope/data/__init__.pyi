# The public names, each of which is loaded on first use.

from .preparing import fit_preprocessing as fit_preprocessing
from .preparing import prepare as prepare
from .readers import load_data as load_data
from .sampling import Sample as Sample
from .sampling import sample_batch as sample_batch
from .sets import Data as Data
from .splits import ImageFiles as ImageFiles
from .splits import Tensors as Tensors
