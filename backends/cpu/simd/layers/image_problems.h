// Pooling and convolution as the kernels see them.
#pragma once

#include "../views.h"

namespace anyattn {

// Windows that move over x, [N, C, H, W], whose rows are packed. Pairs are for rows, then columns.
struct Windows {
  static constexpr int64_t kMaxExtent = 1 << 20;  // of an image's sides, and of each setting
  View x, y;
  int64_t shape[4], kernel[2], stride[2], padding[2], dilation[2], out[2];
};

struct Pool : Windows {
  bool is_maximum, counts_padding;
  int64_t band_rows;

  int64_t bands() const { return ceil_div(out[0], band_rows); }
  int64_t pitch() const { return round_up(shape[3] + 2 * padding[1], 16); }
  int64_t scratch_floats() const { return band_rows * pitch() + 48; }  // Loads run past the end.
};

// The weight is a matrix with a packed row for each output channel.
struct Convolution : Windows {
  View weight, bias;
  int64_t groups, group_inputs, group_outputs;

  bool is_depthwise() const { return group_outputs <= 2; }  // or near enough
};

// A band of each input channel is copied into padded planes, one for each *phase*: the pixels whose
// places leave the same remainders by the stride. What one tap meets is then one run of memory,
// across rows too. The results have the planes' pitch, and their extra columns are dropped.
struct ConvolutionPlan {
  static constexpr int64_t kMaxOutputs = 8, kSlack = 64;  // of a tile, and past a band's end
  static constexpr int kTileRows = 7;  // in depthwise.h; it divides the usual sizes of images

  struct Phase {
    int64_t row, column;       // of x, where it starts; the row may lie in the padding
    int64_t skipped, columns;  // of its plane: padding, and then pixels of x
  };

  // Entries of a weight's row, `chain_step` apart, each of whose runs starts one row further down.
  struct Chain {
    int64_t first, stop;
  };

  // With two `terms`, a plane holds pairs of bfloat16 from two channels.
  ConvolutionPlan(const Convolution&, int terms);

  int64_t depth() const { return static_cast<int64_t>(offsets.size()); }
  int64_t pixel_floats() const { return channels * channel_floats + kTileRows * pitch + kSlack; }
  // An odd number of cache lines, so that a tile's rows fall into different sets.
  int64_t weight_pitch() const { return round_up(depth() + 16, 16) | 16; }
  int64_t result_pitch() const { return round_up(band_rows * pitch + kSlack, 16); }
  int64_t scratch_floats() const {
    return round_up(pixel_floats(), 16) + kMaxOutputs * (weight_pitch() + result_pitch());
  }

  const Convolution& problem;
  const int64_t channels;
  int64_t chain_step, pitch, extra_rows, band_rows, plane_floats, channel_floats;
  std::vector<Phase> phases;
  std::vector<Chain> chains;
  std::vector<int64_t> offsets;  // where the run starts for each entry of a weight's row
};

// The groups are counted through all the images, and the outputs within a group.
struct ConvolutionTask {
  int64_t first_row, first_group, stop_group, first_output, stop_output;
};

}  // namespace anyattn
