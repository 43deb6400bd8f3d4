#include "kernels/product.h"

#include "kernels/cpu/dense.h"
#include "kernels/cpu/gemm.h"
#include "kernels/cpu/loop.h"
#include "kernels/table.h"

namespace plait::kernels {
namespace {

/// Sets the size and the stride of the axes [first, last) taken as one, and says if they can be.
bool fold_axes(const View& view, int first, int last, int64_t& size, int64_t& stride) {
  size = stride = 1;
  bool even = true;
  for (int axis = last - 1; axis >= first; size *= view.shape[axis--]) {
    if (size == 1) {
      stride = view.strides[axis];
    } else if (view.shape[axis] != 1 && view.strides[axis] != stride * size) {
      even = false;
    }
  }
  return even;
}

/// Describes `view` as a matrix whose rows are its first `row_axes` axes, and says whether that
/// matrix of T is really there. The sizes are right in either case.
template <class T>
bool fold(const View& view, int row_axes, Matrix<T>& matrix) {
  matrix.data = view.as<T>();
  const bool rows = fold_axes(view, 0, row_axes, matrix.rows, matrix.row_stride);
  const bool columns = fold_axes(view, row_axes, view.ndim(), matrix.columns, matrix.column_stride);
  return rows && columns && view.dtype == kDTypeOf<T>;
}

/// A view as a matrix of T, copied if it must be.
template <class T>
class Operand {
 public:
  Operand(const View& view, int row_axes)
      : in_place_(fold(view, row_axes, matrix)), buffer_(in_place_ ? 0 : view.numel()) {
    if (in_place_) return;
    copy_now(view, View::dense(buffer_.data(), kDTypeOf<T>, view.shape));
    matrix = Matrix<T>::dense(buffer_.data(), matrix.rows, matrix.columns);
  }

  Matrix<T> matrix;

 private:
  bool in_place_;
  Scratch<T> buffer_;
};

void dot_now(const View& a, const View& b, int summed_axes, const View* bias, const View& out) {
  with_compute_type(out.dtype, [&]<class T>() {
    const Operand<T> left(a, a.ndim() - summed_axes), right(b, summed_axes);
    const Output<T> result(out);
    if (bias != nullptr) {
      const View row = bias->expanded(b.shape.slice(summed_axes, b.ndim()));
      gemm(left.matrix, right.matrix, Input<T>(row).data(), result.data());
    } else {
      gemm<T>(left.matrix, right.matrix, nullptr, result.data());
    }
    result.write();
  });
}

/// Starts a product that needs no copy with only its matrices in hand. For a tiny one, capturing
/// the views would take as long as the arithmetic.
template <class T>
bool start_plain_product(Stream& stream, const View& a, const View& b, int summed_axes,
                         const View& out) {
  Matrix<T> left, right;
  if (!fold(a, a.ndim() - summed_axes, left) || !fold(b, summed_axes, right)) return false;
  stream.run([left, right, result = out.as<T>()] { gemm<T>(left, right, nullptr, result); });
  return true;
}

void batched_product(const View& a, const View& b, const View& out) {
  const int batch_axes = out.ndim() - 2;
  const Dims batch = out.shape.slice(0, batch_axes);
  const auto over_batch = [&](const View& x) {
    return x.expanded(batch.joined(x.shape.slice(x.ndim() - 2, x.ndim())));
  };
  const View left = over_batch(a), right = over_batch(b);
  if (extent(b.shape, 0, b.ndim() - 2) == 1) {
    return dot_now(left, item_at(right, batch_axes, 0), 1, nullptr, out);
  }
  const int64_t cost = extent(out.shape, batch_axes, out.ndim()) * a.shape.back() / 16 + 64;
  parallel_for(batch.product(), cost, [&](int64_t first, int64_t last) {
    for (int64_t i = first; i < last; ++i) {
      dot_now(item_at(left, batch_axes, i), item_at(right, batch_axes, i), 1, nullptr,
              item_at(out, batch_axes, i));
    }
  });
}

}  // namespace

void cpu::dot(Stream& stream, const View& a, const View& b, int summed_axes,
              const std::optional<View>& bias, const View& out) {
  if (!bias && start_plain_product<float>(stream, a, b, summed_axes, out)) return;
  stream.run([=] { dot_now(a, b, summed_axes, bias ? &*bias : nullptr, out); });
}

void cpu::matmul(Stream& stream, const View& a, const View& b, const View& out) {
  if (b.ndim() == 2 && start_plain_product<float>(stream, a, b, 1, out)) return;
  stream.run([=] { batched_product(a, b, out); });
}

}  // namespace plait::kernels
