"""The closed lists of findings' codes and causes. The manual's tables are made from them."""

from enum import StrEnum, auto


class FindingCode(StrEnum):
    """A finding is a note (`info`), a warning (`warn`) or a failure (`fail`).

    It has one of these codes, or the code of an error that was met in reading the checkpoint, such
    as `inconsistent_checkpoint` or `invalid_tokenizer`.
    """

    UNKNOWN_FAMILY = auto()
    """The model's family is not known, so general rules chose the layers to quantize. This warns;
    read the plan, and `skip` any layer that is not linear."""
    NEEDS_OTHER_LOADER = auto()
    """transformers or diffusers does not load this layout, so the result needs a runtime that does.
    This is a note."""
    NO_RUNTIME = auto()
    """No runtime that we know of loads the result. This warns."""
    UNFIT_FOR_RUNTIME = auto()
    """The request's `runtime` would refuse or misread the checkpoint, which fails. It warns if we
    do not know what that runtime does with it."""
    OPTIONS_CHOSEN = auto()
    """An option that the request left out was not given its default, so that its `runtime` loads
    the result. This is a note."""
    RUNTIME_ROUNDS_INPUTS = auto()
    """On some GPUs a runtime rounds inputs to 4 bits, although the config does not ask for it. This
    is a note. If the request names that runtime, the model is run so too: past a default gate
    this warns, and past one of the request's it fails."""
    VLLM_REFUSES = auto()
    """vLLM has a class for this model, but will not load it with these options. This warns."""
    VLLM_MISREADS = auto()
    """vLLM would run wrong weights or scales, with no error. This warns."""
    SGLANG_MISREADS = auto()
    """SGLang would run wrong weights or scales, with no error. This warns."""
    TRANSFORMERS_REFUSES = auto()
    """The tensors are sound, but transformers would raise an error as it loads or runs them. This
    warns."""
    TRANSFORMERS_MISREADS = auto()
    """transformers would load the wrong weights, with no error: it would take codes for weights,
    make up or drop scales or experts, or apply a leftover `adapter_config.json`. This warns. Common
    reasons are a `quantization_status` other than `compressed`, and a tied head that is not in
    `ignore`."""
    QUANTIZED_HEAD = auto()
    """The output head is quantized, and vLLM does not load such a head for this model or layout.
    This warns; drop `quantize_lm_head`."""
    FUSED_WITH_ONE_SCALE = auto()
    """A fused projection has one scale, which some SGLang releases apply to its first part only.
    This is a note."""
    TENSOR_PARALLEL_LIMIT = auto()
    """Some tensor-parallel sizes would split a block of scales, so the result does not load at
    those. This is a note."""
    KV_SCALES_DROPPED = auto()
    """The source's KV-cache scales are not carried over. This is a note; the `fp8` target's
    `kv_cache` measures new ones."""
    REPACKED = auto()
    """The target holds the source's own codes and scales, so these weights lose nothing. This is a
    note."""
    ADAPTER_MERGED = auto()
    """The source is the base model with `adapter` merged in. This note names the files that were
    taken from the adapter."""
    OTHER_BASE_MODEL = auto()
    """The adapter fits the source's shapes, but names another model of the Hub as its base. This
    warns."""
    ADAPTER_EFFECT = auto()
    """Says how far the result is from the merged model, beside how far the base model is. This is a
    note. It warns if the result is the farther one on the request's own text."""
    FROM_NATIVE_FILES = auto()
    """The source is in Mistral's own form, and gets transformers' names and config. This is a note.
    It warns if `params.json` has a setting that the config cannot hold."""
    DRAFTS_NOT_RUN = auto()
    """The model has draft (MTP) layers. Their tensors are checked like any others, but they are
    never run. This is a note."""
    ROUNDED_AGAIN = auto()
    """Some weights of an integer source cannot be repacked, and are rounded anew. The message says
    why. This is a note."""
    LAUNCH_COMMAND = auto()
    """The message gives the command with which SGLang serves an AMX result. This is a note."""
    MODULE_NOT_PACKED = auto()
    """Only a part of a module qualifies for AMX, so none of it is packed. This is a note."""
    CAST_TO_BFLOAT16 = auto()
    """Some tensors lose digits as they are cast to bfloat16 for AMX. This is a note."""
    CAST_TO_FLOAT16 = auto()
    """Some tensors lose digits as they are cast to float16 for AMX. This is a note."""
    INFERRED_VALUE = auto()
    """A GGUF does not store one of the config's settings, and the message says which value was
    taken. This is a note."""
    UNUSED_METADATA = auto()
    """A GGUF has model settings that the config cannot hold, so the model may behave differently.
    This warns; set `config_from`."""
    TENSORS_SET_ASIDE = auto()
    """A GGUF holds tensors that are no part of the model, and they are left out. This is a note."""
    TOWER_LEFT_OUT = auto()
    """An `mmproj` file beside a GGUF holds a tower that cannot be restored, or may be another
    model's. This is a note."""
    MISSING_TOKENIZER = auto()
    """No tokenizer is written, as a GGUF has none, or one of a kind that cannot be rebuilt. This
    warns; set `config_from`."""
    CALIBRATED = auto()
    """The message says on how many tokens the static scales were measured. This is a note."""
    NOT_CALIBRATED = auto()
    """No calibration token reached some layers, so each took the largest scale among its peers.
    This warns; a longer `calibration.text_uri` may reach them."""
    ROUNDING_PLANNED = auto()
    """The message says what calibrated rounding or a mix will do, or how long it may take. This is
    a note."""
    LITTLE_CALIBRATION = auto()
    """Calibrated rounding had few tokens, or none reached some layers. This is a note, and a
    warning if none reached any layer."""
    CALIBRATED_ON_VERDICT_TEXT = auto()
    """The rounding was fitted to text that the verdict scores, so the figures flatter it. This
    warns; give each its own text."""
    CHANGED_AFTER_ROUNDING = auto()
    """A stored layer's output is not that of the weights which calibrated rounding chose. This
    fails."""
    OUTPUT_ERROR = auto()
    """Calibrated rounding left more error in a layer's output than its format explains. This
    warns; `skip` the layer, or keep it high."""
    WRAPPED_NAMES = auto()
    """Tensor names carry a wrapper or a prefix that no loader takes off, such as `_orig_mod.` or an
    unmerged LoRA's `base_layer`. This fails. Experts with unlike prefixes, which load out of order,
    only warn."""
    MISSING_TENSOR = auto()
    """The checkpoint lacks a tensor that the reference has, or that the model's class needs. This
    fails. It only warns if the model runs without the tensor, as without a draft layer, or with its
    embedding in place of an untied head. A tensor that nothing uses, such as BERT's pooler under a
    masked-LM head, is a note."""
    EXTRA_TENSOR = auto()
    """The checkpoint has a tensor that the reference lacks. This fails. It only warns if the model
    runs without the tensor, and is a note if nothing uses it."""
    UNUSED_TENSORS = auto()
    """The model's class has no place for some tensors, such as a bias whose flag was lost from the
    config. This warns if they lie inside a layer, and is otherwise a note."""
    WRONG_SHAPE = auto()
    """A tensor is empty, or its shape is not the reference's, or not the one that the model's class
    needs. This fails."""
    CONFIG_MISMATCH = auto()
    """The config disagrees with the tensors. It fails if the config calls a layer quantized that is
    not, or the reverse, counts other layers or experts than are stored, or over 100,000, or calls
    for huge buffers. It warns if the config's image token is not the tokenizer's. In a source that
    is being converted, a wrong list of quantized layers is a note."""
    UNUSABLE_SCALE = auto()
    """A static input scale or a KV-cache scale is not a positive, finite number. This fails, but an
    expert's scale may be zero."""
    UNLOADABLE = auto()
    """The model's class cannot be built; or an embedding or a Conv1D layer is quantized, whose
    scales loaders drop; or a layer does not fill the groups in which its input is quantized. This
    fails."""
    UNEQUAL_SCALES = auto()
    """FP8 layers that runtimes fuse have unequal scales, so runtimes round them again. This is a
    note."""
    HEAD_NOT_TIED = auto()
    """The config says that the output head is tied to the embedding, but a different head is
    stored. transformers keeps it, and vLLM drops it. This warns; set `tie_word_embeddings` to
    false."""
    PADDING_DIFFERS = auto()
    """The vocabulary has more or fewer rows than the reference's. No token reaches those rows, so
    they are not compared. This is a note."""
    LANGUAGE_MODEL_ONLY = auto()
    """The checkpoint is only the language model of a multimodal reference, and was compared with
    that. This warns, and for a GGUF is a note."""
    SQNR_DB = auto()
    """A tensor's signal-to-noise ratio is below the gate `min_sqnr_db`. This warns or fails, by the
    limit that it crossed."""
    ROW_SQNR_DB = auto()
    """The signal-to-noise ratio of a tensor's worst row is below the gate `min_row_sqnr_db`. This
    warns or fails, by the limit that it crossed."""
    WRONG_SCALE = auto()
    """In another tool's checkpoint, one group of weights is larger or smaller than its neighbours,
    or a smoothed tensor's factors do not cancel its neighbours'. This fails."""
    GAIN_ERROR = auto()
    """A tensor is larger or smaller as a whole than the gate `max_gain_error` allows. This warns or
    fails, by the limit that it crossed."""
    WEIGHTS_MOVED = auto()
    """Weights differ from the reference's in every layer alike, as after smoothing, GPTQ or a
    rotation, so this finding takes the place of their gates. It is a note if the model was run, and
    otherwise warns or fails."""
    NOT_EQUAL = auto()
    """A tensor that was only copied, cast or packed differs from its source. This fails."""
    NON_FINITE = auto()
    """A weight, a code or a scale is NaN or Inf. This fails, but a mask, or a single value that
    serves as a bound, may be infinite."""
    PRECISION_LOST = auto()
    """A routing bias, or a tensor that the model's class holds in float32, is stored with less
    precision. With no reference, this is seen only in a routing bias whose values have run
    together. This warns."""
    ZEROED_HEAD = auto()
    """The output head holds only zeros, in a checkpoint that is validated with no reference. This
    warns."""
    DAMAGED_IN_STORAGE = auto()
    """A stored tensor's hash differs from that of the bytes that were sent, or a file changed after
    it was checked. This fails, even with `enforce: false`."""
    UNREADABLE_OUTPUT = auto()
    """The files that the job stored cannot be read as a checkpoint. This fails, even with `enforce:
    false`."""
    MANIFEST_MISMATCH = auto()
    """A file has changed or gone since `weighbridge-manifest.json` was written. This fails for
    weights, the config and the tokenizer, and is a note for other files."""
    UNSHARED_GLOBAL_SCALE = auto()
    """NVFP4 layers that runtimes fuse differ in their global scale, of which runtimes keep only
    one. This fails."""
    WRONG_SWIZZLED_SCALES = auto()
    """The swizzled copy of a weight's scales differs from the scales themselves. This fails."""
    CODE_OUT_OF_RANGE = auto()
    """A weight holds a code above 240, and the config says that the checkpoint is for Gaudi 2,
    whose range ends there. This fails. Only configs that Weighbridge wrote name their hardware."""
    MISSING_CONFIG = auto()
    """The checkpoint has no `config.json`. This fails if the reference has one and another tool
    made the checkpoint. It warns of a job's own result, as when a GGUF's shapes do not settle a
    diffusion model's config; set `config_from`."""
    INVALID_CONFIG = auto()
    """The config, the generation config or the processor's config does not load, which fails. A
    lost `model_type`, a training wrapper's class name, a dtype such as float8, or sampling at
    temperature 0 only warns."""
    CONFIG_DIFFERS = auto()
    """A setting in the config, at any depth, differs from the reference's. This warns if the
    model's code reads the setting, and is otherwise a note."""
    GENERATION_CONFIG_DIFFERS = auto()
    """The model would generate with other settings than the reference. This warns."""
    STOP_TOKENS_DIFFER = auto()
    """The stop tokens differ from the reference's. This fails if the model would no longer stop,
    and otherwise warns."""
    STOP_TOKENS_DISAGREE = auto()
    """The token with which the chat template ends a turn, or the tokenizer a text, is not a stop
    token. This warns, and is a note if the reference has the same fault. Base models that ship a
    chat template, such as Qwen's, have it too."""
    TOKENIZER_DIFFERS = auto()
    """A token is lost or renumbered, or text is encoded or decoded otherwise than by the reference.
    This fails. It only warns if the difference shows just on unusual text, in the tokens around a
    text, or in runtimes that read `tokenizer.json` directly, as a fixed padding does."""
    TOKENIZER_SETTINGS_DIFFER = auto()
    """The tokenizer encodes single texts as the reference's does, but differs in pairs of texts,
    padding, truncation or a token's role. This warns."""
    TOKENIZER_NOT_COMPARED = auto()
    """transformers could not load the reference's tokenizer, so only the two tokenizers' files were
    compared. This is a note."""
    TOKENIZER_MISSING = auto()
    """The checkpoint has no tokenizer although the reference has one, or lacks the vocabulary that
    `tokenizer_config.json` calls for. This warns."""
    TOKENIZER_TRUNCATES = auto()
    """`tokenizer.json` cuts every text short in runtimes that read it directly, as when a
    calibration tool left truncation on. This warns; set its `truncation` to null."""
    IDS_PAST_EMBEDDING = auto()
    """The tokenizer has ids for which the embedding has no row. This fails. Added tokens alone only
    warn where there is no reference, and are a note if the reference has the same fault."""
    CHAT_TEMPLATE_MISSING = auto()
    """The reference has a chat template, and the checkpoint has none. This fails."""
    CHAT_TEMPLATE_BROKEN = auto()
    """The chat template does not parse, which fails, or needs tokens that the tokenizer lacks,
    which warns. Each is one step milder if the reference has the same fault."""
    CHAT_TEMPLATE_DIFFERS = auto()
    """The chat template differs from the reference's. This warns."""
    MISSING_SIDE_FILE = auto()
    """A file that loaders read is gone: a processor, an embedding model's module, a further
    template, tokenizer or set of weights, or code that an `auto_map` names or imports. This fails
    if the model cannot do without the file, and otherwise warns."""
    PROCESSOR_DIFFERS = auto()
    """The settings of the image or audio processor differ from the reference's. This warns."""
    SIDE_FILE_DIFFERS = auto()
    """Another file that loaders read differs from the reference's, which warns. It fails if an
    embedding model has other modules, such as another pooling."""
    KL_MEAN = auto()
    """The mean KL divergence from the reference's predictions is above the gate `max_kl_mean`. This
    warns or fails, by the limit that it crossed."""
    PERPLEXITY_RATIO = auto()
    """The model's perplexity, divided by the reference's, is above the gate `max_perplexity_ratio`.
    This warns or fails, by the limit that it crossed."""
    TOP1_AGREEMENT = auto()
    """The two models agree on the likeliest next token less often than the gate
    `min_top1_agreement` asks. This warns, and fails only under a limit that the request set."""
    COSINE = auto()
    """The cosine between the two models' outputs is below the gate `min_cosine`. This warns or
    fails, by the limit that it crossed."""
    GATE_NOT_MEASURED = auto()
    """A gate that the request set could not be measured. This fails, and only warns if the
    request's own `validation.level` is the reason."""
    SETTINGS_CHANGE_OUTPUTS = auto()
    """Settings differ from the reference's, and under them the reference's own weights give a KL
    over 0.001, or a cosine under 0.999999. This fails. If the change is meant, make it in the
    reference too."""
    FLOAT16_OVERFLOW = auto()
    """The model is stored for float16, and an activation exceeds 65504 where the class does not
    clip it. This fails; use bfloat16. Attention scores are not watched, as fused attention keeps
    them in float32."""
    DOES_NOT_RUN = auto()
    """The model or its tokenizer raises an error where the reference's works, or the model's
    outputs hold NaN or Inf. This fails."""
    GENERATION_SKIPPED = auto()
    """The model was not run, for the reason in the message. This is a note, and warns if the stock
    class failed on the reference."""
    TOWER_NOT_RUN = auto()
    """A multimodal model's vision or audio tower was not run. This is a note, and warns if the run
    was tried and failed."""
    NO_SAMPLES = auto()
    """The model continued no prompts. This is a note if the model was streamed and
    `validation.prompts` gave none, and warns if generating failed."""
    INPUTS_NOT_ROUNDED = auto()
    """Some layers ran on unrounded inputs that a runtime would round, so the figures are rough.
    This is a note."""
    FEW_TOKENS = auto()
    """The text was short, so the figures are rough. This is a note."""
    NEAR_GATE = auto()
    """A figure lies within its standard error of a gate's limit, so another text could give another
    verdict. More `validation.tokens` narrow the error. This is a note."""
    NEAR_CHANCE = auto()
    """The reference's perplexity is over a tenth of its vocabulary, so agreeing with it proves
    little. With no reference, the model's own is that high, so it may be broken. This warns."""


class Cause(StrEnum):
    """A finding's `cause` says what lies behind it, where that is known.

    It is one of these, or repeats the finding's code if that needs no further diagnosis.
    """

    NON_FINITE = auto()
    """The tensor, or the reference's tensor, holds NaN or Inf."""
    SCALE_FACTOR = auto()
    """The tensor's scale is off by the factor in the message."""
    SCALE_INVERTED = auto()
    """The tensor's scale is the reciprocal of the right one."""
    ROWS_RESCALED = auto()
    """Each row is off by a factor of its own."""
    COLUMNS_RESCALED = auto()
    """Each column is off by a factor of its own."""
    COMPENSATED = auto()
    """The weights make up for each other's rounding, as after GPTQ. This is no damage."""
    ZERO_POINTS = auto()
    """Each group of weights is shifted by a constant, as when its zero point is misread. This
    fails."""
    PERMUTED = auto()
    """The rows of a query or key projection are in llama.cpp's order."""
    TRANSPOSED = auto()
    """Rows and columns are swapped."""
    ZEROED = auto()
    """The tensor holds only zeros."""
    ZEROED_ROWS = auto()
    """Some rows hold only zeros."""
    ZEROED_COLUMNS = auto()
    """Some columns hold only zeros."""
    ZEROED_EXPERT = auto()
    """One expert of a mixture of experts holds only zeros."""
    SATURATED = auto()
    """Large weights were clipped."""
    MISPLACED = auto()
    """The tensor holds the weights of another, which the message names."""
    QUANTIZED_EMBEDDING = auto()
    """An embedding is quantized, and loaders drop its scale."""
    QUANTIZED_CONV1D = auto()
    """A Conv1D layer is quantized, and loaders drop its scales."""
    RAGGED_INPUT_GROUPS = auto()
    """A layer's columns do not fill the groups in which its input is quantized."""
    NOT_LINEAR = auto()
    """The config's `ignore` list leaves out only layers, such as routers, that transformers does
    not take for linear ones. In another tool's checkpoint that is no failure."""
    UNCONFIRMED = auto()
    """The fault is likely but not certain, so it only warns, and the check `loading` decides. For
    example, the tensors do not fit what is known of the class, but the checkpoint has code of its
    own, comes from a newer library, or leaves a size to its default."""
    CLASS_FACTS = auto()
    """The tensors do not fit what is known of the class, and the failure stands unless the check
    `loading` finds that they do. This cause is used only while a job runs, and appears in no
    report."""
