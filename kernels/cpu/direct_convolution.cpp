#include "kernels/cpu/direct_convolution.h"

#include <dnnl.hpp>
#include <map>
#include <string_view>

#include "kernels/cpu/parallel.h"
#include "kernels/cpu/scratch.h"
#include "kernels/threads.h"

namespace plait::kernels {
namespace {

using dnnl::memory;
using Tag = memory::format_tag;
using Arguments = std::unordered_map<int, memory>;

memory::desc floats(const memory::dims& shape, Tag tag) {
  return {shape, memory::data_type::f32, tag};
}

/// The library's own scratchpad is shared among threads, and ranks may be threads.
dnnl::primitive_attr own_scratchpad() {
  dnnl::primitive_attr attributes;
  attributes.set_scratchpad_mode(dnnl::scratchpad_mode::user);
  return attributes;
}

/// A primitive, ready to run.
class Step {
 public:
  explicit Step(const dnnl::primitive_desc_base& description)
      : primitive_(description.get()), scratchpad_(description.scratchpad_desc()) {}

  void run(dnnl::stream& stream, Arguments arguments) const {
    const ScratchBytes scratch(scratchpad_.get_size());
    arguments[DNNL_ARG_SCRATCHPAD] = memory(scratchpad_, stream.get_engine(), scratch.data());
    primitive_.execute(stream, arguments);
    stream.wait();
  }

 private:
  dnnl::primitive primitive_;
  memory::desc scratchpad_;
};

/// A tensor that we hold row-major and that the convolution may want in blocks of channels.
struct BlockedOperand {
  BlockedOperand(const dnnl::engine& engine, int argument, const memory::desc& ours,
                 const dnnl::primitive_desc& user, bool is_result)
      : argument(argument),
        is_result(is_result),
        ours(ours),
        theirs(user.query_md(dnnl::query::exec_arg_md, argument)) {
    if (ours == theirs) return;
    reorder.emplace(dnnl::reorder::primitive_desc(engine, is_result ? theirs : ours, engine,
                                                  is_result ? ours : theirs, own_scratchpad()));
  }

  int argument;
  bool is_result;
  memory::desc ours, theirs;
  std::optional<Step> reorder;
};

struct Compiled {
  Step convolution;
  std::array<BlockedOperand, 3> operands;  // x, weight and y
  memory::desc bias;
};

std::optional<Compiled> compile(const dnnl::engine& engine, const ConvolutionCall<float>& call) {
  const auto& [rows, columns] = call.convolution.slides;
  const memory::dims strides{rows.stride, columns.stride}, padding{rows.padding, columns.padding};
  const memory::dims gaps{rows.dilation - 1, columns.dilation - 1};
  const memory::dims x_shape(call.x_shape.begin(), call.x_shape.end());
  const memory::dims y_shape(call.y_shape.begin(), call.y_shape.end());
  memory::dims weight_shape(call.weight_shape.begin(), call.weight_shape.end());
  const int64_t groups = call.convolution.groups;
  if (groups > 1) {
    weight_shape[0] /= groups;
    weight_shape.insert(weight_shape.begin(), groups);
  }
  const memory::desc x = floats(x_shape, Tag::any), weight = floats(weight_shape, Tag::any);
  const memory::desc y = floats(y_shape, Tag::any);
  const memory::desc bias = call.bias != nullptr ? floats({y_shape[1]}, Tag::x) : memory::desc();

  constexpr auto kDirect = dnnl::algorithm::convolution_direct;
  constexpr bool kMayBeEmpty = true;
  const dnnl::convolution_forward::primitive_desc forward(
      {dnnl::prop_kind::forward_training, kDirect, x, weight, bias, y, strides, gaps, padding,
       padding},
      own_scratchpad(), engine, kMayBeEmpty);
  if (!forward) return std::nullopt;
  dnnl::primitive_desc chosen = forward;
  if (call.pass == Pass::kInputGrad) {
    chosen = dnnl::convolution_backward_data::primitive_desc(
        {kDirect, x, weight, y, strides, gaps, padding, padding}, own_scratchpad(), engine, forward,
        kMayBeEmpty);
  } else if (call.pass == Pass::kWeightGrad) {
    chosen = dnnl::convolution_backward_weights::primitive_desc(
        {kDirect, x, weight, y, strides, gaps, padding, padding}, own_scratchpad(), engine, forward,
        kMayBeEmpty);
  }
  if (!chosen || !std::string_view(chosen.impl_info_str()).starts_with("jit")) return std::nullopt;

  const bool makes_x = call.pass == Pass::kInputGrad, makes_y = call.pass == Pass::kOutput;
  const bool makes_weight = call.pass == Pass::kWeightGrad;
  return Compiled{Step(chosen),
                  {BlockedOperand(engine, makes_x ? DNNL_ARG_DIFF_SRC : DNNL_ARG_SRC,
                                  floats(x_shape, Tag::nchw), chosen, makes_x),
                   BlockedOperand(engine, makes_weight ? DNNL_ARG_DIFF_WEIGHTS : DNNL_ARG_WEIGHTS,
                                  floats(weight_shape, groups > 1 ? Tag::goihw : Tag::oihw), chosen,
                                  makes_weight),
                   BlockedOperand(engine, makes_y ? DNNL_ARG_DST : DNNL_ARG_DIFF_DST,
                                  floats(y_shape, Tag::nchw), chosen, makes_y)},
                  bias};
}

/// One thread's use of oneDNN. Compiling a convolution is slow, so each is kept.
class Library {
 public:
  bool convolve(const ConvolutionCall<float>& call) {
    const std::optional<Compiled>& compiled = compiled_for(call);
    if (!compiled) return false;
    const auto& operands = compiled->operands;
    const auto staged = [&](int i) -> int64_t {
      return operands[i].reorder ? operands[i].theirs.get_size() : 0;
    };
    const ScratchBytes staging[] = {ScratchBytes(staged(0)), ScratchBytes(staged(1)),
                                    ScratchBytes(staged(2))};
    float* const data[] = {call.x, call.weight, call.y};
    Arguments arguments;
    std::array<memory, 3> ours, theirs;
    for (int i = 0; i < 3; ++i) {
      const BlockedOperand& operand = operands[i];
      ours[i] = memory(operand.ours, engine_, data[i]);
      theirs[i] = operand.reorder ? memory(operand.theirs, engine_, staging[i].data()) : ours[i];
      arguments[operand.argument] = theirs[i];
      if (!operand.is_result) reorder(operand, ours[i], theirs[i]);
    }
    if (call.bias != nullptr) {
      arguments[DNNL_ARG_BIAS] = memory(compiled->bias, engine_, const_cast<float*>(call.bias));
    }
    compiled->convolution.run(stream_, std::move(arguments));
    for (int i = 0; i < 3; ++i) {
      if (operands[i].is_result) reorder(operands[i], theirs[i], ours[i]);
    }
    return true;
  }

 private:
  static constexpr size_t kMostPlans = 1024;
  using Key = std::array<int64_t, 17>;

  void reorder(const BlockedOperand& operand, const memory& from, const memory& to) {
    if (operand.reorder) operand.reorder->run(stream_, {{DNNL_ARG_FROM, from}, {DNNL_ARG_TO, to}});
  }

  const std::optional<Compiled>& compiled_for(const ConvolutionCall<float>& call) {
    Key key{static_cast<int64_t>(call.pass), thread_count(), call.bias != nullptr,
            call.convolution.groups, call.y_shape[1]};
    int64_t* next = std::copy_n(call.x_shape.begin(), 4, &key[5]);
    for (const Slide& slide : call.convolution.slides) {
      for (int64_t value : {slide.size, slide.stride, slide.padding, slide.dilation})
        *next++ = value;
    }
    if (const auto known = cache_.find(key); known != cache_.end()) return known->second;
    if (cache_.size() == kMostPlans) cache_.clear();
    return cache_.emplace(key, compile(engine_, call)).first->second;
  }

  dnnl::engine engine_{dnnl::engine::kind::cpu, 0};
  dnnl::stream stream_{engine_};
  std::map<Key, std::optional<Compiled>> cache_;
};

}  // namespace

bool convolve_directly(const ConvolutionCall<float>& call) {
  const LibraryThreads threads;
  thread_local Library library;
  return library.convolve(call);
}

}  // namespace plait::kernels
