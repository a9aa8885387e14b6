// For batch_norm in training, with a channel as a row: its normaliser, and the running statistics.
#include moments

#param momentum: f32
#param unbiasing: f32
#loose old_mean
#loose old_variance
#output normalisers  // The four fields of each lie side by side.
#output new_mean
#output new_variance

@compute @workgroup_size(THREADS)
fn main(thread: Thread) {
    let share = share_of(group_at(thread.place, thread.grid), thread.local.x);
    let stats = moments(share);
    if (!share.leads) { return; }
    let row = share.row;
    let old = vec2(
        old_mean_or(0.0, old_mean_at(row, 0u)), old_variance_or(0.0, old_variance_at(row, 0u))
    );
    let running = old * (1.0 - p.momentum) + vec2(stats.mean, stats.variance * p.unbiasing) * p.momentum;
    let by = stats.normaliser;
    normalisers_store_quad(normalisers_at(row, 0u), 1u, 4u, vec4(by.pivot, by.residue, by.scale, by.spread));
    new_mean_store(new_mean_at(row, 0u), running.x);
    new_variance_store(new_variance_at(row, 0u), running.y);
}
