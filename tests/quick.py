"""Chooses the tests of `make quick`: short ones that need no network, server or browser."""

_FILES = """
    docs/test_codes.py docs/test_pages.py tests/test_structure.py
    formats/containers/gguf/test_*.py formats/containers/test_safetensors.py formats/schemes/*
    formats/layouts/amx/test_tensors_layout.py
    formats/layouts/llama_cpp/test_diffusion.py formats/layouts/llama_cpp/test_tokenizers.py
    formats/targets/test_fp8.py formats/targets/test_plans.py
    kernels/test_[!cg]* kernels/test_ggml.py torch/test_amx_ops.py
    quality/test_coverage.py quality/test_group_scales.py quality/test_integrity.py
    quality/test_no_reference.py quality/test_standard_errors.py quality/test_structure.py
    quality/test_weights.py
    release/test_codes.py release/test_later_releases.py release/test_surface.py
    rounding/test_solver.py runtimes/test_choosing.py
    stages/test_bad_input.py
    stages/test_generation.py stages/test_model_card.py stages/test_ordinary_input.py
    stages/test_publishing.py stages/test_validate.py
    storage/test_parallel.py storage/test_retry_policy.py storage/test_storable.py
    service/comparing/test_ranking.py service/cli/test_progress.py service/cli/test_summary.py
    service/test_settings.py
    workers/test_lanes.py workers/test_ledger.py workers/test_scheduling.py
"""


def has_file(path):
    return any(map(path.match, _FILES.split()))


def needs_a_server(item):
    # A fixture with the parameter `s3` or `redis` asks for its server only as it runs.
    parameters = item.callspec.params.values() if hasattr(item, "callspec") else ()
    names = {*item.fixturenames, *(each for each in parameters if isinstance(each, str))}
    return bool(names & {"s3", "redis", "redis_url"})
