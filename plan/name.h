#pragma once

#include <initializer_list>
#include <memory>
#include <string>
#include <string_view>

namespace plait::plan {

/// Text that its copies and parts share, so that the names of a loaded plan are one allocation.
class Name {
 public:
  Name() = default;
  /// The pieces, joined.
  Name(std::initializer_list<std::string_view> pieces) {
    for (std::string_view piece : pieces) size_ += piece.size();
    const auto text = std::make_shared_for_overwrite<char[]>(size_);
    for (char* end = text.get(); std::string_view piece : pieces) end += piece.copy(end, size_);
    first_ = {text, text.get()};
  }
  explicit Name(std::string&& text) : size_(text.size()) {
    const auto kept = std::make_shared<const std::string>(std::move(text));
    first_ = {kept, kept->data()};
  }

  std::string_view str() const { return {first_.get(), first_ ? size_ : 0}; }

  /// Returns its first `size` bytes, which it must have, and keeps the rest.
  Name take_front(size_t size) {
    Name front = *this;
    front.size_ = size;
    const char* rest = first_.get() + size;
    first_ = {std::move(first_), rest};
    size_ -= size;
    return front;
  }

 private:
  std::shared_ptr<const char> first_;
  size_t size_ = 0;
};

}  // namespace plait::plan
