// The kernels that the extension was linked with, by instruction set.
#pragma once

#include <string_view>

namespace anyattn {

// Each instruction set's files list their kernels here as the extension loads. Nothing else names
// them, so setup.py can leave out a file that fails to compile.
template <class Kernels>
class Linked {
 public:
  Linked(std::string_view set, const Kernels& kernels)
      : set_(set), kernels_(kernels), earlier_(last_) {
    last_ = this;
  }

  // Null if that file was left out.
  static const Kernels* find(std::string_view set) {
    for (const Linked* each = last_; each; each = each->earlier_)
      if (each->set_ == set) return &each->kernels_;
    return nullptr;
  }

 private:
  static inline const Linked* last_ = nullptr;
  const std::string_view set_;
  const Kernels& kernels_;
  const Linked* const earlier_;
};

}  // namespace anyattn
