"""The closed lists of findings' codes and causes. The manual's tables are made from them."""

from enum import StrEnum, auto


class FindingCode(StrEnum):
    """Every finding has one of these codes, or that of an error that a reader raised."""

    UNKNOWN_FAMILY = auto()
    """Warns that general rules chose the layers to quantize."""
    NEEDS_OTHER_LOADER = auto()
    """Notes that transformers or diffusers does not load this layout."""
    VLLM_REFUSES = auto()
    """Warns that vLLM will not load the result."""
    SGLANG_MISREADS = auto()
    """Warns that SGLang would run wrong weights, with no error."""
    TRANSFORMERS_REFUSES = auto()
    """Warns that the tensors are sound, but that transformers will not load or run them."""
    TRANSFORMERS_MISREADS = auto()
    """Warns that transformers would take codes for weights, make up scales, drop them, or apply
    a leftover adapter, with no error."""
    QUANTIZED_HEAD = auto()
    """Warns that runtimes load no scale for a head in this layout."""
    FUSED_WITH_ONE_SCALE = auto()
    """Notes a fused projection with one scale, which SGLang has misread."""
    TENSOR_PARALLEL_LIMIT = auto()
    """Notes the tensor-parallel sizes that would split a block of scales."""
    KV_SCALES_DROPPED = auto()
    """Notes that the source's KV-cache scales are not carried over."""
    LAUNCH_COMMAND = auto()
    """Notes the command with which SGLang serves an AMX result."""
    MODULE_NOT_PACKED = auto()
    """Notes that only a part of a module qualifies for AMX, so that none of it is packed."""
    CAST_TO_BFLOAT16 = auto()
    """Notes the tensors that lose digits as they are cast for AMX."""
    CAST_TO_FLOAT16 = auto()
    """Notes the same for a float16 model."""
    INFERRED_VALUE = auto()
    """Says which setting a GGUF does not store, and what was taken for it."""
    UNUSED_METADATA = auto()
    """Names a GGUF's settings that have no place in the config."""
    TENSORS_SET_ASIDE = auto()
    """Names a GGUF's tensors that are no part of the model."""
    TOWER_LEFT_OUT = auto()
    """Notes that an `mmproj` file beside a GGUF was not read."""
    MISSING_TOKENIZER = auto()
    """Warns that no tokenizer could be rebuilt from a GGUF."""
    CALIBRATED = auto()
    """Notes how many tokens the static scales were measured on."""
    NOT_CALIBRATED = auto()
    """Warns that no token reached some layers, which took their peers' largest scale."""
    WRAPPED_NAMES = auto()
    """Fails names with a wrapper or a prefix that no loader takes off, such as `_orig_mod.`."""
    MISSING_TENSOR = auto()
    """Fails a tensor that the reference or the class has, and the checkpoint lacks. One that
    the model runs without, such as a draft layer's, only warns, or is noted."""
    EXTRA_TENSOR = auto()
    """Likewise fails a tensor that the reference lacks."""
    UNUSED_TENSORS = auto()
    """Warns of a layer's tensor that the class has no place for. Others are noted."""
    WRONG_SHAPE = auto()
    """Fails a tensor whose shape is not the reference's, or not the one that the class needs."""
    CONFIG_MISMATCH = auto()
    """Fails a config that calls a layer quantized that is not, or the reverse, or that counts
    other layers or experts than are stored. Warns if its image token is not the tokenizer's."""
    UNUSABLE_SCALE = auto()
    """Fails an input scale or KV scale that is not positive and finite. An expert's may be 0."""
    UNLOADABLE = auto()
    """Fails a class that cannot be built, a quantized embedding or Conv1D layer, whose scales
    loaders drop, and input groups that a layer does not fill."""
    UNEQUAL_SCALES = auto()
    """Notes that fused FP8 layers have unequal scales, so that runtimes round them again."""
    HEAD_NOT_TIED = auto()
    """Warns that a head which the config calls tied differs. transformers keeps it; vLLM drops
    it."""
    PADDING_DIFFERS = auto()
    """Notes that the vocabularies differ in rows that no token reaches, which are not compared."""
    LANGUAGE_MODEL_ONLY = auto()
    """Warns that the candidate is only the reference's language model. Of a GGUF, it is noted."""
    SQNR_DB = auto()
    """Says that a tensor is past the gate `min_sqnr_db`."""
    ROW_SQNR_DB = auto()
    """Says that a tensor is past the gate `min_row_sqnr_db`."""
    GAIN_ERROR = auto()
    """Says that a tensor is past the gate `max_gain_error`."""
    WEIGHTS_MOVED = auto()
    """Stands for the gates of weights that were moved on purpose."""
    NOT_EQUAL = auto()
    """Fails a tensor that was only copied, cast or packed, and differs from its source."""
    NON_FINITE = auto()
    """Fails a weight, code or scale that is NaN or Inf. Masks and lone bounds may be infinite."""
    PRECISION_LOST = auto()
    """Warns that a routing bias, or a tensor that the class holds in float32, was narrowed."""
    ZEROED_HEAD = auto()
    """Warns, where there is no reference, that the head holds only zeros."""
    DAMAGED_IN_STORAGE = auto()
    """Fails a stored tensor whose hash differs from that of the bytes that were sent."""
    UNREADABLE_OUTPUT = auto()
    """Fails stored files that cannot be read as a checkpoint."""
    MANIFEST_MISMATCH = auto()
    """Fails weights, a config or a tokenizer that changed after their manifest was written."""
    UNSHARED_GLOBAL_SCALE = auto()
    """Fails NVFP4 layers that runtimes fuse, and that differ in their global scale."""
    WRONG_SWIZZLED_SCALES = auto()
    """Fails a swizzled copy that differs from the weight's scales."""
    CODE_OUT_OF_RANGE = auto()
    """Fails a code above 240 in a checkpoint whose config says that it is for Gaudi 2."""
    MISSING_CONFIG = auto()
    """Says that the config is gone, or that a GGUF does not give one."""
    INVALID_CONFIG = auto()
    """Fails a config that does not load. Warns of a lost `model_type`, a wrapper's class name,
    a dtype such as float8, and sampling at temperature 0."""
    CONFIG_DIFFERS = auto()
    """Warns that a setting which the model's code reads has changed. Others are noted."""
    GENERATION_CONFIG_DIFFERS = auto()
    """Warns that the model would sample with other settings."""
    STOP_TOKENS_DIFFER = auto()
    """Warns that the stop tokens have changed, and fails if the model would no longer stop."""
    STOP_TOKENS_DISAGREE = auto()
    """Warns that the token which ends a chat turn, or a text, stops nothing. Base models that
    ship a chat template, such as Qwen's, draw this too."""
    TOKENIZER_DIFFERS = auto()
    """Fails a lost or renumbered token, or text that is encoded or decoded otherwise. Warns if
    that shows only on unusual text, around a text, or where `tokenizer.json` is read directly."""
    TOKENIZER_SETTINGS_DIFFER = auto()
    """Warns that texts come out alike, but that pairs, padding, truncation or roles do not."""
    TOKENIZER_NOT_COMPARED = auto()
    """Says that transformers could not compare the tokenizer with the reference's."""
    TOKENIZER_MISSING = auto()
    """Warns that the tokenizer is gone."""
    TOKENIZER_TRUNCATES = auto()
    """Warns that calibration left the tokenizer's truncation on."""
    IDS_PAST_EMBEDDING = auto()
    """Says that the tokenizer has ids for which the embedding has no row."""
    CHAT_TEMPLATE_MISSING = auto()
    """Fails a checkpoint that has lost its chat template."""
    CHAT_TEMPLATE_BROKEN = auto()
    """Fails a template that does not parse. Warns if it needs tokens that the tokenizer lacks."""
    CHAT_TEMPLATE_DIFFERS = auto()
    """Warns that the chat template has changed."""
    MISSING_SIDE_FILE = auto()
    """Says that a processor, an embedder's module, a further template, tokenizer or set of
    weights, or code that an `auto_map` names or imports, is gone."""
    PROCESSOR_DIFFERS = auto()
    """Warns that the processor's settings have changed."""
    SIDE_FILE_DIFFERS = auto()
    """Warns that another file's settings have changed. An embedder's other pooling fails."""
    KL_MEAN = auto()
    """Says that the model is past the gate `max_kl_mean`."""
    PERPLEXITY_RATIO = auto()
    """Says that the model is past the gate `max_perplexity_ratio`."""
    TOP1_AGREEMENT = auto()
    """Says that the model is past the gate `min_top1_agreement`."""
    COSINE = auto()
    """Says that the model is past the gate `min_cosine`."""
    GATE_NOT_MEASURED = auto()
    """Fails a gate that the request set, and that could not be measured. Warns if the level is
    why."""
    SETTINGS_CHANGE_OUTPUTS = auto()
    """Fails changed settings under which the reference's own weights give a KL over 0.001, or a
    cosine under 0.999999. If the change is meant, make it in the reference too."""
    FLOAT16_OVERFLOW = auto()
    """Fails a float16 model in which an activation exceeds 65504 where the class does not clip
    it. Attention scores are not watched, as fused attention keeps them in float32."""
    DOES_NOT_RUN = auto()
    """Fails a model or a tokenizer that does not work where the reference's does."""
    GENERATION_SKIPPED = auto()
    """Notes that the model was not run. Warns if the stock class failed on the reference."""
    TOWER_NOT_RUN = auto()
    """Notes that a tower was not run. Warns if it was tried, and failed."""
    NO_SAMPLES = auto()
    """Notes that no samples were generated. Warns if that was tried, and failed."""
    INPUTS_NOT_ROUNDED = auto()
    """Notes layers that ran on inputs which a runtime would have rounded."""
    FEW_TOKENS = auto()
    """Notes that the text was short, so that the figures are rough."""
    NEAR_CHANCE = auto()
    """Warns that the reference's perplexity is over a tenth of its vocabulary, which proves
    little."""


class Cause(StrEnum):
    """A finding's `cause` says what lies behind it, or repeats its code if that says it all."""

    NON_FINITE = auto()
    """The tensor, or the reference's, holds NaN or Inf."""
    SCALE_FACTOR = auto()
    """The scale is off by the factor in the message."""
    SCALE_INVERTED = auto()
    """The scale is the reciprocal of the right one."""
    ROWS_RESCALED = auto()
    """Each row is off by a factor of its own."""
    COLUMNS_RESCALED = auto()
    """Each column is off by a factor of its own."""
    PERMUTED = auto()
    """The rows of q or k are in llama.cpp's order."""
    TRANSPOSED = auto()
    """Rows and columns are swapped."""
    ZEROED = auto()
    """The tensor holds only zeros."""
    ZEROED_ROWS = auto()
    """Some rows hold only zeros."""
    ZEROED_COLUMNS = auto()
    """Some columns hold only zeros."""
    ZEROED_EXPERT = auto()
    """An expert holds only zeros."""
    SATURATED = auto()
    """Large weights were clipped."""
    MISPLACED = auto()
    """The tensor holds the weights of the one in the message."""
    QUANTIZED_EMBEDDING = auto()
    """An embedding is quantized."""
    QUANTIZED_CONV1D = auto()
    """A Conv1D layer is quantized."""
    RAGGED_INPUT_GROUPS = auto()
    """A layer's columns do not fill the groups in which its input is quantized."""
    NOT_LINEAR = auto()
    """The config's `ignore` leaves out layers, such as routers, that are not linear in
    transformers."""
    UNCONFIRMED = auto()
    """The tensors do not fit the class as it was studied, but the checkpoint has code of its
    own, comes from a newer library, or leaves a size to its default. `loading` decides."""
    CLASS_FACTS = auto()
    """The failure stands unless `loading` finds that the tensors fill the class. No report has
    it."""
