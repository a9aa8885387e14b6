// A decoded token streams every weight from memory, and memory rests while Python runs between two
// layers. A model reads its weights in the same order each time, so idle workers fetch the next
// ones into the processor's cache. A prefetch can't fault, so a wrong guess only wastes the fetch.
#pragma once

#include <algorithm>
#include <array>
#include <cstdint>

namespace anyattn {

// The address is an integer, since the memory may have been freed.
struct Span {
  uintptr_t address = 0;
  int64_t bytes = 0;
};

// Which span came after which. It has no lock of its own.
class ReadingOrder {
 public:
  using Forecast = std::array<Span, 3>;

  void add(Span span) { after_[slot_of(latest_)] = span, latest_ = span.address; }

  Forecast forecast() const {
    Forecast spans{};
    uintptr_t address = latest_;
    for (Span& span : spans) {
      const Span next = after_[slot_of(address)];
      if (!next.bytes || next.address == latest_) break;
      span = next, address = next.address;
    }
    return spans;
  }

 private:
  static constexpr int kSlotBits = 12;

  static size_t slot_of(uint64_t address) {
    return address * 0x9E3779B97F4A7C15u >> (64 - kSlotBits);
  }

  std::array<Span, 1 << kSlotBits> after_{};
  uintptr_t latest_ = 0;
};

// Fetches one of `shares` equal parts of each span, until `is_wanted()` says that there is work.
template <class Condition>
void read_ahead(const ReadingOrder::Forecast& spans, int share, int shares, Condition is_wanted) {
  constexpr int64_t kStreams = 4, kLine = 64, kBurst = 4 * kLine;
  int64_t left = 3 << 20;  // More would push the first lines out of the cache again.
  for (const Span& span : spans) {
    const int64_t part = span.bytes / shares, stream = std::min(part, left) / kStreams;
    const uintptr_t first = span.address + share * part;
    for (int64_t done = 0; done < stream; done += kBurst) {
      if (is_wanted()) return;
      for (int64_t i = 0; i < kStreams; ++i)
        for (int64_t line = done; line < done + kBurst; line += kLine)
          __builtin_prefetch(reinterpret_cast<const void*>(first + i * stream + line), 0, 2);
    }
    left -= kStreams * stream;
  }
}

}  // namespace anyattn
