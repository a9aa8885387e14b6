// The last launch, where it has only spans. A threadgroup has four simdgroups and 32 columns.

// The kernel's body

anyattn::merge_span<32, 4>(plan, earlier, out, lse, threadgroup_position_in_grid,
                           int(simdgroup_index_in_threadgroup), int(thread_index_in_simdgroup));
