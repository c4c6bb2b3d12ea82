"""The numbered requirements that cases and failures cite. docs/specification.md explains them."""

from collections.abc import Iterable

CORE = "core"
SPECIAL_VALUES = "special-values"
ALIASING = "aliasing"
DYNAMIC_SHAPES = "dynamic-shapes"
TRAINING = "training"
TORCH_TENSORRT = "torch-tensorrt"
TORCH_COMPILE = "torch-compile"
QUANTIZATION = "quantization"

# A requirement's first digit is its profile's place in this list, counting from 1.
PROFILES = (
    CORE,
    SPECIAL_VALUES,
    ALIASING,
    DYNAMIC_SHAPES,
    TRAINING,
    TORCH_TENSORRT,
    TORCH_COMPILE,
    QUANTIZATION,
)

TITLES = {
    "1.1": "Values agree with eager's",
    "1.2": "Shapes and nesting are eager's",
    "1.3": "Dtypes and devices are eager's",
    "1.4": "What eager leaves unchanged stays unchanged",
    "1.5": "A model runs, or is refused cleanly",
    "2.1": "NaN and infinity behave as in eager",
    "2.2": "Extreme magnitudes and ties behave as in eager",
    "3.1": "Results share memory as in eager",
    "3.2": "Writes reach arguments and buffers",
    "3.3": "A call leaves earlier results alone",
    "3.4": "A cache holds what each step wrote",
    "4.1": "Every size in a declared range is right",
    "4.2": "One compilation serves a range",
    "5.1": "Gradients agree with eager's",
    "6.1": "Segments are Torch-TensorRT's",
    "6.2": "Compile options are honoured",
    "6.3": "Autocast gives the promised dtypes and accuracy",
    "7.1": "Graph breaks do not change results",
    "7.2": "Calls follow changes to arguments and weights",
    "7.3": "The backend's name works with torch.compile",
    "8.1": "Quantising rounds and saturates as in eager",
    "8.2": "Scales, zero points and packed values are read as written",
    "8.3": "A quantised model computes with its quantised values",
}


def profile_of(requirement: str) -> str:
    return PROFILES[int(requirement.partition(".")[0]) - 1]


def cited(requirements: Iterable[str]) -> str:
    """Requirements as a message names them: "1.1 (Values agree with eager's)"."""
    return ", ".join(f"{number} ({TITLES[number]})" for number in requirements)
