#include "ggml/grids.h"
#include "ggml/k_quants.h"
#include "ggml/nonlinear.h"
#include "ggml/table.h"

namespace weighbridge {
namespace {

template <class Type>
WEIGHBRIDGE_KERNEL void decode(GgmlRows source, FloatOutput output) {
  with_format(output.format, [=]<class Format>(Format) {
    const Byte* block = source.blocks;
    Byte* elements = output.data;
    for (size_t row = 0; row < source.rows; ++row) {
      const float row_scale = read<float>(source.row_scales + row * sizeof(float));
      for (size_t index = 0; index < source.blocks_per_row; ++index) {
        Type::decode(block, source.grid, BlockOutput<Format>{elements, row_scale});
        block += Type::kBytes;
        elements += Type::kElements * Format::kBytes;
      }
    }
  });
}

template <class Type>
constexpr GgmlDecoder decoder(const char* name) {
  return {name, Type::kElements, Type::kBytes, Type::kGridBytes, decode<Type>};
}

constexpr GgmlDecoder kDecoders[] = {
    decoder<Q1_0>("Q1_0"),
    decoder<Q2_0>("Q2_0"),
    decoder<NibbleBlock<4, false>>("Q4_0"),
    decoder<NibbleBlock<4, true>>("Q4_1"),
    decoder<NibbleBlock<5, false>>("Q5_0"),
    decoder<NibbleBlock<5, true>>("Q5_1"),
    decoder<Q8_0>("Q8_0"),
    decoder<TQ1_0>("TQ1_0"),
    decoder<TQ2_0>("TQ2_0"),
    decoder<Q2_K>("Q2_K"),
    decoder<Q3_K>("Q3_K"),
    decoder<NibbleSuperBlock<4>>("Q4_K"),
    decoder<NibbleSuperBlock<5>>("Q5_K"),
    decoder<Q6_K>("Q6_K"),
    decoder<IQ1_S>("IQ1_S"),
    decoder<IQ1_M>("IQ1_M"),
    decoder<IQ2_XXS>("IQ2_XXS"),
    decoder<IQ2_XS>("IQ2_XS"),
    decoder<IQ2_S>("IQ2_S"),
    decoder<IQ3_XXS>("IQ3_XXS"),
    decoder<IQ3_S>("IQ3_S"),
    decoder<IQ4_NL>("IQ4_NL"),
    decoder<IQ4_XS>("IQ4_XS"),
    decoder<MXFP4>("MXFP4"),
    decoder<NVFP4>("NVFP4"),
};

}  // namespace

template <>
GgmlKernels compiled_table<GgmlKernels, kCompiledSet>() {
  return {.decoders = kDecoders, .count = sizeof kDecoders / sizeof *kDecoders};
}

}  // namespace weighbridge
