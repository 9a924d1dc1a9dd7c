// The CUDA side of the ops on the tiled layouts. Their schemas are in kernels_py/_ops/tiled.py.
#include "layouts/tiled.h"

#include "bindings/fp8.h"
#include "bindings/slots.h"

namespace awq {
namespace {

struct WeightArguments {
  const Tensor &qweight, &scales, &column_scales;
  int64_t k, group_size;
  bool is_stacked;
};

template <class Layout>
class PackedWeights {
 public:
  explicit PackedWeights(const WeightArguments& given) : given_(given) {
    const auto& [qweight, scales, column_scales, k, group_size, is_stacked] = given;
    expect_on_device_of("qweight", qweight, {{"scales", scales}, {"column_scales", column_scales}});
    expect_dtype("column_scales", column_scales, {ScalarType::Float});
    const int rank = 1 + is_stacked;
    if (column_scales.dim() != rank || column_scales.size(rank - 1) % 8 != 0 ||
        (is_stacked && column_scales.size(0) == 0))
      reject(
          "column_scales",
          is_stacked ? "shape [E, N] with E > 0 and N a multiple of 8" : "shape [N] with N a multiple of 8",
          to_string(column_scales.sizes()));
    if (k <= 0) reject("k", "a positive number", std::to_string(k));
    k_ = checked_size("K", k, Limit::kDepth);
    n_ = checked_size("N", column_scales.size(rank - 1), Limit::kWidth);
    constexpr int kBlocks = Layout::kBlocksPerStage, kBlockRows = kBlocks ? kStageDepth / kBlocks : 0;
    if (kBlocks ? group_size != kBlockRows : group_size <= 0)
      reject("group_size", kBlocks ? std::to_string(kBlockRows) : "a positive number",
             std::to_string(group_size));
    group_size_ = kBlocks ? k_ : int(std::min<int64_t>(group_size, k_));
    const int64_t experts = is_stacked ? column_scales.size(0) : 1, stages = ceil_div(k_, kStageDepth);
    scale_rows_ = kBlocks ? stages : ceil_div(k_, group_size_);
    const int64_t of_codes[] = {experts, stages, n_ / 8, 32 * Layout::kBits};
    const int64_t of_scales[] = {experts, scale_rows_, kBlocks ? n_ / 4 : n_, kBlocks};
    expect_tensor("qweight", qweight, ScalarType::Int, {of_codes + !is_stacked, size_t(rank + 2)});
    expect_tensor("scales", scales, ScalarType::Int,
                  {of_scales + !is_stacked, size_t(rank + 1 + (kBlocks > 0))});
    checked_size("E * K", experts * stages * kStageDepth, Limit::kRows);
    experts_ = int(experts);
  }

  int experts() const { return experts_; }
  int k() const { return k_; }
  int n() const { return n_; }
  // The engine's scale dtype only chooses among instances, and these have one for each type of x.
  Quantization quantization() const { return {group_size_, ScalarType::Half, Layout::kBits}; }

  // Of the first expert.
  Layout layout(Staging& staging) const {
    return {staging.aligned<Vector>(given_.qweight),
            staging.aligned<uint32_t>(given_.scales),
            staging.aligned<float>(given_.column_scales),
            k_,
            n_,
            group_size_,
            scale_rows_};
  }

 private:
  const WeightArguments& given_;
  int experts_, k_, n_, group_size_, scale_rows_;
};

// Calls use(checked weights).
template <class Use>
Tensor with_weights(int64_t number, const WeightArguments& given, Use use) {
  if (number == int(Number::kInt8)) return use(PackedWeights<TiledInt8>(given));
  if (number == int(Number::kInt3)) return use(PackedWeights<TiledInt3>(given));
  if (number == int(Number::kInt2)) return use(PackedWeights<TiledInt2>(given));
  if (number == int(Number::kFp8)) return use(PackedWeights<TiledFp8>(given));
  if (number == int(Number::kMxfp4)) return use(PackedWeights<TiledMxfp4>(given));
  if (number == int(Number::kNvfp4)) return use(PackedWeights<TiledNvfp4>(given));
  reject("number", "0 to 5", std::to_string(number));
}

void check_x(const Tensor& x, const Tensor& qweight) {
  expect_same_device("x", x, "qweight", qweight);
  expect_dtype("x", x, {ScalarType::Half, ScalarType::BFloat16});
}

Tensor tiled_gemm(const Tensor& x, const Tensor& qweight, const Tensor& scales, const Tensor& column_scales,
                  int64_t number, int64_t k, int64_t group_size, std::optional<Tensor> sources,
                  std::optional<Tensor> bias, std::optional<Tensor> residual, int64_t gate,
                  int64_t activations) {
  const FusionArguments fusion{std::move(bias), std::move(residual), gate};
  return with_weights(
      number, {qweight, scales, column_scales, k, group_size, false}, [&](const auto& weights) {
        check_x(x, qweight);
        check_width(x, k);
        if (sources) {
          check_table("sources", *sources, "qweight", qweight);
          expect_shape("sources", *sources, {k});
          if (k % 8 != 0) reject("sources", "None, unless K is a multiple of 8", "a tensor");
        }
        const int64_t width = fusion.check(x, weights.n());
        const Activations wanted = checked_activations(activations);
        if (activations && number != int(Number::kFp8))
          reject("activations", "0, for this number type", std::to_string(activations));

        const DeviceScope scope(x.get_device_index());
        Tensor y = scope.empty({x.size(0), width}, x.scalar_type());
        if (y.numel() == 0) return y;
        Staging staging(scope);
        multiply_in(wanted, y, x, sources, weights.layout(staging), weights.quantization(), fusion, staging);
        return y;
      });
}

Tensor tiled_dequantize(const Tensor& qweight, const Tensor& scales, const Tensor& column_scales,
                        int64_t number, int64_t k, int64_t group_size, bool is_bfloat16) {
  return with_weights(
      number, {qweight, scales, column_scales, k, group_size, false}, [&](const auto& weights) {
        const DeviceScope scope(qweight.get_device_index());
        Tensor dense = scope.empty({k, weights.n()}, is_bfloat16 ? ScalarType::BFloat16 : ScalarType::Half);
        if (dense.numel() == 0) return dense;
        Staging staging(scope);
        dequantize(weights.layout(staging), DType::kFloat16,
                   {dense.data_ptr(), engine_dtype(dense.scalar_type()), 0, weights.n()}, scope.device(),
                   scope.stream());
        return dense;
      });
}

Tensor tiled_grouped_gemm(const Tensor& x, const Tensor& qweight, const Tensor& scales,
                          const Tensor& column_scales, int64_t number, int64_t k, int64_t group_size,
                          const Tensor& slot_weights, const Tensor& sorted_slots, const Tensor& block_experts,
                          const Tensor& count, bool mul_weights, int64_t gate) {
  const SlotArguments slots{x, slot_weights, sorted_slots, block_experts, count, mul_weights, gate};
  slots.expect_on_device_of(qweight);
  return with_weights(number, {qweight, scales, column_scales, k, group_size, true},
                      [&](const auto& weights) {
                        check_x(x, qweight);
                        slots.check(k, weights.n());
                        return slots.multiply_by(weights.experts(), weights.n(), weights.quantization(),
                                                 [&](Staging& staging) { return weights.layout(staging); });
                      });
}

}  // namespace

STABLE_TORCH_LIBRARY_IMPL(awq_kernels, CUDA, library) {
  library.impl("tiled_gemm", TORCH_BOX(&tiled_gemm));
  library.impl("tiled_grouped_gemm", TORCH_BOX(&tiled_grouped_gemm));
  library.impl("tiled_dequantize", TORCH_BOX(&tiled_dequantize));
}

}  // namespace awq
