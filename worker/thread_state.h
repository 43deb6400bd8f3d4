#pragma once

#include <array>
#include <utility>

#include "core/dtype.h"
#include "core/site.h"

namespace plait {

class Recorder;

/// What `flow.autocast` does on one device type.
struct Autocast {
  enum class Mode : uint8_t {
    kOff,
    /// Only an op whose inputs differ in dtype casts them, as in the backward of a user's Function.
    kMixedInputsOnly,
    kOn
  };
  Mode mode;
  /// Of products.
  DType dtype;
};

/// For the CPU and for the GPU, in the order of DeviceType.
using AutocastState = std::array<Autocast, 2>;
inline constexpr AutocastState kNoAutocast{
    {{Autocast::Mode::kOff, DType::kBFloat16}, {Autocast::Mode::kOff, DType::kFloat16}}};

/// The modes of the code that is running on this thread.
struct ThreadState {
  bool grad_enabled = true;
  bool implicit_forbidden = false;
  AutocastState autocast = kNoAutocast;
  /// How many global ops are in progress, one inside the other, and the name of the first.
  int depth = 0;
  const char* outermost_op = nullptr;
  /// The op whose number is being made into a tensor, which is the name that a report should use.
  const char* acting_for = nullptr;
  /// The user's line, if the program need not be asked. In a backward pass it is that of the op
  /// whose gradient is being computed.
  const Site* known_site = nullptr;
  /// Set while a graph is traced, with the path of the module that is running.
  Recorder* recorder = nullptr;
  const char* scope = "";

  bool may_autocast() const {
    return autocast[0].mode != Autocast::Mode::kOff || autocast[1].mode != Autocast::Mode::kOff;
  }
};

// A module that hides its symbols, as the binding does, would otherwise get a copy of its own.
[[gnu::visibility("default")]] inline thread_local constinit ThreadState this_thread;

/// Sets a variable until the end of the scope, however that ends.
template <class T>
class [[nodiscard]] Scoped {
 public:
  Scoped(T& variable, std::type_identity_t<T> value)
      : variable_(variable), was_(std::exchange(variable, value)) {}
  ~Scoped() { variable_ = was_; }
  Scoped(const Scoped&) = delete;
  Scoped& operator=(const Scoped&) = delete;

 private:
  T& variable_;
  T was_;
};

}  // namespace plait
