"""Rules that run only when they are turned on by name, and only on a stored run."""

from stepscope.rules.base import Rule
from stepscope.rules.optional.all_zero import AllZero
from stepscope.rules.optional.class_imbalance import ClassImbalance
from stepscope.rules.optional.confusion import Confusion
from stepscope.rules.optional.feature_overweight import FeatureOverweight
from stepscope.rules.optional.input_mean import InputMean
from stepscope.rules.optional.similar_across_runs import SimilarAcrossRuns
from stepscope.rules.optional.tensor_variance import TensorVariance
from stepscope.rules.optional.token_share import TokenShare
from stepscope.rules.optional.tree_depth import TreeDepth
from stepscope.rules.optional.unchanged_tensor import UnchangedTensor

OPTIONAL_RULES: tuple[type[Rule], ...] = (
    AllZero,
    ClassImbalance,
    Confusion,
    FeatureOverweight,
    InputMean,
    SimilarAcrossRuns,
    TensorVariance,
    TokenShare,
    TreeDepth,
    UnchangedTensor,
)
